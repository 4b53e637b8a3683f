"""The Fashion-MNIST images in ../sample_data, for the recipes to run on until you bring yours."""

import gzip
import io
import itertools
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from support.saving import replacing

DIRECTORY = Path(__file__).resolve().parent.parent / "sample_data"


def read(split: str) -> tuple[np.ndarray, np.ndarray]:
    """An IDX file is a header and then a byte for each pixel or label."""
    pixels = gzip.decompress((DIRECTORY / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((DIRECTORY / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28)
    return images, np.frombuffer(labels, np.uint8, offset=8)


def images(split: str) -> TensorDataset:
    """Of "train" or "t10k": 28 x 28 pixels from 0 to 1, and one of ten classes."""
    pixels, labels = read(split)
    return TensorDataset(torch.tensor(pixels) / 255, torch.tensor(labels).long())


def write_shards(split: str, directory: Path, sizes: tuple[int, ...] = (250, 400, 100)) -> None:
    """As WebDataset has them: tar files in which 7.png and 7.cls are one sample."""
    directory.mkdir(parents=True, exist_ok=True)
    samples = enumerate(zip(*read(split), strict=True))
    for number, size in enumerate(itertools.cycle(sizes)):
        shard = list(itertools.islice(samples, size))
        if not shard:
            return
        path = directory / f"{number:05}.tar"
        if path.exists():
            continue
        with replacing(path) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for key, (pixels, label) in shard:
                png = io.BytesIO()
                Image.fromarray(pixels).save(png, "png")
                add_file(tar, f"{key}.png", png.getvalue())
                add_file(tar, f"{key}.cls", str(label).encode())


def add_file(tar: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    tar.addfile(member, io.BytesIO(content))
