"""rpc_parameter_server.py with one change: trainers load through per-sample transforms."""

import functools
import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any
from unittest import mock

import rpc_parameter_server as example
import torch
from per_sample import usual_dataset
from torch.utils.data import DataLoader

from support.vision import ImageData

dataset = functools.cache(usual_dataset)


def usual_load(
    _data: Any, _split: Any, rows: torch.Tensor, _device: Any, args: Namespace, _epoch: int
) -> Iterator[tuple[Any, int]]:
    for images, labels in DataLoader(dataset(args.data), batch_sampler=rows.tolist()):
        yield (images, labels), len(labels)


if __name__ == "__main__":
    args = example.arguments().parse()
    dataset(args.data)  # Read before the clock starts.
    if os.environ["RANK"] != "0":  # The server scores as it always does.
        # Unlike an assignment, this fails if the name is gone.
        mock.patch.object(ImageData, "load", usual_load).start()
    example.main(args)
