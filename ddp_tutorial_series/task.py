"""The job that the lessons train: its data, model, loss and scores. This is the file to edit.

It classifies images. Nothing in it is distributed, so try it with single_gpu.py and then run it
unchanged on a cluster. tasks/ has three more, each of which can take its place.
"""

import functools
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from support.data import Data
from support.reporting import one_cycle
from support.runtime import Parser, Percent, fraction, require_room_for
from support.vision import (
    MODELS,
    add_data_arguments,
    channels_last,
    classify_images,
    load_images,
    read_image,
)


def add_arguments(parser: Parser) -> None:
    add_data_arguments(parser)  # --data, --image_size and --check_images.
    parser.add_argument("--model", choices=MODELS, default="cnn", help="the network to train")
    parser.add_argument("--dropout", type=fraction, default=0.25, help="fraction of units to drop")
    parser.add_argument(
        "--schedule",
        choices=["constant", "onecycle"],
        default="constant",
        help="how the rate changes",
    )
    parser.add_optimizer({"adam": 0.002, "sgd": 0.05})
    # For decoding files. With samples that are quick to fetch, 0 is faster.
    parser.set_defaults(workers=2)
    # A resume refuses a change in any flag that is not listed here.
    parser.may_change("dropout", "schedule")
    # These may also differ between nodes. A resume compares the images themselves.
    parser.per_node("image_size")


def load_data(args: Namespace) -> Data:
    found = load_images(args)
    return Data(found.train, found.test, facts=found.facts)


def build_model(args: Namespace, facts: dict[str, Any]) -> nn.Module:
    """Prediction calls this too, with the settings and facts from run.json."""
    build = functools.partial(
        MODELS[args.model], facts["shape"], len(facts["classes"]), args.dropout
    )
    require_room_for(build, "Lower --image_size.")
    return channels_last(build())


def build_optimizer(args: Namespace, model: nn.Module) -> torch.optim.Optimizer:
    if args.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), lr=args.lr, fused=True)
    return torch.optim.Adam(model.parameters(), lr=args.lr, fused=True)


def schedule(args: Namespace, done: float) -> float:
    """A factor on each group's starting rate, when the fraction `done` of the job is over."""
    return one_cycle(done) if args.schedule == "onecycle" else 1.0


def losses(model: nn.Module, batch: Any) -> torch.Tensor:
    """One loss for each sample. The lesson takes the mean over all the ranks' samples.

    For a mean over tokens or pixels, return each sample's summed loss, and its count of them.
    """
    pixels, labels = batch
    return F.cross_entropy(model(pixels), labels, reduction="none")


def totals(model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
    """Sums over a held-out batch.

    They get added up over batches and ranks, which a mean could not be. A value that is wrapped in
    support.data.PerSample, such as predictions for ROC-AUC, reaches `scores` whole.
    """
    pixels, labels = batch
    logits = model(pixels)
    return {
        "loss": F.cross_entropy(logits, labels, reduction="sum"),
        "correct": (logits.argmax(dim=1) == labels).sum(),
    }


def scores(totals: dict[str, torch.Tensor], count: int) -> dict[str, float]:
    """What goes into metrics.jsonl, from the totals of all `count` held-out samples."""
    return {
        "test_loss": totals["loss"].item() / count,
        "test_accuracy": Percent(totals["correct"].item() / count),
    }


def add_prediction_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--picture", type=Path, help="also draw the images and their classes in this file"
    )


def predict(
    model: nn.Module, args: Namespace, facts: dict[str, Any], inputs: list[str]
) -> Iterable[str]:
    """The lines that predict.py prints. Here, `inputs` are image files and directories."""
    read = functools.partial(read_image, shape=facts["shape"], levels=facts.get("levels"))
    return classify_images(model, read, facts["classes"], inputs, args)
