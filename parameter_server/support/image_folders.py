"""Read a folder for each class. Only the file names are held in memory."""

import functools
import random
import statistics
import unicodedata
import zlib
from pathlib import Path

from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import IMG_EXTENSIONS

from .errors import UsageError
from .image_data import ImageData
from .image_files import open_image, read_image, require_readable

EXTENSIONS = (*IMG_EXTENSIONS, ".gif", ".jfif", ".avif", ".heic")
TEST_NAMES = ("test", "val", "valid", "validation")
LARGEST_DEFAULT_SIDE = 64
HELD_OUT = 0.2


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def is_image(root: Path, path: str | Path) -> bool:
    parts = Path(path).relative_to(root).parts
    return parts[-1].lower().endswith(EXTENSIONS) and not any(map(is_hidden, parts))


def class_folders(root: Path) -> list[str]:
    folders = (path for path in root.iterdir() if path.is_dir())
    return sorted(folder.name for folder in folders if any(is_image(root, f) for f in folder.rglob("*")))


def composed(name: str) -> str:
    """macOS and Linux spell an accented file name with different code points."""
    return unicodedata.normalize("NFC", name)


class Folder(ImageFolder):
    """Numbers its classes by a given list, since a test folder may lack some of them."""

    def __init__(self, root: Path, names: list[str]) -> None:
        self.names = names
        super().__init__(root, is_valid_file=functools.partial(is_image, root))

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        numbers, found = {name: i for i, name in enumerate(self.names)}, class_folders(Path(directory))
        if unknown := [name for name in found if composed(name) not in numbers]:
            raise UsageError(f"the class {Path(directory, unknown[0])} has no training images. Add some.")
        return self.names, {name: numbers[composed(name)] for name in found}


def usual_shape(paths: list[str], side: int | None) -> tuple[int, int, int]:
    """Judged from the headers of about a thousand files: colour if any is, and their median size."""
    colour, sides = False, []
    for path in paths[:: max(1, len(paths) // 1000)]:
        with open_image(path) as image:
            colour |= Image.getmodebase(image.mode) != "L"
            sides.append(max(image.size))
    side = side or min(statistics.median_low(sides), LARGEST_DEFAULT_SIDE)
    return 3 if colour else 1, side, side


def split_each_class(folder: Folder, seed: int) -> tuple[Subset, Subset]:
    by_class: dict[int, list[int]] = {}
    for index, label in enumerate(folder.targets):
        by_class.setdefault(label, []).append(index)
    train, test, shuffler = [], [], random.Random(seed)
    for indices in by_class.values():
        shuffler.shuffle(indices)
        held_out = max(1, round(HELD_OUT * len(indices))) if len(indices) > 1 else 0
        test += indices[:held_out]
        train += indices[held_out:]
    if not test:
        raise UsageError(f"{folder.root} has one image of each class, so none can be held out. Add more.")
    return Subset(folder, train), Subset(folder, test)


def load_folders(root: Path, side: int | None, seed: int, check: bool = False) -> ImageData:
    parts = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    train_root = parts["train"] if "train" in parts and class_folders(parts["train"]) else root
    if train_root == root and "train" in parts and parts.keys() & TEST_NAMES:
        train_root = parts["train"]  # These are splits without class folders, not classes called so.
    names = sorted(map(composed, class_folders(train_root)))
    if len(names) < 2:
        raise UsageError(
            f"{train_root} has no IDX files, and {len(names)} folders of images. "
            "Put the images of each class in a folder of its own, for two classes or more."
        )
    if check:
        require_readable([str(path) for path in sorted(root.rglob("*")) if is_image(root, path)])
    train = Folder(train_root, names)
    paths = [path for path, _ in train.samples]
    train.loader = functools.partial(read_image, shape=usual_shape(paths, side))
    listing = "\n".join(composed(Path(path).relative_to(train_root).as_posix()) for path in paths)
    checksum = zlib.crc32(listing.encode(errors="surrogateescape"))

    for name in TEST_NAMES:
        if train_root != root and name in parts and class_folders(parts[name]):
            test = Folder(parts[name], names)
            test.loader = train.loader
            return ImageData(train, test, names, checksum)
    return ImageData(*split_each_class(train, seed), names, checksum)
