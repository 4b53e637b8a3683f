"""Turn --data into an image data set."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from ..data import remember, say_classes
from ..reporting import earlier_facts
from ..runtime import SAMPLE_DATA, Parser, UsageError, say, up_to
from .downloads import DOWNLOADS, download
from .idx import find_idx, load_idx
from .image_data import ImageData, InMemory
from .models import MODELS
from .pixel_levels import describe

DATA_HELP = (
    f"a directory of IDX files or of class folders, or {', '.join(DOWNLOADS)} (default: the sample)"
)


def add_data_arguments(parser: Parser, side: int | None = None) -> None:
    """The flags that `load_images` reads."""
    usual = "" if side else " (default: that of folder images, up to 64)"
    parser.add_argument("--data", help=DATA_HELP)
    parser.add_argument(
        "--image_size", type=up_to(8192), default=side, help=f"side of the model's input{usual}"
    )
    parser.add_argument(
        "--check_images", action="store_true", help="first list any unreadable images"
    )
    parser.per_node("data", "check_images")  # The data itself is compared, so it may move.
    parser.uses_memory("image_size")


def add_image_arguments(parser: Parser) -> None:
    """For a script that has the image job built in, where the lessons have task.py."""
    add_data_arguments(parser)
    parser.add_argument("--model", choices=MODELS, default="cnn", help="the network to train")
    parser.add_argument(
        "--schedule",
        choices=["constant", "onecycle"],
        default="constant",
        help="how the rate changes",
    )
    parser.add_workers(2)
    parser.add_training(batch_size=32, dropout=0.25, rates={"adam": 0.002, "sgd": 0.05})
    parser.per_node("image_size")  # What it leads to is compared.
    parser.may_change("schedule")


def load_images(args: Namespace) -> ImageData:
    data = read_data(args)
    if isinstance(data.test, InMemory):
        remember("train", data.checksum)
        remember("test", data.test.checksum())
    parts = [f"{len(data.train)} + {len(data.test)} images of {'x'.join(map(str, data.shape))}"]
    say(" | ".join(filter(None, [*parts, describe(data.levels)])))
    say_classes(data.classes, labels_of(data.train), labels_of(data.test))
    return data


def labels_of(split: Any) -> Any:
    if isinstance(split, Subset):
        return [split.dataset.targets[index] for index in split.indices]  # type: ignore[attr-defined]
    return split.labels if isinstance(split, InMemory) else split.targets


def read_data(args: Namespace) -> ImageData:
    root = SAMPLE_DATA if args.data is None else Path(args.data).expanduser()
    if args.data in DOWNLOADS and not root.exists():
        return download(args.data)
    if not root.is_dir():
        raise UsageError(
            f"--data {root} {'is not a directory' if root.exists() else 'does not exist'}. "
            f"Give a directory of IDX files or of class folders, or one of {', '.join(DOWNLOADS)}."
        )
    try:
        if directory := find_idx(root):
            return load_idx(directory)
        from .image_folders import load_folders

        return load_folders(
            root, args.image_size, args.seed, args.check_images, earlier_facts(args)
        )
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename or root}: {error.strerror}. Check --data."
        ) from error
