"""The image classifier that the scripts train: its flags, optimizer, batches and scores."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .data import Batches, to_device
from .reporting import one_cycle
from .runtime import Parser, Percent, fraction, require_room_for
from .vision import MODELS, ImageData, add_data_arguments, channels_last


def add_image_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add_data_arguments(parser)
    add("--model", choices=MODELS, default="cnn", help="the network to train")
    add("--dropout", type=fraction, default=0.25, help="fraction of units to drop")
    add("--schedule", choices=["constant", "onecycle"], default="constant", help="of the rate")
    parser.add_workers(2)
    parser.add_run()
    parser.add_optimizer({"adam": 0.002, "sgd": 0.05})
    parser.per_node("image_size")  # What it leads to is compared.
    parser.may_change("dropout", "schedule")


def build_model(args: Namespace, shape: Sequence[int], classes: Sequence[str]) -> nn.Module:
    build = functools.partial(MODELS[args.model], shape, len(classes), args.dropout)
    require_room_for(build, "Lower --image_size.")
    return channels_last(build())


def build_optimizer(args: Namespace, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    if args.optimizer == "sgd":
        return torch.optim.SGD(parameters, lr=args.lr, fused=True)
    return torch.optim.Adam(parameters, lr=args.lr, fused=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, args: Namespace, done: float) -> None:
    """Follow --lr and --schedule, in a job that is `done` (0 to 1). Groups keep their ratios."""
    groups = optimizer.param_groups
    scale = one_cycle(done) if args.schedule == "onecycle" else 1.0
    several = len({group["lr"] for group in groups}) > 1
    for group in groups:
        ratio = group.setdefault("lr_ratio", group["lr"] / args.lr if several else 1)
        group["lr"] = args.lr * scale * ratio


def load_batch(dataset: Any, row: torch.Tensor, device: torch.device, seed: int, epoch: int) -> Any:
    """For a trainer that is told its batches one at a time, and so cannot fetch ahead."""
    return to_device(Batches(dataset, None, seed, epoch)[row], device)


@torch.no_grad()
def score(
    model: nn.Module,
    data: ImageData,
    samples: torch.Tensor,
    args: Namespace,
    after_batch: Callable[[], None] = lambda: None,
) -> torch.Tensor:
    """The loss, the right answers and the count over these held-out samples. Set eval mode."""
    totals = torch.zeros(3, dtype=torch.float64)
    device = next(model.parameters()).device
    for (images, labels), size in data.load(
        data.test, samples.split(args.batch_size), device, args
    ):
        logits = model(images).cpu()
        labels = labels.cpu()
        totals[0] += F.cross_entropy(logits, labels, reduction="sum")
        totals[1] += (logits.argmax(dim=1) == labels).sum()
        totals[2] += size
        after_batch()
    return totals


def as_scores(totals: torch.Tensor) -> dict[str, float]:
    loss_sum, correct, seen = totals.tolist()
    accuracy = Percent(correct / seen)
    return {"test_loss": loss_sum / seen, "test_accuracy": accuracy, "test_count": int(seen)}


@torch.no_grad()
def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One CPU tensor, to send as one message. parameters_to_vector refuses channels_last."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors]).cpu()


@torch.no_grad()
def unflatten(flat: torch.Tensor, into: Sequence[torch.Tensor]) -> None:
    pieces = flat.to(into[0].device).split([tensor.numel() for tensor in into])
    for tensor, piece in zip(into, pieces, strict=True):
        tensor.copy_(piece.view(tensor.shape))
