"""Find the images, classes and splits in a directory, and decode an image as a viewer shows it.

Training and prediction decode a file in the same way.
"""

import contextlib
import gzip
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from .runtime import UsageError, as_usage_error, say

IMAGE = re.compile(r"\.(jpe?g|png|ppm|bmp|pgm|tiff?|webp|gif|jfif|avif|heic)$", re.I)
HIDDEN = re.compile(r"\..*|__MACOSX|__pycache__|@eaDir")
IDX = re.compile(r"(.*[-_.]|)(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(?:\.gz)?", re.I)
TRAIN_NAMES = ["train", "training"]
TEST_NAMES = "test val valid validation testing dev eval evaluation holdout".split()  # noqa: SIM905
# The values that become black and white, in deep integer ("I") and float ("F") images.
Levels = dict[str, list[float]]
USUAL_LEVELS: Levels = {"I": [0, 65536], "F": [0, 256]}


# Directories


def entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not HIDDEN.fullmatch(path.name))


def files_under(folder: str | Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Through links too, except one that leads back to a folder that it is in."""
    real = Path(folder).resolve()
    if any(outer.is_relative_to(real) for outer in above):
        return
    for entry in list(os.scandir(folder)):
        if not HIDDEN.fullmatch(entry.name):
            yield from files_under(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def images_under(folder: str | Path) -> Iterator[str]:
    return filter(IMAGE.search, files_under(folder))


def class_folders(root: Path) -> list[Path]:
    return [path for path in entries(root) if path.is_dir() and any(images_under(path))]


def class_names(root: Path) -> list[str]:
    return sorted(composed(folder.name) for folder in class_folders(root))


def composed(name: str) -> str:
    """macOS and Linux spell an accented file name with different code points."""
    return unicodedata.normalize("NFC", name)


def unwrapped(folder: Path) -> Path:
    """Skip the extra outer folders that archives often add."""
    while len(inside := class_folders(folder)) == 1 and class_folders(inside[0]):
        if folder.resolve().is_relative_to(inside[0].resolve()):
            break
        folder = inside[0]
    return folder


def split_name(folder: Path) -> tuple[str | None, list[str]]:
    """The word that names a split, and the rest: ("train", ["seg"]) for seg_train."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder.name).lower()
    words = re.findall(r"[^\W\d_]+|\d+", spaced)
    words = [re.sub("(data|sets?|images?|imgs?|split)+$", "", word) for word in words]
    split = next((word for word in words if word in TRAIN_NAMES + TEST_NAMES), None)
    return split, [word for word in words if word and word != split]


def find_splits(root: Path) -> tuple[Path, Path | None]:
    """The folder of training classes, and that of held-out ones if there is one."""
    root = unwrapped(root)
    folders = class_folders(root)
    held_out = [path for word in TEST_NAMES for path in folders if split_name(path)[0] == word]
    held_out.sort(key=lambda path: path.name.lower() not in TEST_NAMES[:4])

    def is_training(path: Path) -> bool:
        """And not a class, such as "steam train" beside "test tube"."""
        split, rest = split_name(path)
        if split not in TRAIN_NAMES:
            return False
        is_nested = bool(class_folders(path)) and (not rest or any(map(class_folders, held_out)))
        return is_nested or any(split_name(other)[1] == rest for other in held_out)

    training = list(filter(is_training, folders))
    if not training:
        return root, None
    training = [path for path in training if path.name.lower() == "train"] or training
    if len(training) > 1:
        raise UsageError(f"{training[0]} and {training[1]} both look like training data. Keep one.")
    train = unwrapped(training[0])
    for path in held_out:
        for folder in (path, unwrapped(path)):
            found = set(class_names(folder))
            if len(found) > 1 or found & set(class_names(train)):
                return train, folder
        say(f"note: {path} has no class folders, so its images have no labels to score by.")
    return train, None


def labelled_images(root: Path, classes: list[str]) -> list[tuple[str, int]]:
    """Each image's path, and its number in `classes`. A held-out folder may lack some of them."""
    samples = []
    for folder in class_folders(root):
        if composed(folder.name) not in classes:
            raise UsageError(f"the class {folder} has no training images. Add some.")
        label = classes.index(composed(folder.name))
        samples += [(path, label) for path in sorted(images_under(folder), key=os.path.split)]
    return samples


# IDX, the format of MNIST


def find_idx(root: Path) -> dict[str, Path]:
    """By names such as "test-labels": in `root`, torchvision's `NAME/raw`, or its only folder."""
    inside = [path for path in entries(root) if path.is_dir()]
    sets: dict[Path, dict[str, Path]] = {}
    for folder in filter(Path.is_dir, [root, root / "raw", *(path / "raw" for path in inside)]):
        # Of a file and its gzipped twin, the plain one wins.
        for path in reversed(entries(folder)):
            if match := IDX.fullmatch(path.name):
                name = f"{match[2]}-{match[3]}".lower().replace("t10k", "test")
                sets.setdefault(folder / f"{match[1]}*", {})[name] = path
    if len(sets) > 1 and root / "*" not in sets:
        names = ", ".join(map(str, sets))
        raise UsageError(f"{root} holds several data sets: {names}. Give one in its own directory.")
    if not sets and len(inside) == 1 and not inside[0].is_symlink():
        return find_idx(inside[0])
    return sets.get(root / "*") or next(iter(sets.values()), {})


def read_idx(path: Path) -> torch.Tensor:
    with as_usage_error(f"read {path}", "Download or copy it again."), open(path, "rb") as raw:
        is_zipped = raw.peek(2).startswith(b"\x1f\x8b")  # Browsers unzip it, and keep its name.
        file: Any = gzip.open(raw) if is_zipped else raw  # noqa: SIM115 (it holds only `raw`)
        if file.read(3) != b"\0\0\x08":
            raise ValueError("it is not an IDX file of unsigned bytes")
        shape = [int.from_bytes(file.read(4), "big") for _ in range(ord(file.read(1)))]
        size = math.prod(shape)
        if is_zipped and size > 4 << 30:
            raise UsageError(f"{path} claims {size:,} bytes. Over 4 GiB, unzip it first.")
        content = bytearray()  # Not bytes, which torch cannot use without a second copy.
        while block := file.read(1_000_000):
            content += block
            if is_zipped and len(content) > size:  # A small file can unzip to any size.
                break
        if not 0 < size == len(content):
            raise ValueError(
                f"its header claims {size:,} bytes of samples, and it has {len(content):,}"
            )
    return torch.frombuffer(content, dtype=torch.uint8).view(shape)


# Decoding


@contextlib.contextmanager
def open_image(path: str | Path) -> Iterator[Any]:
    fix = (
        "If it is damaged, replace it, or remove it and resume with --allow_changed_data. Convert "
        "HEIC to JPEG. --check_images lists all such files."
    )
    with as_usage_error(f"read the image {path}", fix), Image.open(path) as image:
        yield image


def find_levels(paths: Sequence[Any]) -> Levels:
    """One scale for those of these files that have deep pixels. Empty if the usual one will do."""
    found: dict[str, list[np.ndarray]] = {}
    deep_colour = []
    for path in paths:
        with open_image(path) as image:
            if image.mode[0] in USUAL_LEVELS:
                values = np.random.default_rng(0).choice(np.ravel(image), 4000)
                found.setdefault(image.mode[0], []).append(values)
            elif re.search(r"RGB.?;16[BLN]", str(getattr(image, "tile", ""))):
                deep_colour.append(np.max(image.convert("RGB")))  # Pillow keeps the top 8 bits.
    if max(deep_colour, default=255) < 32:
        raise UsageError(
            f"images such as those beside {paths[0]} use little of their 16 bits of colour, and "
            "would be nearly black. Scale them to 8 bits, or to all 16."
        )
    levels = {}
    for kind, parts in found.items():
        chosen = choose_levels(kind, np.concatenate(parts))
        if np.mean([fits(values, *chosen) for values in parts]) < 0.9:
            raise UsageError(
                f"no one scale shows the images beside {paths[0]}. Give them all the same range, "
                "without marks for missing pixels."
            )
        if chosen != USUAL_LEVELS[kind]:
            levels[kind] = chosen
    return levels


def choose_levels(kind: str, values: np.ndarray) -> list[float]:
    """The smallest usual range that holds these. If they use little of it, that of their bulk."""
    values = values[np.isfinite(values)].astype(float)
    if len(np.unique(values)) < 2:
        return USUAL_LEVELS[kind]
    low, high = np.quantile(values, [0.002, 0.998]).tolist()
    whites = [256, 1024, 4096, 16384, 65536] if kind == "I" else [1, 256]
    white = next((white for white in whites if values.max() < white + (white == 1) * 1e-6), None)
    if white and values.min() >= 0 and (high - low > white / 8 or low == high):
        return [0, white]
    return [low, high] if low < high else [values.min().item(), values.max().item()]


def to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = (values.astype(float) - black) * (256 / (white - black))
    return np.nan_to_num(scaled).clip(0, 255).astype(np.uint8)


def fits(values: np.ndarray, black: float, white: float) -> bool:
    """Whether the levels neither cut off much of this picture, nor leave a mere few greys of it."""
    values = values[np.isfinite(values)]
    far_outside = abs(values - (black + white) / 2) > 1.5 * (white - black)
    has_greys = len(np.unique(to_bytes(values, black, white))) > 4 or len(np.unique(values)) <= 32
    return bool(values.size and far_outside.mean() <= 0.05 and has_greys)


def as_seen(image: Any, levels: Levels | None = None) -> Image.Image:
    """As a viewer shows it: upright, 8 bits deep, and on white, unless it is itself white."""
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in USUAL_LEVELS:  # Converting would clip these instead of scaling them.
        values = np.asarray(image)
        black, white = (USUAL_LEVELS | (levels or {}))[image.mode[0]]
        pixels = to_bytes(values, black, white)
        if (pixels.max() <= 1 or np.mean(pixels == 255) > 0.2) and not fits(values, black, white):
            raise ValueError(f"this data goes from {black:g} to {white:g}. Save it on that scale")
        image = Image.fromarray(pixels)
    if not image.has_transparency_data:
        return image
    for background in ("white", "black"):
        seen: Any = Image.alpha_composite(
            Image.new("RGBA", image.size, background), image.convert("RGBA")
        )
        if np.min(seen.convert("L")) < 224:
            break
    return seen


def read_picture(
    path: str | Path, side: int, levels: Levels | None = None, mode: str = "RGB"
) -> Image.Image:
    """`side` is the least that will be needed. A JPEG decodes far faster at a reduced size."""
    with open_image(path) as image:
        image.draft(None, (2 * side, 2 * side))
        return as_seen(image, levels).convert(mode)


def read_image(
    path: str | Path, shape: Sequence[int], levels: Levels | None = None
) -> torch.Tensor:
    channels, height, width = shape
    picture = read_picture(path, max(shape), levels, ["L", "LA", "RGB", "RGBA"][channels - 1])
    pixels = np.atleast_3d(np.array(picture.resize((width, height), Image.Resampling.BILINEAR)))
    return normalise(torch.from_numpy(pixels).permute(2, 0, 1))


def normalise(pixels: torch.Tensor) -> torch.Tensor:
    """Bytes to floats from -1 to 1."""
    return pixels.float().mul_(2 / 255).sub_(1)
