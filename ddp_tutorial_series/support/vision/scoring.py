"""Score an image classifier, as sums that can be added over processes."""

from argparse import Namespace

import torch
import torch.nn.functional as F

from ..data import load_batches
from ..runtime import Percent
from .image_data import ImageData


@torch.no_grad()
def score(
    model: torch.nn.Module, data: ImageData, samples: torch.Tensor, args: Namespace
) -> torch.Tensor:
    """The loss, the right answers and the count over these held-out samples.

    The caller sets eval mode.
    """
    totals = torch.zeros(3, dtype=torch.float64)
    device = next(model.parameters()).device
    for images, labels in load_batches(data.test, samples.split(args.batch_size), device, args):
        logits = model(images).cpu()
        labels = labels.cpu()
        totals[0] += F.cross_entropy(logits, labels, reduction="sum")
        totals[1] += (logits.argmax(dim=1) == labels).sum()
        totals[2] += len(labels)
    return totals


def as_scores(totals: torch.Tensor) -> dict[str, float]:
    loss_sum, correct, seen = totals.tolist()
    return {
        "test_loss": loss_sum / seen,
        "test_accuracy": Percent(correct / seen),
        "test_count": int(seen),
    }
