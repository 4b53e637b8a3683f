"""Cut the shipped samples of images and of arrays from Debian's dataset-fashion-mnist package.

python tools/cut_fashion_mnist.py && python tools/sync_support.py
"""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np
from PIL import Image

SAMPLE = Path(__file__).resolve().parents[1] / "ddp_tutorial_series" / "sample_data"
FOR_EACH_CLASS = {"train": 500, "t10k": 100}
ARRAY_ROWS = 2000
PICTURES = {"trouser": 1, "sneaker": 7, "bag": 8}


def read(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), dtype=np.uint8, offset=header)


def write(path: Path, array: np.ndarray) -> None:
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


def write_arrays(images: np.ndarray) -> None:
    """For tasks/regression.py: predict the brightness of an image's lower half from its upper."""
    upper = images[:, :14].reshape(-1, 7, 2, 14, 2).mean(axis=(2, 4)).round().astype(np.uint8)
    lower = images[:, 14:].mean(axis=(1, 2), dtype=np.float32)
    np.savez_compressed(
        SAMPLE.parent / "tasks/sample_arrays/brightness.npz", x=upper.reshape(-1, 98), y=lower
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    source = parser.parse_args().source
    for split, wanted in FOR_EACH_CLASS.items():
        names = f"{split}-images-idx3-ubyte.gz", f"{split}-labels-idx1-ubyte.gz"
        images = read(source / names[0], 16).reshape(-1, 28, 28)
        labels = read(source / names[1], 8)
        keep = np.sort(
            np.concatenate([np.flatnonzero(labels == label)[:wanted] for label in range(10)])
        )
        write(SAMPLE / names[0], images[keep])
        write(SAMPLE / names[1], labels[keep])
    (SAMPLE / "images").mkdir(exist_ok=True)
    for name, label in PICTURES.items():
        Image.fromarray(images[labels == label][0]).save(SAMPLE / "images" / f"{name}.png")
    write_arrays(images[:ARRAY_ROWS])


if __name__ == "__main__":
    main()
