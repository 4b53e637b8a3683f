"""Write checkpoint directories atomically and with checksums, and remove old ones."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from ..runtime.files import checksum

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


def add_checksum(path: Path) -> None:
    (beside := Path(f"{path}.crc")).write_bytes(checksum(path))
    sync(beside)


def is_whole(snapshot: Path, rank: int, world_size: int) -> bool:
    """This rank's share of the check. PyTorch itself would load weights with flipped bits."""

    def is_intact(name: str) -> bool:
        return checksum(snapshot / name) == (snapshot / f"{name}.crc").read_bytes()

    try:
        if not is_intact(".metadata"):
            return False
        # The shards that there should be, and not those that are there.
        places = dcp.FileSystemReader(snapshot).read_metadata().storage_data.values()
        names = sorted({POSITION, *(place.relative_path for place in places)})
        return all(is_intact(name) for name in names[rank::world_size])
    except FileNotFoundError:
        return False


def last_good_snapshot(directory: Path, good_step: int) -> Path | None:
    return next(
        (path for step, path in complete_snapshots(directory).items() if step <= good_step), None
    )


def remove_old_snapshots(directory: Path, good_step: int) -> None:
    """Keep the last two, the last good one, and any that has a file of the user's in it."""
    good = last_good_snapshot(directory, good_step)
    for snapshot in list(complete_snapshots(directory).values())[KEPT:]:
        if snapshot != good and all(re.fullmatch(OWN_FILE, name) for name in os.listdir(snapshot)):
            remove(snapshot)


def remove(snapshot: Path) -> None:
    # Never half of a step-N.
    shutil.rmtree(snapshot.rename(snapshot.with_name(f".old-{snapshot.name}.tmp")))


def remove_leftovers(directory: Path) -> None:
    for path in directory.glob(".*step-*.tmp"):
        shutil.rmtree(path)


class AtomicWriter(dcp.FileSystemWriter):
    """Writes under a temporary name.

    `finish` runs on one rank, once every rank's shards are on disk.
    """

    def __init__(self, final: Path, position: bytes, good_step: int = 0) -> None:
        self.good_step = good_step
        self.final = final
        self.position = position
        self.temporary = final.with_name(f".{final.name}.tmp")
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
        remove_old_snapshots(self.final.parent, self.good_step)
