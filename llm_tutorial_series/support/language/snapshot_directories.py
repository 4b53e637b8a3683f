"""Write checkpoint directories atomically and with checksums, and remove old ones."""

import contextlib
import io
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from ..checkpoints import SafeReader
from ..saving import checksum

KEPT = 2
POSITION = "progress.json"
OWN_FILE = r"(\.metadata|progress\.json|__\d+_\d+\.distcp)(\.crc)?"


def complete_snapshots(directory: Path) -> dict[int, Path]:
    """By step, the newest first."""
    found = {
        int(p.name[5:]): p for p in directory.glob("step-*") if re.fullmatch(r"step-[0-9]+", p.name)
    }
    return dict(sorted(found.items(), reverse=True))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def add_checksum(path: Path, known: bytes | None = None) -> None:
    beside = Path(f"{path}.crc")
    beside.write_bytes(known or checksum(path))
    sync(beside)


def is_whole(snapshot: Path, rank: int, world_size: int) -> bool:
    """This rank's share of the check. PyTorch itself would load weights with flipped bits."""

    def is_intact(name: str) -> bool:
        return checksum(snapshot / name) == (snapshot / f"{name}.crc").read_bytes()

    try:
        if not is_intact(".metadata"):
            return False
        # The shards that there should be, and not those that are there.
        places = SafeReader(snapshot).read_metadata().storage_data.values()
        names = sorted({POSITION, *(place.relative_path for place in places)})
        return all(is_intact(name) for name in names[rank::world_size])
    except FileNotFoundError:
        return False


def last_good_snapshot(directory: Path, good_step: int) -> Path | None:
    return next(
        (path for step, path in complete_snapshots(directory).items() if step <= good_step), None
    )


def remove_old_snapshots(directory: Path, good_step: int, keep: int | None = None) -> None:
    """Keep the last `keep`, the last good one, and any that has a file of the user's in it."""
    good = last_good_snapshot(directory, good_step)
    for snapshot in list(complete_snapshots(directory).values())[keep or KEPT :]:
        if snapshot != good and all(re.fullmatch(OWN_FILE, name) for name in os.listdir(snapshot)):
            remove(snapshot)


def remove(snapshot: Path) -> None:
    # Never half of a step-N.
    shutil.rmtree(snapshot.rename(snapshot.with_name(f".old-{snapshot.name}.tmp")))


def remove_leftovers(directory: Path) -> None:
    for path in directory.glob(".*step-*.tmp"):
        shutil.rmtree(path)


class ChecksummedFile(io.BufferedWriter):
    crc = 0

    def write(self, content: Any) -> int:
        self.crc = zlib.crc32(content, self.crc)
        return super().write(content)


class ChecksummedFiles(FileSystem):
    """Computes each shard's checksum as it is written, so that it need not be read back."""

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        if mode == "wb" and Path(path).suffix == ".distcp":
            with ChecksummedFile(io.FileIO(path, "w")) as file:
                yield file
            add_checksum(Path(path), f"{file.crc:08x}\n".encode())
        else:
            with super().create_stream(path, mode) as other:
                yield other


class AtomicWriter(dcp.FileSystemWriter):
    """Writes under a temporary name.

    `finish` runs on one rank, once every rank's shards are on disk.
    """

    def __init__(
        self, final: Path, position: bytes, good_step: int = 0, keep: int | None = None
    ) -> None:
        self.keep = keep
        self.good_step = good_step
        self.final = final
        self.position = position
        self.temporary = final.with_name(f".{final.name}.tmp")
        super().__init__(self.temporary)
        self.fs = ChecksummedFiles()

    def finish(self, metadata: dcp.Metadata, results: Any) -> None:
        super().finish(metadata, results)
        (self.temporary / POSITION).write_bytes(self.position)
        sync(self.temporary / POSITION)
        for name in (".metadata", POSITION):
            add_checksum(self.temporary / name)
        sync(self.temporary)
        self.temporary.rename(self.final)
        sync(self.final.parent)
        remove_old_snapshots(self.final.parent, self.good_step, self.keep)
