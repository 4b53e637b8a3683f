"""Classify the image files and directories that a command line names."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageOps

from ..reporting import class_lines
from ..reporting.predictions import one_line
from ..runtime import UsageError
from .image_files import as_seen, levels_of, open_image
from .image_layout import images_under

BATCH_SIZE = 64
TILE = 112
CAPTION = 20
COLUMNS = 8
MOST_TILES = 4000  # A JPEG can be no taller.


def find_images(inputs: Sequence[str]) -> list[Path]:
    found = []
    for path in map(Path, inputs):
        if not path.is_dir():
            found.append(path)
            continue
        if not (inside := sorted(map(Path, images_under(path)))):
            raise UsageError(
                f"there are no images in {path}. Give image files, or a directory that has some."
            )
        found += inside
    return found


def classify_images(
    model: torch.nn.Module,
    read: Callable[[Path], torch.Tensor],
    classes: Sequence[str],
    inputs: Sequence[str],
    args: Namespace,
) -> Iterator[str]:
    """A line for each image.

    If a directory was named, each starts with the image's path and a tab.
    """
    paths = find_images(inputs)
    device = next(model.parameters()).device
    names = []
    if args.picture and args.picture.resolve() in [path.resolve() for path in paths]:
        raise UsageError(f"--picture {args.picture} is one of the images. Give it another name.")
    if args.picture and len(paths) > MOST_TILES:
        raise UsageError(f"--picture can show {MOST_TILES} images, not {len(paths)}. Name fewer.")
    as_csv = args.csv
    with_paths = not (args.probabilities or as_csv) and any(Path(name).is_dir() for name in inputs)
    for start in range(0, len(paths), BATCH_SIZE):
        batch = paths[start : start + BATCH_SIZE]
        logits = model(torch.stack([read(path) for path in batch]).to(device))
        names += [classes[number] for number in logits.argmax(dim=1).tolist()]
        lines = class_lines(logits, classes, list(map(str, batch)), args.probabilities, as_csv)
        yield from (
            f"{one_line(path)}\t{line}" if with_paths else line
            for path, line in zip(batch, lines, strict=True)
        )
    if args.picture:
        save_picture(paths, names, args.picture)


def save_picture(paths: list[Path], names: list[str], picture: Path) -> None:
    columns = min(COLUMNS, len(paths))
    sheet = Image.new(
        "RGB", (columns * TILE, math.ceil(len(paths) / columns) * (TILE + CAPTION)), "white"
    )
    for i, (path, name) in enumerate(zip(paths, names, strict=True)):
        left = i % columns * TILE
        top = i // columns * (TILE + CAPTION)
        with open_image(path) as image:
            tile = ImageOps.pad(
                as_seen(image, levels_of([path])).convert("RGB"),
                (TILE - 4, TILE - 4),
                color="white",
            )
        sheet.paste(tile, (left + 2, top + 2))
        ImageDraw.Draw(sheet).text((left + 4, top + TILE), name, fill="black", font_size=13)
    try:
        sheet.save(picture)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot write {picture} ({error}). Give --picture a name like out.png."
        ) from error
