"""ddp_rpc/main.py with one change: the remote table has dense gradients."""

from argparse import Namespace
from unittest import mock

import main as example
from torch import nn

from hybrid_model import build_table


def dense_table(rows: int, args: Namespace) -> nn.EmbeddingBag:
    table = build_table(rows, args)
    table.sparse = False
    return table


if __name__ == "__main__":
    mock.patch.object(example, "build_table", dense_table).start()
    example.main(example.arguments().parse())
