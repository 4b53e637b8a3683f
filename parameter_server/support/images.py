"""Turn --data into an image data set."""

from argparse import Namespace
from pathlib import Path

from .cli import SAMPLE_DATA, Parser, count, whole
from .downloads import DOWNLOADS, download
from .errors import UsageError
from .idx import find_idx, load_idx
from .image_data import ImageData
from .models import MODELS


def add_image_arguments(parser: Parser) -> None:
    forms = f"a directory of IDX files or of class folders, or one of {', '.join(DOWNLOADS)}"
    parser.add_argument("--data", help=f"{forms} (default: the sample of Fashion-MNIST)")
    parser.add_argument("--image_size", type=count, help="side for folder images (default: theirs, up to 64)")
    parser.add_argument("--workers", type=whole, default=2, help="processes that decode images for each rank")
    parser.add_argument("--model", choices=MODELS, default="cnn", help="network")
    parser.add_argument("--schedule", choices=["constant", "onecycle"], default="constant", help="of the lr")
    parser.add_training(batch_size=32, dropout=0.25, rates={"adam": 0.002, "sgd": 0.05})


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
