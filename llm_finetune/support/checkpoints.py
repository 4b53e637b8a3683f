"""The directories snapshots/step-N, which torch.distributed.checkpoint writes and reads.

One that has such a name is complete, one that is damaged is never used, and reading one runs no
code from it. The script's own position is beside the tensors, in progress.json.
"""

import contextlib
import io
import json
import os
import pickle
import re
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.planner import LoadItemType

from .runtime import UsageError, as_usage_error, gather, on_every_rank, say
from .saving import (
    checksum,
    name_aside,
    raise_unless_damage,
    replacing,
    sync,
    write_atomically,
    writing,
)

POSITION = "progress.json"
OWN_FILE = r"(\.metadata|progress\.json|__\d+_\d+\.distcp)(\.crc)?|\.progress\.json.*\.tmp"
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

    @cached_property
    def metadata(self) -> Any:
        with open(Path(self.path, ".metadata"), "rb") as file:
            unpickler = MetadataUnpickler(file)
            unpickler.path = Path(file.name)
            return unpickler.load()

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return self.metadata

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        if any(item.type == LoadItemType.BYTE_IO for item in plan.items):
            raise foreign_pickle(self.path, "a pickle in the place of a tensor")
        return plan


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Unwrap the ranks' errors from CheckpointException, which does not derive from Exception."""
    try:
        yield
    except dcp.CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        if isinstance(error, UsageError):
            raise error from None
        if re.match("Missing key|Size mismatch", str(error)):
            raise UsageError(
                f"the snapshot is of another model ({error}). Choose another --out."
            ) from None
        raise RuntimeError(str(failure)) from error


def complete_snapshots(directory: Path) -> dict[int, Path]:
    """By step, the newest first."""
    paths = (path for path in directory.glob("step-*") if re.fullmatch("step-[0-9]+", path.name))
    return dict(sorted(((int(path.name[5:]), path) for path in paths), reverse=True))


def is_intact(path: Path, entries: Iterable[Any] = ()) -> bool:
    """PyTorch itself would load weights with flipped bits."""
    found = checksum(path)
    recorded = Path(f"{path}.crc")
    if recorded.exists():
        return found in recorded.read_bytes()
    with open(path, "rb") as file:  # Fine-tuning's format 1 has only its zip archives' checksums.
        for entry in (entry for entry in entries if entry.relative_path == path.name):
            file.seek(entry.offset)
            if zipfile.ZipFile(io.BytesIO(file.read(entry.length))).testzip():
                return False
    return True


def has_whole_share(snapshot: Path) -> bool:
    with as_usage_error(f"read {snapshot}", "Fix that first."):
        try:
            if not is_intact(snapshot / ".metadata"):
                return False
            json.loads((snapshot / POSITION).read_bytes())
            entries = SafeReader(snapshot).metadata.storage_data.values()
            # The shards that there should be, and not those that are there.
            names = sorted({POSITION, *(entry.relative_path for entry in entries)})
            own = names[dist.get_rank() :: dist.get_world_size()]
            return all(is_intact(snapshot / name, entries) for name in own)
        except Exception as error:
            raise_unless_damage(error)
            return False


def is_whole(snapshot: Path, timeout: float) -> bool:
    """Call on every rank. They share the reading."""
    return all(gather(on_every_rank(partial(has_whole_share, snapshot), timeout), timeout))


def newest_whole(directory: Path, steps: Iterable[int], timeout: float) -> int:
    """Call on every rank, with the newest step first. 0 if there is none.

    Damaged snapshots get other names, and what a kill has left half written is removed.
    """
    damaged = []
    found = 0
    for step in steps:
        if is_whole(directory / f"step-{step}", timeout):
            found = step
            break
        damaged.append(directory / f"step-{step}")
    if damaged and not found:
        which = f"every snapshot in {directory}" if damaged[1:] else damaged[0]
        raise UsageError(f"{which} is damaged. Move it away, or choose another --out.")
    if dist.get_rank() == 0:
        for path in directory.glob(".*step-*.tmp"):
            shutil.rmtree(path)
        for path in damaged:
            kept = path.rename(name_aside(path.with_name(f"damaged-{path.name}")))
            say(f"note: {path} is damaged, so the one before is used. It is kept as {kept.name}.")
    gather(None, timeout)
    return found


def read_position(snapshot: Path, newest_format: int) -> dict[str, Any]:
    position = json.loads((snapshot / POSITION).read_bytes())
    if position["format"] > newest_format:
        raise UsageError(f"{snapshot} is from a later version of these examples. Use that one.")
    return position


def write_position(snapshot: Path, content: str) -> None:
    path = snapshot / POSITION
    old = checksum(path) if path.exists() else b""
    with replacing(path) as file:
        file.write(content.encode())
        file.flush()
        # Both, because a kill may come before the rename.
        write_atomically(snapshot / f"{POSITION}.crc", old + checksum(Path(file.name)))


def remove_old_snapshots(directory: Path, keep: int, spared: Path | None) -> None:
    """Keep the newest `keep`, the one that is `spared`, and any with a file of the user's in it."""
    for snapshot in list(complete_snapshots(directory).values())[keep:]:
        is_ours = all(re.fullmatch(OWN_FILE, name) for name in os.listdir(snapshot))
        if is_ours and snapshot != spared:  # Never half of a step-N.
            shutil.rmtree(snapshot.rename(snapshot.with_name(f".old-{snapshot.name}.tmp")))


class ChecksummedFile(io.BufferedWriter):
    crc = 0

    def write(self, content: Any) -> int:
        self.crc = zlib.crc32(content, self.crc)
        return super().write(content)


class ChecksummedFiles(FileSystem):
    """Computes each file's checksum as it is written, so that it need not be read back."""

    @contextlib.contextmanager
    def create_stream(self, path: Any, _mode: str) -> Iterator[Any]:
        with ChecksummedFile(io.FileIO(path, "w")) as file:
            yield file
        name = str(path).removesuffix(".tmp")  # PyTorch renames .metadata.tmp.
        write_atomically(Path(f"{name}.crc"), b"%08x\n" % file.crc)


class AtomicWriter(dcp.FileSystemWriter):
    """Writes under a temporary name. `finish` runs on one rank, once all shards are on disk."""

    def __init__(self, final: Path, position: dict, keep: int, spared: Path | None) -> None:
        self.final = final
        self.position = json.dumps(position)  # Now: training goes on during a background save.
        self.keep = keep
        self.spared = spared
        self.temporary = final.with_name(f".{final.name}.tmp")
        super().__init__(self.temporary)
        self.fs = ChecksummedFiles()
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # By torch 2.9's writer.

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        with writing(self.final):
            self.temporary.mkdir(parents=True, exist_ok=True)
        return plan

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        with writing(self.final):
            return super().write_data(plan, planner)

    def finish(self, metadata: dcp.Metadata, results: Any) -> None:
        with writing(self.final):
            super().finish(metadata, results)
            write_position(self.temporary, self.position)
            self.temporary.rename(self.final)
            sync(self.final.parent)
            remove_old_snapshots(self.final.parent, self.keep, self.spared)
