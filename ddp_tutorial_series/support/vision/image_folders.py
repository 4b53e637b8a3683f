"""Read a folder for each class. Only the file names are held in memory."""

import functools
import os
import random
import statistics
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from ..data import listed, remember
from ..runtime import UsageError, say
from .image_data import ImageData
from .image_files import levels_of, open_image, read_image, require_readable
from .image_layout import (
    class_folders,
    composed,
    files_under,
    find_splits,
    images_under,
    is_image,
)

LARGEST_DEFAULT_SIDE = 64
HELD_OUT = 0.2


class Folder(ImageFolder):
    """Numbers its classes by a given list, since a test folder may lack some of them."""

    def __init__(self, root: Path, names: list[str]) -> None:
        self.names = names
        super().__init__(root)

    @staticmethod
    def make_dataset(
        directory: str | Path, class_to_idx: dict[str, int], *_: Any, **__: Any
    ) -> list[Any]:
        return [
            (path, class_to_idx[name])
            for name in sorted(class_to_idx)
            for path in sorted(images_under(Path(directory, name)), key=os.path.split)
        ]

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        numbers = {name: i for i, name in enumerate(self.names)}
        found = class_folders(Path(directory))
        if unknown := [name for name in found if composed(name) not in numbers]:
            raise UsageError(
                f"the class {Path(directory, unknown[0])} has no training images. Add some."
            )
        return self.names, {name: numbers[composed(name)] for name in found}


def about_a_thousand(paths: list[str]) -> list[str]:
    return paths[:: max(1, len(paths) // 1000)]


def usual_shape(paths: list[str], side: int | None) -> tuple[int, int, int]:
    """From the headers of about 1,000 files: colour if any is, and their median size."""
    colour = False
    sides = []
    for path in about_a_thousand(paths):
        with open_image(path) as image:
            colour |= Image.getmodebase(image.mode) != "L"
            sides.append(max(image.size))
    side = side or min(statistics.median_low(sides), LARGEST_DEFAULT_SIDE)
    return 3 if colour else 1, side, side


def split_each_class(folder: Folder, seed: int) -> tuple[Subset, Subset]:
    by_class: dict[int, list[int]] = {}
    for index, label in enumerate(folder.targets):
        by_class.setdefault(label, []).append(index)
    train = []
    test = []
    shuffler = random.Random(seed)
    for indices in by_class.values():
        shuffler.shuffle(indices)
        held_out = max(1, round(HELD_OUT * len(indices))) if len(indices) > 1 else 0
        test += indices[:held_out]
        train += indices[held_out:]
    if not test:
        raise UsageError(
            f"{folder.root} has one image of each class, so none can be held out. Add more."
        )
    return Subset(folder, train), Subset(folder, test)


def say_what_is_left_out(root: Path, used: list[str]) -> None:
    def place(path: Path) -> str:
        top, *below = path.relative_to(root).parts
        if is_image(root, path):
            return f"images in {root / top if below else root}"
        return f"{path.suffix.lower() or 'other'} files"

    if left := Counter(place(Path(path)) for path in sorted(set(files_under(root)) - set(used))):
        say(f"left out: {listed((f'{number} {what}' for what, number in left.most_common()), 10)}")


def load_folders(
    root: Path,
    side: int | None,
    seed: int,
    check: bool = False,
    earlier: dict[str, Any] | None = None,
) -> ImageData:
    """`earlier` are the facts of a run that this data carries on.

    Its weights know only its size and scale.
    """
    train_root, test_root = find_splits(root)
    names = sorted(map(composed, folders := class_folders(train_root)))
    if len(names) < 2:
        raise UsageError(
            f"{train_root} has no IDX files, and {len(names)} folders of images. "
            "Put the images of each class in a folder of its own, for two classes or more."
        )
    first, second = (class_folders(train_root / name) for name in folders[:2])
    if len(shared := sorted(set(first) & set(second))) > 1:
        inner = listed(shared, 5)
        say(
            f"note: {folders[0]} and {folders[1]} are taken as classes, and not the folders in "
            f"each: {inner}."
        )

    train = Folder(train_root, names)
    test = test_root and Folder(test_root, names)
    paths = [path for path, _ in train.samples]
    used = paths + [path for path, _ in (test.samples if test else [])]
    if check:
        require_readable(used)
    say(f"training on {train_root} | holding out {test_root or 'a seeded fifth of each class'}")
    say_what_is_left_out(root, used)
    levels = earlier.get("levels", {}) if earlier else levels_of(about_a_thousand(paths))
    shape = (
        earlier["shape"]
        if earlier and "shape" in earlier and not side
        else usual_shape(paths, side)
    )
    train.loader = functools.partial(read_image, shape=shape, levels=levels)
    listing = "\n".join(composed(Path(path).relative_to(train_root).as_posix()) for path in paths)
    checksum = zlib.crc32(listing.encode(errors="surrogateescape"))
    remember("train", paths)
    if not test:
        return ImageData(*split_each_class(train, seed), names, checksum, levels)
    remember("test", used[len(paths) :])
    test.loader = train.loader
    return ImageData(train, test, names, checksum, levels)
