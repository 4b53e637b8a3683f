"""The image classifiers, and how they are optimised.

None uses batch normalisation: it makes the result depend on how a batch is split between ranks.
"""

import functools
import math
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn

from ..reporting import one_cycle
from ..runtime import require_room_for


def mlp(shape: Sequence[int], classes: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 128),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(128, classes),
    )


def cnn(shape: Sequence[int], classes: int, dropout: float) -> nn.Module:
    channels, height, width = shape
    # Pooling before the ReLU gives the same numbers as after it, for a quarter of the work.
    return nn.Sequential(
        nn.Conv2d(channels, 16, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * math.ceil(height / 4) * math.ceil(width / 4), 128),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(128, classes),
    )


def resnet18(shape: Sequence[int], classes: int, dropout: float) -> nn.Module:
    import torchvision

    model = torchvision.models.resnet18(
        num_classes=classes, norm_layer=lambda width: nn.GroupNorm(32, width)
    )
    model.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    model.avgpool = nn.Sequential(model.avgpool, nn.Dropout(dropout))
    return model


MODELS: dict[str, Callable[..., nn.Module]] = {"cnn": cnn, "mlp": mlp, "resnet18": resnet18}


def build_model(args: Namespace, shape: Sequence[int], classes: Sequence[str]) -> nn.Module:
    build = functools.partial(MODELS[args.model], shape, len(classes), args.dropout)
    require_room_for(build, "Lower --image_size.")
    # Convolutions and pooling are much faster with each pixel's channels side by side.
    return build().to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def build_optimizer(args: Namespace, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    if args.optimizer == "sgd":
        return torch.optim.SGD(parameters, lr=args.lr, fused=True)
    return torch.optim.Adam(parameters, lr=args.lr, fused=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, args: Namespace, done: float) -> None:
    """Follow --lr and --schedule, in a job that is `done` (0 to 1).

    Groups keep the ratios of their rates.
    """
    groups = optimizer.param_groups
    scale = one_cycle(done) if args.schedule == "onecycle" else 1.0
    several = len({group["lr"] for group in groups}) > 1
    for group in groups:
        group["lr"] = (
            args.lr * scale * group.setdefault("lr_ratio", group["lr"] / args.lr if several else 1)
        )
