"""The held-out loss and accuracy, what guessing gets, and AUC for two classes."""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from labels import UNSEEN
from support.runtime import Percent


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


class Totals:
    """Sums over this rank's held-out rows. AUC is no sum, so it needs each row's margin."""

    def __init__(self) -> None:
        self.sums = torch.zeros(3, dtype=torch.float64)  # The loss, right answers and rows.
        self.batches: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        """A label that training never saw is wrong, and adds no loss."""
        logits = logits.cpu()
        self.sums[0] += F.cross_entropy(logits, labels, ignore_index=UNSEEN, reduction="sum")
        self.sums[1] += (logits.argmax(dim=1) == labels).sum()
        self.sums[2] += len(labels)
        if logits.shape[1] == 2:
            self.batches.append((logits[:, 1] - logits[:, 0], labels))

    def scores(self, group: dist.ProcessGroup | None = None) -> dict[str, float]:
        """Of all the ranks' rows. Call on every rank."""
        ranks: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(ranks, self, group)
        loss_sum, correct, seen = torch.stack([rank.sums for rank in ranks]).sum(0).tolist()
        found = {"test_loss": loss_sum / seen, "test_accuracy": Percent(correct / seen)}
        if batches := [batch for rank in ranks for batch in rank.batches]:
            margins, labels = map(torch.cat, zip(*batches, strict=True))
            found["test_auc"] = area_under_curve(margins, labels)
        return found | {"test_count": int(seen)}
