"""Fine-tune a pretrained ResNet on a folder of photos for each class.

To use it, copy it over task.py.

    python single_gpu.py --data photos --weights imagenet

It shows two learning rates, a frozen stem, BatchNorm, and torchvision's transforms.
"""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models, transforms

from support.data import Data
from support.reporting import one_cycle
from support.runtime import Parser, Percent, fraction, non_negative, say
from support.vision import (
    Pictures,
    add_data_arguments,
    classify_images,
    load_images,
    load_pretrained,
    read_picture,
)

AS_PRETRAINED = [
    transforms.ToTensor(),
    transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]


def add_arguments(parser: Parser) -> None:
    add_data_arguments(parser, side=224)  # --data, --image_size and --check_images.
    parser.add_argument(
        "--model", choices=["resnet18", "resnet34", "resnet50"], default="resnet18", help="size"
    )
    parser.add_argument(
        "--weights", help="imagenet, a name on the hub, or a file (default: random)"
    )
    parser.add_argument(
        "--backbone_factor",
        type=non_negative,
        default=0.3,
        help="the backbone's rate, as a fraction of --lr",
    )
    parser.add_argument("--train_stem", action="store_true", help="do not freeze the first layers")
    parser.add_argument(
        "--sync_batchnorm", action="store_true", help="use the statistics of all ranks"
    )
    parser.add_argument(
        "--dropout", type=fraction, default=0.2, help="fraction of features to drop"
    )
    parser.add_optimizer({"adam": 0.003, "sgd": 0.03})
    parser.set_defaults(workers=2)
    parser.may_change("backbone_factor", "sync_batchnorm", "dropout")


def held_out_transform(side: int) -> transforms.Compose:
    return transforms.Compose(
        [transforms.Resize(side * 8 // 7), transforms.CenterCrop(side), *AS_PRETRAINED]
    )


def load_data(args: Namespace) -> Data:
    found = load_images(args)
    side = args.image_size
    augment = [
        transforms.RandomResizedCrop(side, scale=(0.6, 1)),
        transforms.RandomHorizontalFlip(),
    ]
    train = Pictures(
        found.train, side, transforms.Compose([*augment, *AS_PRETRAINED]), found.levels
    )
    return Data(
        train, Pictures(found.test, side, held_out_transform(side), found.levels), facts=found.facts
    )


class Classifier(nn.Module):
    def __init__(self, backbone: models.ResNet, classes: int, args: Namespace) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Sequential(
            nn.Dropout(args.dropout), nn.Linear(backbone.fc.in_features, classes)
        )
        backbone.fc = nn.Identity()
        self.frozen = [] if args.train_stem else ["conv1", "bn1", "layer1"]
        for name in self.frozen:
            backbone.get_submodule(name).requires_grad_(False)

    def train(self, mode: bool = True) -> "Classifier":
        super().train(mode)
        for name in self.frozen:  # Without gradients, BatchNorm would still update its statistics.
            self.backbone.get_submodule(name).eval()
        return self

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(pixels))


def build_model(args: Namespace, facts: dict[str, Any]) -> nn.Module:
    backbone = models.get_model(args.model)
    # Prediction loads the trained weights, and needs no others.
    if not getattr(args, "predicting", False):
        if args.weights:
            load_pretrained(backbone, args.model, args.weights)
        else:
            say("note: the weights are random. To fine-tune, give --weights imagenet, or a file.")
    model = Classifier(backbone, len(facts["classes"]), args)
    return nn.SyncBatchNorm.convert_sync_batchnorm(model) if args.sync_batchnorm else model


def build_optimizer(args: Namespace, model: Classifier) -> torch.optim.Optimizer:
    backbone = [parameter for parameter in model.backbone.parameters() if parameter.requires_grad]
    groups = [
        {"params": backbone, "lr": args.lr * args.backbone_factor},
        {"params": model.head.parameters()},
    ]
    if args.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=args.lr, momentum=0.9, fused=True)
    return torch.optim.Adam(groups, lr=args.lr, fused=True)


def schedule(args: Namespace, done: float) -> float:
    return one_cycle(done)


def losses(model: nn.Module, batch: Any) -> torch.Tensor:
    pixels, labels = batch
    return F.cross_entropy(model(pixels), labels, reduction="none")


def totals(model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
    pixels, labels = batch
    logits = model(pixels)
    return {
        "loss": F.cross_entropy(logits, labels, reduction="sum"),
        "correct": (logits.argmax(dim=1) == labels).sum(),
    }


def scores(totals: dict[str, torch.Tensor], count: int) -> dict[str, float]:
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
    """`inputs` are image files and directories."""
    side = args.image_size
    transform = held_out_transform(args.image_size)
    return classify_images(
        model,
        lambda path: transform(read_picture(path, side, facts.get("levels"))),
        facts["classes"],
        inputs,
        args,
    )
