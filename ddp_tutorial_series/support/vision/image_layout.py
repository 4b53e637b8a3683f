"""Find the image files, the class folders and the splits in a directory."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ..runtime import UsageError, say

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
EXTENSIONS += (".gif", ".jfif", ".avif", ".heic")  # type: ignore[assignment]
TRAIN_NAMES = ("train", "training")
TEST_NAMES = (
    "test",
    "val",
    "valid",
    "validation",
    "testing",
    "dev",
    "eval",
    "evaluation",
    "holdout",
)  # Best first.
FILLER = r"data|sets?|images?|imgs?|split"


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def is_image(root: Path, path: str | Path) -> bool:
    parts = Path(path).relative_to(root).parts
    return parts[-1].lower().endswith(EXTENSIONS) and not any(map(is_hidden, parts))


def composed(name: str) -> str:
    """macOS and Linux spell an accented file name with different code points."""
    return unicodedata.normalize("NFC", name)


def files_under(folder: str | Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Through links too, except one that leads back to a folder that it is in."""
    real = os.path.realpath(folder)
    if any(Path(outer).is_relative_to(real) for outer in above):
        return
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not is_hidden(entry.name)]
    for entry in visible:
        yield from files_under(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def images_under(folder: str | Path) -> Iterator[str]:
    return (path for path in files_under(folder) if path.lower().endswith(EXTENSIONS))


def class_folders(root: Path) -> list[str]:
    folders = (path for path in root.iterdir() if path.is_dir() and not is_hidden(path.name))
    return sorted(folder.name for folder in folders if any(images_under(folder)))


def unwrapped(folder: Path) -> Path:
    """Skip the extra outer folders that archives often add."""
    while len(inside := class_folders(folder)) == 1 and class_folders(folder / inside[0]):
        if (folder / inside[0]).resolve() in (folder.resolve(), *folder.resolve().parents):
            break
        folder /= inside[0]
    return folder


def read_name(name: str) -> tuple[str | None, list[str]]:
    """The word that names a split, and the rest: ("train", ["seg"]) for seg_train."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = [re.sub(f"({FILLER})+$", "", word) for word in re.findall(r"[^\W\d_]+|\d+", spaced)]
    split = next((word for word in words if word in TRAIN_NAMES + TEST_NAMES), None)
    return split, [word for word in words if word and word != split]


def find_splits(root: Path) -> tuple[Path, Path | None]:
    """The folder of training classes, and that of held-out ones if there is one."""
    root = unwrapped(root)
    read = {root / name: read_name(name) for name in class_folders(root)}
    held_out = [path for word in TEST_NAMES for path in read if read[path][0] == word]
    held_out.sort(key=lambda path: path.name.lower() not in TEST_NAMES[:4])

    # And not a class, such as "steam train" beside "test tube".
    def is_training(path: Path) -> bool:
        split, rest = read[path]
        paired = any(
            read[o][1] == rest or (class_folders(o) and class_folders(path)) for o in held_out
        )
        return split in TRAIN_NAMES and bool(paired or (not rest and class_folders(path)))

    if not (training := list(filter(is_training, read))):
        return root, None
    training = [path for path in training if path.name.lower() == "train"] or training
    if len(training) > 1:
        raise UsageError(
            f"{training[0]} and {training[1]} both look like the training split. Keep one here."
        )
    train = unwrapped(training[0])
    if not (classes := set(map(composed, class_folders(train)))):
        raise UsageError(
            f"{train} holds images but no class folders, and a table of labels is not read. Put "
            "the images of each class in a folder of its own there, or give task.py a Dataset "
            "that reads your labels."
        )
    for path in held_out:
        for folder in (path, unwrapped(path)):
            found = set(map(composed, class_folders(folder)))
            if found & classes or len(found) > 1:
                return train, folder
        say(f"note: {path} has no class folders, so its images have no labels to score by.")
    return train, None
