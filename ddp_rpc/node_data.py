"""Have one trainer of each node read the tables, into a temporary file that the node's trainers share."""

import os
import pickle
import tempfile
from argparse import Namespace
from typing import Any

import torch.distributed as dist

from features import Split, earlier_run, load_splits
from support.collectives import gather
from support.errors import UsageError


def load_once_a_node(
    args: Namespace, is_trainer: bool, everyone: dist.ProcessGroup
) -> tuple[list[Split], dict[str, Any]]:
    """Call on every rank. `everyone` is a group that can wait as long as the reading takes."""
    reader = dist.get_rank() - int(os.environ["LOCAL_RANK"])  # The trainers are the first ranks.
    reads, earlier = is_trainer and reader == dist.get_rank(), earlier_run(args) if dist.get_rank() == 0 else {}
    # The name lasts only until all have opened the file. So however the job ends, no file is left.
    with tempfile.NamedTemporaryFile() as named:
        names = gather((named.name, earlier), args.timeout)
        file = open(names[reader][0], "r+b")  # noqa: SIM115 (open for as long as the process lives)
        dist.barrier(everyone)

    splits: list[Split] = []
    facts: dict[str, Any] = {}
    start = 0
    if reads:
        try:
            splits, facts = load_splits(args, names[0][1], file)
            start = file.seek(0, os.SEEK_END)
            pickle.dump(splits, file, protocol=5)
            file.flush()
        except OSError as error:
            raise UsageError(
                f"cannot write the table's features to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a directory with more room."
            ) from error
    dist.barrier(everyone)
    found = gather((start, facts), args.timeout)
    if is_trainer and not reads:
        file.seek(found[reader][0])
        splits = pickle.load(file)
        for split in splits:
            split.bags.file = file
    return splits, found[reader][1] or found[0][1]
