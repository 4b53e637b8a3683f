"""Make a torch.distributed.checkpoint directory complete or absent, with checksums, and keep the last two."""

import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

KEPT, POSITION = 2, "progress.json"


def complete_snapshots(directory: Path) -> dict[int, Path]:
    """By step, the newest first."""
    found = {int(p.name[5:]): p for p in directory.glob("step-*") if re.fullmatch(r"step-[0-9]+", p.name)}
    return dict(sorted(found.items(), reverse=True))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> bytes:
    total = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            total = zlib.crc32(chunk, total)
    return f"{total:08x}\n".encode()


def add_checksum(path: Path) -> None:
    (beside := Path(f"{path}.crc")).write_bytes(checksum(path))
    sync(beside)


def is_whole(snapshot: Path, rank: int, world_size: int) -> bool:
    """This rank's share of the check. PyTorch itself would load weights with flipped bits."""
    files = {*snapshot.glob("*.distcp"), *(path.with_suffix("") for path in snapshot.glob("*.crc"))}
    files |= {snapshot / ".metadata", snapshot / POSITION}
    try:
        return all(checksum(p) == Path(f"{p}.crc").read_bytes() for p in sorted(files)[rank::world_size])
    except FileNotFoundError:
        return False


def remove(snapshot: Path) -> None:
    shutil.rmtree(snapshot.rename(snapshot.with_name(f".old-{snapshot.name}.tmp")))  # Never half of a step-N.


def remove_leftovers(directory: Path) -> None:
    for path in directory.glob(".*step-*.tmp"):
        shutil.rmtree(path)


class AtomicWriter(dcp.FileSystemWriter):
    """Writes under a temporary name. `finish` runs on one rank, once every rank's shards are on disk."""

    def __init__(self, final: Path, position: bytes) -> None:
        self.final, self.position, self.temporary = final, position, final.with_name(f".{final.name}.tmp")
        super().__init__(self.temporary)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        written = super().write_data(plan, planner)
        for name in {result.storage_data.relative_path for result in written.wait()}:
            add_checksum(self.temporary / name)
        return written

    def finish(self, metadata: dcp.Metadata, results: Any) -> None:
        super().finish(metadata, results)
        (self.temporary / POSITION).write_bytes(self.position)
        sync(self.temporary / POSITION)
        for name in (".metadata", POSITION):
            add_checksum(self.temporary / name)
        sync(self.temporary)
        self.temporary.rename(self.final)
        sync(self.final.parent)
        for snapshot in list(complete_snapshots(self.final.parent).values())[KEPT:]:
            remove(snapshot)
