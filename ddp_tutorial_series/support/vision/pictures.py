"""Any --data as RGB pictures, for a task that brings its own torchvision transforms."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import Dataset, Subset

from .image_data import InMemory
from .image_files import as_seen, open_image


def read_picture(path: str | Path, side: int, levels: dict[str, Any] | None = None) -> Image.Image:
    """`side` is the least that will be needed. A JPEG decodes far faster at a reduced size."""
    with open_image(path) as image:
        image.draft(None, (2 * side, 2 * side))
        return as_seen(image, levels).convert("RGB")


class Pictures(Dataset):
    """The (transform(picture), class number) pairs of a split that `load_images` returned."""

    def __init__(
        self,
        split: Any,
        side: int,
        transform: Callable[[Image.Image], Any],
        levels: dict[str, Any] | None = None,
    ) -> None:
        is_part = isinstance(split, Subset)
        self.source = split.dataset if is_part else split
        self.indices: Any = split.indices if is_part else range(len(split))
        self.side = side
        self.transform = transform
        self.levels = levels

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        source = self.source
        index = self.indices[index]
        if isinstance(source, InMemory):
            from torchvision.transforms.functional import to_pil_image

            picture = to_pil_image(source.pixels[index]).convert("RGB")
            return self.transform(picture), int(source.labels[index])
        path, label = source.samples[index]
        return self.transform(read_picture(path, self.side, self.levels)), label
