"""Read a torch.distributed.checkpoint directory without running code from it, and check it."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType

from .runtime import UsageError
from .saving import raise_unless_damage

# All that PyTorch's own .metadata refers to, by module.
ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, item in vars(torch).items() if type(item) is torch.dtype)},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},  # Python 3.13.
}


def foreign_pickle(path: Any, what: str) -> UsageError:
    return UsageError(
        f"{path} holds {what}, which no snapshot of these examples has, and which could run code. "
        "Move it away, or choose another --out."
    )


class MetadataUnpickler(pickle.Unpickler):
    path: Path

    def find_class(self, module: str, name: str) -> Any:
        if name not in ALLOWED.get(module, ()):
            raise foreign_pickle(self.path, f"{module}.{name}")
        return super().find_class(module, name)


class SafeReader(dcp.FileSystemReader):
    """PyTorch's own reader unpickles anything in .metadata, and in an entry that is no tensor."""

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with open(Path(self.path, ".metadata"), "rb") as file:
            unpickler = MetadataUnpickler(file)
            unpickler.path = Path(file.name)
            return unpickler.load()

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        if any(item.type == LoadItemType.BYTE_IO for item in plan.items):
            raise foreign_pickle(self.path, "a pickle in the place of a tensor")
        return plan


def has_whole_entries(directory: Path, rank: int, world_size: int) -> bool:
    """This rank's share. Each entry is a zip archive, whose checksums PyTorch does not check."""
    try:
        places = list(SafeReader(directory).read_metadata().storage_data.values())
        for place in places[rank::world_size]:
            with open(directory / place.relative_path, "rb") as file:
                file.seek(place.offset)
                if zipfile.ZipFile(io.BytesIO(file.read(place.length))).testzip():
                    return False
    except Exception as error:
        raise_unless_damage(error)
        return False
    return True
