"""Say what was understood of the data, so that a misreading shows before any training."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..runtime import say

MOST_NAMED = 100


def listed(items: Iterable[Any], most: int = MOST_NAMED) -> str:
    names = [" ".join(str(item).splitlines())[:200] for item in items]
    return ", ".join(names[:most]) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )


def say_classes(names: Sequence[str], train: Any, test: Any) -> None:
    """`train` and `test` have a class number for each sample. One below 0 is of no class."""
    splits = (torch.as_tensor(labels) for labels in (train, test))
    counts = (labels[labels >= 0].bincount(minlength=len(names)).tolist() for labels in splits)
    each = (
        f"{name} {trained}+{held_out}"
        for name, trained, held_out in zip(names, *counts, strict=True)
    )
    say(f"{len(names)} classes (training+held out): {listed(each)}")
