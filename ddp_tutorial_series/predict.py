"""Classify images with a finished run, printing one class name a line.

python predict.py runs/multigpu_torchrun sample_data/images/*.png --picture predictions.png
"""

import math
from argparse import Namespace
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageOps

from support.cli import Parser
from support.devices import single_device
from support.errors import UsageError, one_line_errors
from support.image_files import as_seen, open_image, read_image
from support.models import MODELS, build_model
from support.results import load_run, load_weights

BATCH_SIZE = 64
TILE, CAPTION, COLUMNS = 112, 20, 8


def save_picture(paths: list[Path], names: list[str], picture: Path) -> None:
    columns = min(COLUMNS, len(paths))
    sheet = Image.new("RGB", (columns * TILE, math.ceil(len(paths) / columns) * (TILE + CAPTION)), "white")
    for i, (path, name) in enumerate(zip(paths, names, strict=True)):
        left, top = i % columns * TILE, i // columns * (TILE + CAPTION)
        with open_image(path) as image:
            tile = ImageOps.pad(as_seen(image).convert("RGB"), (TILE - 4, TILE - 4), color="white")
        sheet.paste(tile, (left + 2, top + 2))
        ImageDraw.Draw(sheet).text((left + 4, top + TILE), name, fill="black", font_size=13)
    try:
        sheet.save(picture)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {picture} ({error}). Give --picture a name like out.png.") from error


@one_line_errors
def main(args: Namespace) -> None:
    if args.picture and args.picture.resolve() in [path.resolve() for path in args.images]:
        raise UsageError(f"--picture {args.picture} is one of the images. Give it another name.")
    run, weights = load_run(args.run_dir, needs="shape")
    if run["settings"]["model"] not in MODELS:
        raise UsageError(f"the run's model, {run['settings']['model']}, is not in support/models.py. Add it.")
    device = single_device(args.device)
    model = build_model(Namespace(**run["settings"]), run["shape"], run["classes"])
    load_weights(model, weights, args.run_dir)
    model.to(device).eval()

    names: list[str] = []
    for start in range(0, len(args.images), BATCH_SIZE):
        images = torch.stack([read_image(path, run["shape"]) for path in args.images[start:][:BATCH_SIZE]])
        with torch.no_grad():
            names += [run["classes"][number] for number in model(images.to(device)).argmax(dim=1).tolist()]
    print("\n".join(names))
    if args.picture:
        save_picture(args.images, names, args.picture)


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("run_dir", type=Path, help="the --out of a training run")
    parser.add_argument("images", type=Path, nargs="+", help="image files")
    parser.add_argument("--picture", type=Path, help="also draw the images and their classes in this file")
    parser.add_device()
    return parser


if __name__ == "__main__":
    main(arguments().parse())
