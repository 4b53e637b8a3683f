"""Turn --data into an image data set."""

from argparse import Namespace
from pathlib import Path

from .cli import SAMPLE_DATA, Parser, count
from .downloads import DOWNLOADS, download
from .errors import UsageError
from .idx import find_idx, load_idx
from .image_data import ImageData
from .models import MODELS

DATA_HELP = f"a directory of IDX files or of class folders, or {', '.join(DOWNLOADS)} (default: the sample)"


def add_image_arguments(parser: Parser) -> None:
    """For a script that has the image job built in, where the lessons have task.py."""
    parser.add_argument("--data", help=DATA_HELP)
    parser.add_argument("--image_size", type=count, help="side for folder images (default: theirs, up to 64)")
    parser.add_argument("--model", choices=MODELS, default="cnn", help="network")
    parser.add_argument("--schedule", choices=["constant", "onecycle"], default="constant", help="of the rate")
    parser.add_workers(2)
    parser.add_training(batch_size=32, dropout=0.25, rates={"adam": 0.002, "sgd": 0.05})
    parser.per_node("data", "image_size")  # What they lead to is compared.
    parser.may_change("schedule")


def load_data(args: Namespace) -> ImageData:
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
        from .image_folders import load_folders  # Imports torchvision, which takes seconds.

        return load_folders(root, args.image_size, args.seed)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or root}: {error.strerror}. Check --data.") from error
