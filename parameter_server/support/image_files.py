"""Decode one image file, the same way for training and for prediction."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from .errors import UsageError
from .image_data import normalise
from .printing import counted, say

FIX = "Replace it, or remove it and resume with --allow_changed_data. --check_images lists all such files."


@contextmanager
def open_image(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or not an image"
        raise UsageError(f"cannot read the image {path}: {reason}. {FIX}") from error


def as_seen(image: Image.Image) -> Image.Image:
    """The picture that a viewer shows: upright, 8 bits deep, and white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Converting 16-bit grey would clip it to white instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def read_image(path: str | Path, shape: tuple[int, ...]) -> torch.Tensor:
    channels, height, width = shape
    mode = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}[channels]
    with open_image(path) as image:
        image.draft(None, (2 * max(shape), 2 * max(shape)))  # A JPEG decodes far faster at a reduced size.
        small = as_seen(image).convert(mode).resize((width, height), Image.Resampling.BILINEAR)
    return normalise(torch.from_numpy(np.array(small)).view(height, width, channels).permute(2, 0, 1))


def require_readable(paths: list[str]) -> None:
    """Decode every file, and list all that fail."""

    def problem(path: str) -> str | None:
        try:
            read_image(path, (1, 8, 8))
        except UsageError as error:
            return str(error).removesuffix(FIX)
        return None

    with ThreadPoolExecutor() as pool:
        problems = list(filter(None, counted(pool.map(problem, paths), len(paths), "the check", "image")))
    if problems:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(*problems, sep="\n", flush=True)
        raise UsageError(
            f"{len(problems)} of {len(paths)} images cannot be read, and are listed above. "
            "Replace them, or remove them and resume with --allow_changed_data."
        )
    say(f"All {len(paths)} images can be read.")
