"""Small data sets, cut from the shipped sample."""

import functools
import gzip
import struct

import numpy as np

from .jobs import SERIES


@functools.cache
def sample(split):
    def read(name, header):
        raw = gzip.decompress((SERIES / "sample_data" / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(raw, dtype=np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(directory, train, test, separator="-", zipped=False):
    directory.mkdir(parents=True, exist_ok=True)
    for split, size in (("train", train), ("t10k", test)):
        for kind, array in zip(("images", "labels"), sample(split), strict=True):
            name, content = (
                f"{split}-{kind}{separator}idx{array.ndim}-ubyte",
                idx_bytes(array[:size]),
            )
            (directory / (name + ".gz" * zipped)).write_bytes(
                gzip.compress(content) if zipped else content
            )
    return directory


def write_folders(directory, each, split="train"):
    """Three classes as people keep them: mixed sizes, modes and extensions, among stray files."""
    from PIL import Image

    images, labels = sample(split)
    forms = [("L", ".png", 28), ("RGB", ".JPG", 40), ("RGBA", ".PNG", 33), ("P", ".gif", 28)]
    for name, label in (("bag", 8), ("sneaker é", 7), ("trouser", 1)):
        (directory / name / ".ipynb_checkpoints").mkdir(parents=True)
        for stray in ("Thumbs.db", "._0.png", "notes.txt", ".ipynb_checkpoints/0.png"):
            (directory / name / stray).write_bytes(b"not an image")
        for i, pixels in enumerate(images[labels == label][:each]):
            mode, extension, side = forms[i % len(forms)]
            image = Image.fromarray(pixels).resize((side, side + i % 3)).convert(mode)
            image.save(directory / name / f"{i}{extension}")
    (directory / "empty").mkdir()
    (directory / ".DS_Store").write_bytes(b"")
    return directory
