"""What an image data set is, however it was read."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import Dataset

from ..data import Data
from ..data.loading import send
from .pixel_levels import describe


def normalise(pixels: torch.Tensor) -> torch.Tensor:
    """Bytes to floats from -1 to 1."""
    return pixels.to(torch.float32).mul_(2 / 255).sub_(1)


class InMemory(Dataset):
    """Images kept as bytes (N, C, H, W), so that one indexing operation fetches a whole batch."""

    def __init__(self, pixels: torch.Tensor, labels: torch.Tensor) -> None:
        self.pixels = pixels.contiguous()
        self.labels = labels.long()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return normalise(self.pixels[index]), self.labels[index]

    def batch_on_device(
        self, row: torch.Tensor, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = self.pixels.index_select(0, row)
        labels = self.labels.index_select(0, row)
        # Bytes are a quarter of the traffic.
        return normalise(send(pixels, device)), send(labels, device)

    def checksum(self) -> int:
        return zlib.crc32(self.pixels.numpy().data, zlib.crc32(self.labels.numpy().data))


@dataclass
class ImageData(Data):
    """`train` and `test` are map-style Datasets of (float C x H x W image, class number)."""

    train: Any
    test: Any
    classes: list[str]
    checksum: int  # Lets a resume notice other data of the same size.
    levels: dict[str, Any] = field(default_factory=dict)  # Of deep pixels: see pixel_levels.py.

    def __post_init__(self) -> None:
        self.shape = tuple(self.test[0][0].shape)

    @property
    def facts(self) -> dict[str, Any]:  # type: ignore[override]
        size = "x".join(map(str, self.shape))
        summary = (
            f"{len(self.train)} images of {size} in {len(self.classes)} classes, crc "
            f"{self.checksum:08x}"
        )
        facts: dict[str, Any] = {
            "data": summary,
            "classes": self.classes,
            "shape": list(self.shape),
        }
        if self.levels:
            facts |= {"data": f"{summary}, {describe(self.levels)}", "levels": self.levels}
        return facts
