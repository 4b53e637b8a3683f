"""What an image data set is, however it was read."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset


def normalise(pixels: torch.Tensor) -> torch.Tensor:
    """Bytes to floats from -1 to 1."""
    return pixels.to(torch.float32).mul_(2 / 255).sub_(1)


class InMemory(Dataset):
    """Images kept as bytes (N, C, H, W), so that one indexing operation fetches a whole batch."""

    def __init__(self, pixels: torch.Tensor, labels: torch.Tensor) -> None:
        self.pixels, self.labels = pixels.contiguous(), labels.long()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return normalise(self.pixels[index]), self.labels[index]

    def checksum(self) -> int:
        return zlib.crc32(self.pixels.numpy().data, zlib.crc32(self.labels.numpy().data))


@dataclass
class ImageData:
    """`train` and `test` are any map-style Datasets of (float image of shape (C, H, W), class number)."""

    train: Any
    test: Any
    classes: list[str]
    checksum: int = 0  # Lets a resume notice other data of the same size.

    def __post_init__(self) -> None:
        self.shape = tuple(self.test[0][0].shape)

    @property
    def facts(self) -> dict[str, Any]:
        size = "x".join(map(str, self.shape))
        summary = f"{len(self.train)} images of {size} in {len(self.classes)} classes, crc {self.checksum:08x}"
        return {"data": summary, "classes": self.classes, "shape": list(self.shape)}

    def blank_batch(self, size: int, device: torch.device) -> torch.Tensor:
        return torch.zeros(size, *self.shape).to(device)
