"""Have one trainer of each node read the tables, into a temporary file that the others share."""

import os
import pickle
import tempfile
from argparse import Namespace
from typing import Any

import torch.distributed as dist

from features import Split, earlier_run, load_splits
from support.runtime import UsageError, gather, once_per_node


def load_once_a_node(
    args: Namespace, is_trainer: bool = True
) -> tuple[list[Split], dict[str, Any]]:
    """Call on every rank. The trainers are the first ranks."""
    reader = dist.get_rank() - int(os.environ["LOCAL_RANK"])
    # The name lasts only until all have opened the file. So however the job ends, no file is left.
    with tempfile.NamedTemporaryFile() as named:
        names = gather(
            (named.name, earlier_run(args) if dist.get_rank() == 0 else {}), args.timeout
        )
        file = open(names[reader][0], "r+b")  # noqa: SIM115 (open for as long as the process lives)
        gather(None, args.timeout)
    splits: list[Split] = []

    def read() -> tuple[int, dict[str, Any]]:
        try:
            splits[:], facts = load_splits(args, names[0][1], file)
            start = file.seek(0, os.SEEK_END)
            pickle.dump(splits, file, protocol=5)
            file.flush()
        except OSError as error:
            raise UsageError(
                f"cannot write the table's features to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a directory with more room."
            ) from error
        return start, facts

    start, facts = once_per_node(read if is_trainer else lambda: (0, {}), args.timeout)
    if is_trainer and not splits:
        file.seek(start)
        splits = pickle.load(file)
        for split in splits:
            split.bags.file = file
    first_facts = gather(facts, args.timeout)[0]  # For a node of servers, which has read nothing.
    return splits, facts or first_facts
