"""Read images in IDX files, the format of MNIST."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import torch

from ..runtime import UsageError, say
from .image_data import ImageData, InMemory
from .image_layout import is_hidden

NAME = re.compile(
    r"(?:.*[-_.])?(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?", re.IGNORECASE
)
FASHION = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")  # noqa: SIM905
BEST_GZIP_RATIO = 1032
MOST_UNZIPPED = 4 << 30
AGAIN = "Download or copy it again."


def idx_files(directory: Path) -> dict[tuple[str, str], Path]:
    """By (train or test, images or labels).

    Of a file and its gzipped twin, the plain one is taken.
    """
    sets: dict[str, dict[tuple[str, str], Path]] = {}
    for path in sorted(directory.iterdir(), reverse=True):
        if (match := NAME.fullmatch(path.name)) and path.is_file() and not is_hidden(path.name):
            files = sets.setdefault(path.name[: match.start(1)], {})
            files["train" if match[1].lower() == "train" else "test", match[2].lower()] = path
    if len(sets) > 1 and "" not in sets:
        names = ", ".join(f"{prefix}*" for prefix in sorted(sets))
        raise UsageError(
            f"{directory} holds several data sets: {names}. Put one in a directory of its own."
        )
    return sets[min(sets)] if sets else {}


def find_idx(root: Path) -> Path | None:
    """Find IDX files in `root`, in torchvision's `root/NAME/raw`, or in its only folder."""
    if idx_files(root):
        return root
    found = [
        path
        for path in (root / "raw", *sorted(root.glob("*/raw")))
        if path.is_dir() and idx_files(path)
    ]
    if len(found) > 1:
        raise UsageError(
            f"{root} holds several data sets. Give --data one of: {', '.join(map(str, found))}."
        )
    inside = [path for path in root.iterdir() if path.is_dir() and not is_hidden(path.name)]
    if not found and len(inside) == 1 and not inside[0].is_symlink():
        return find_idx(inside[0])
    return found[0] if found else None


def read_idx(path: Path) -> torch.Tensor:
    with open(path, "rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"  # Browsers often unzip a download and keep its name.
    try:
        with gzip.open(path) if zipped else open(path, "rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08" or not 1 <= magic[3] <= 4:
                raise UsageError(f"{path} is not an IDX file of unsigned bytes. {AGAIN}")
            shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
            claimed = math.prod(shape)
            content = bytearray()
            if claimed == 0:
                raise UsageError(f"{path} holds no samples. Give --data a data set that has some.")
            # The header may lie, so memory grows only with what has really been read.
            if claimed <= path.stat().st_size * (BEST_GZIP_RATIO if zipped else 1):
                if zipped and claimed > MOST_UNZIPPED:
                    raise UsageError(
                        f"{path} holds {claimed:,} bytes, and the limit for a gzipped file is 4 "
                        "GiB. If it is what you expect, unzip it."
                    )
                while len(content) <= claimed and (chunk := file.read(1 << 20)):
                    content += chunk
    except (EOFError, zlib.error, gzip.BadGzipFile, struct.error) as error:
        raise UsageError(f"{path} is truncated or damaged. {AGAIN}") from error
    if len(content) != claimed:
        holds = "more" if len(content) > claimed else "less"
        raise UsageError(
            f"the header of {path} claims {claimed:,} bytes, but it holds {holds}. {AGAIN}"
        )
    return torch.frombuffer(content, dtype=torch.uint8).view(shape)


def read_split(directory: Path, split: str) -> InMemory:
    files = idx_files(directory)
    stem = "train" if split == "train" else "t10k"
    for kind, name in (
        ("images", f"{stem}-images-idx3-ubyte"),
        ("labels", f"{stem}-labels-idx1-ubyte"),
    ):
        if (split, kind) not in files:
            raise UsageError(f"{directory} lacks {name}. Put it there, gzipped or not.")
    pixels = read_idx(files[split, "images"])
    labels = read_idx(files[split, "labels"])
    if pixels.dim() < 3 or labels.dim() != 1 or len(pixels) != len(labels):
        raise UsageError(
            f"{files[split, 'images']} has shape {list(pixels.shape)} and "
            f"{files[split, 'labels'].name} has {list(labels.shape)}. They need one label for "
            "each image."
        )
    if pixels.dim() == 3:
        return InMemory(pixels.unsqueeze(1), labels)
    return InMemory(pixels.permute(0, 3, 1, 2) if pixels.shape[3] <= 4 else pixels, labels)


def class_names(directory: Path, classes: int) -> list[str]:
    """IDX files have only numbers. Names come from classes.txt beside them, one a line."""
    if (path := directory / "classes.txt").is_file():
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeError as error:
            raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        names = [line.strip() for line in text.splitlines() if line.strip()]
        if len(names) < classes:
            raise UsageError(
                f"{path} names {len(names)} classes of {classes}. Give one name a line."
            )
        return names
    if classes == len(FASHION) and re.search(
        "fashion.?mnist", "/".join(directory.resolve().parts[-2:]), re.I
    ):
        return FASHION
    return [str(number) for number in range(classes)]


def load_idx(directory: Path) -> ImageData:
    train = read_split(directory, "train")
    test = read_split(directory, "test")
    if train.pixels.shape[1:] != test.pixels.shape[1:]:
        raise UsageError(
            f"the training and test images in {directory} differ in size. Use one data set."
        )
    if train.labels.min() == train.labels.max():
        raise UsageError(
            f"every training image in {directory} has the same label. Give two classes or more."
        )
    if idx_files(directory)["train", "images"].name.lower().startswith("emnist"):
        say(
            "note: EMNIST stores its images transposed, so transpose yours before you predict "
            "with this run."
        )
    classes = int(max(train.labels.max(), test.labels.max())) + 1
    return ImageData(train, test, class_names(directory, classes), train.checksum())
