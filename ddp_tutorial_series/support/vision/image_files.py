"""Decode one image file, the same way for training and for prediction."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from ..runtime import UsageError, say, with_progress
from .image_data import normalise
from .pixel_levels import USUAL, choose_levels, fits, to_bytes

FIX = (
    "Replace it, or remove it and resume with --allow_changed_data. --check_images lists all "
    "such files."
)


@contextmanager
def open_image(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        suffix = Path(path).suffix.lower()
        if suffix in (".heic", ".heif", ".avif") and isinstance(
            error, Image.UnidentifiedImageError
        ):
            raise UsageError(
                f"{path}: the {suffix} format is not supported. Convert it to JPEG."
            ) from error
        reason = getattr(error, "strerror", None) or "it is damaged, or not an image"
        raise UsageError(f"cannot read the image {path}: {reason}. {FIX}") from error


def levels_of(paths: list[Any]) -> dict[str, Any]:
    """One scale for those of these files that have deep pixels. Empty if the usual one will do."""
    found: dict[str, list[np.ndarray]] = {}
    deep_colour = []
    for path in paths:
        with open_image(path) as image:
            if image.mode[0] in USUAL:
                values = np.asarray(image).ravel()
                found.setdefault(image.mode[0], []).append(
                    np.random.default_rng(0).choice(values, 4000)
                )
            elif re.search(r"RGB.?;16[BLN]", str(getattr(image, "tile", ""))):
                # Of 16-bit colour, Pillow keeps the top 8 bits.
                deep_colour.append(np.asarray(image.convert("RGB")).max())
    if deep_colour and max(deep_colour) < 32:
        raise UsageError(
            f"images such as those beside {paths[0]} use little of their 16 bits of colour, and "
            "would be nearly black. Scale them to 8 bits, or to all 16."
        )
    levels = {kind: choose_levels(kind, np.concatenate(parts)) for kind, parts in found.items()}
    for kind, parts in found.items():
        if np.mean([fits(values, *levels[kind]) for values in parts]) < 0.9:
            raise UsageError(
                f"no one scale shows the images beside {paths[0]}, whose values go from "
                f"{levels[kind][0]:g} to {levels[kind][1]:g}. Give them all the same range, "
                "without marks for missing pixels."
            )
    return {kind: pair for kind, pair in levels.items() if pair != USUAL[kind]}


def as_seen(image: Image.Image, levels: dict[str, Any] | None = None) -> Image.Image:
    """As a viewer shows it: upright, 8 bits deep, and on white, unless it is itself white."""
    name = getattr(image, "filename", "an image")
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in USUAL:  # Converting would clip these instead of scaling them.
        values = np.asarray(image)
        (black, white) = (USUAL | (levels or {}))[image.mode[0]]
        pixels = to_bytes(values, black, white)
        if (pixels.max() <= 1 or np.mean(pixels == 255) > 0.2) and not fits(values, black, white):
            raise UsageError(
                f"{name} has values from {np.nanmin(values):g} to {np.nanmax(values):g}, where "
                f"this data has {black:g} for black and {white:g} for white. Save it on that "
                "scale."
            )
        image = Image.fromarray(pixels)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        visible = np.asarray(on_white.convert("L")).min() < 224
        image = (
            on_white
            if visible
            else Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
        )
    return image


def read_image(
    path: str | Path, shape: tuple[int, ...], levels: dict[str, Any] | None = None
) -> torch.Tensor:
    channels, height, width = shape
    mode = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}[channels]
    with open_image(path) as image:
        # A JPEG decodes far faster at a reduced size.
        image.draft(None, (2 * max(shape), 2 * max(shape)))
        small = (
            as_seen(image, levels).convert(mode).resize((width, height), Image.Resampling.BILINEAR)
        )
    return normalise(
        torch.from_numpy(np.array(small)).view(height, width, channels).permute(2, 0, 1)
    )


def require_readable(paths: list[str]) -> None:
    """Decode every file, and list all that fail."""

    def problem(path: str) -> str | None:
        try:
            with open_image(path) as image:
                image.load()
        except UsageError as error:
            return str(error).removesuffix(FIX)
        return None

    with ThreadPoolExecutor() as pool:
        problems = list(
            filter(None, with_progress(pool.map(problem, paths), len(paths), "the check", "image"))
        )
    if problems:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(*problems, sep="\n", flush=True)
        raise UsageError(
            f"{len(problems)} of {len(paths)} images cannot be read, and are listed above. "
            "Replace them, or remove them and resume with --allow_changed_data."
        )
    say(f"All {len(paths)} images can be read.")
