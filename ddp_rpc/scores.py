"""Scores that accuracy alone would hide: what guessing gets, and AUC for two classes."""

import math
from typing import Any

import torch
import torch.distributed as dist


def guessing_line(classes: list[str], train: torch.Tensor, test: torch.Tensor) -> str:
    commonest = int(train.bincount().argmax())
    accuracy = (test == commonest).double().mean()
    return f"always guessing the commonest class, {classes[commonest]!r}, scores {accuracy:.2%}"


def area_under_curve(margins: torch.Tensor, labels: torch.Tensor) -> float:
    """The chance that a row of class 1 has a larger margin than one of class 0. Ties count half."""
    positive = margins[labels == 1]
    negative = margins[labels == 0].sort().values
    if len(positive) == 0 or len(negative) == 0:
        return math.nan
    below = torch.searchsorted(negative, positive)
    not_above = torch.searchsorted(negative, positive, right=True)
    return (below + not_above).sum().item() / (2 * len(positive) * len(negative))


class Ranking:
    """AUC is no sum over rows, so each rank keeps its rows' margins until the end."""

    def __init__(self) -> None:
        self.batches: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        if logits.shape[1] == 2:
            margins = logits[:, 1] - logits[:, 0]
            self.batches.append((margins.cpu(), labels.cpu()))

    def scores(self, group: dist.ProcessGroup | None = None) -> dict[str, float]:
        """Call on every rank. Empty with more than two classes."""
        of_ranks: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(of_ranks, self.batches, group)
        batches = [batch for of_rank in of_ranks for batch in of_rank]
        if not batches:
            return {}
        margins = torch.cat([margins for margins, _ in batches])
        labels = torch.cat([labels for _, labels in batches])
        return {"test_auc": area_under_curve(margins, labels)}
