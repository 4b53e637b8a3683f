"""Fetch a well-known data set through torchvision, once for each node."""

import contextlib
import http.client
from pathlib import Path

import torch

from ..runtime import UsageError
from ..runtime.files import lock
from .image_data import ImageData, InMemory

DOWNLOADS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}


def download(name: str) -> ImageData:
    import torchvision

    source = getattr(torchvision.datasets, DOWNLOADS[name])
    root = Path(torch.hub.get_dir()) / "datasets"
    complete = root / f"{name}.complete"
    try:
        root.mkdir(parents=True, exist_ok=True)
        # The first process to get the lock downloads. The others then find the files in place.
        with lock(root / f"{name}.lock", wait=True) or contextlib.nullcontext():
            if not complete.exists():
                # torchvision would trust a file that a kill left half unpacked.
                for unpacked in root.glob(f"{DOWNLOADS[name]}/raw/*-ubyte"):
                    unpacked.unlink()
            splits = [source(root, train=train, download=True) for train in (True, False)]
            complete.touch()
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        raise UsageError(
            f"cannot download {name} to {root} ({error}). Check the network, or give --data a "
            "directory."
        ) from error

    def in_memory(split: torchvision.datasets.VisionDataset) -> InMemory:
        pixels = torch.as_tensor(split.data)
        pixels = pixels.unsqueeze(1) if pixels.dim() == 3 else pixels.permute(0, 3, 1, 2)
        return InMemory(pixels, torch.as_tensor(split.targets))

    train, test = map(in_memory, splits)
    return ImageData(train, test, list(splits[0].classes), train.checksum())
