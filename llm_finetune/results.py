"""The run's directory. Only rank 0 changes it, and nothing gets its name until it is complete."""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from job import on_every_rank, say

from support.checkpoints import has_whole_entries
from support.runtime import UsageError
from support.saving import (
    checksum,
    name_aside,
    prepare_to_replace,
    record_of,
    recorded_checksums,
    replacing_result,
    write_atomically,
)

FORMAT = 2
IN_A_SNAPSHOT = r"\.metadata|\.?progress\.json(\.tmp)?|__\d+_\d+\.distcp"
EXPORTS = ("model", "adapter", "best")


def install(new: Path, target: Path) -> None:
    """Move an export's files into place, and keep whatever there is not as we left it."""
    files = {path: checksum(path) for path in new.rglob("*") if path.is_file()}
    for file, content in files.items():
        with open(file, "rb") as written:
            os.fsync(written.fileno())
        write_atomically(record_of(file), content)
    if target.exists() and not (target / ".checksums").is_dir():
        kept = target.rename(name_aside(target))
        say(f"note: this run did not write {target}. It is kept as {kept}.")
    if not target.exists():
        new.rename(target)
        return
    for file, content in files.items():  # One by one, which spares those that the user has added.
        path = target / file.relative_to(new)
        recorded = recorded_checksums(path)
        if content in recorded and path.exists() and checksum(path) not in recorded:
            say(f"note: {path} was edited, and this run has nothing new for it. It stays as it is.")
        else:
            prepare_to_replace(path, content)
            os.replace(file, path)
    shutil.rmtree(new)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.scratch = path / ".finetune"  # Tokens, and whatever is half written.
        self.is_writer = dist.get_rank() == 0
        with on_every_rank():
            if self.is_writer:
                self.claim()
        with on_every_rank():
            if not self.scratch.is_dir():
                raise UsageError(f"not every node sees {path}. Put --out on a shared file system.")

    def claim(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another job is using {self.path}. Choose another --out.") from None
        except OSError:
            print(f"note: {self.path} has no locks, so give no other job this --out.")

        results = [*EXPORTS]
        if not self.scratch.is_dir():  # This script has never run here.
            results += ["snapshots", "metrics.jsonl", "run.json"]
        newest = self.snapshot(max(self.snapshot_steps(), default=0))
        for name in results:
            if (self.path / name).exists() and not (newest / "progress.json").exists():
                raise UsageError(
                    f"{self.path / name} is not from a run that can be resumed. Move it away, or "
                    "choose another --out."
                )
        self.scratch.mkdir(exist_ok=True)
        for name in ("tokens", "unfinished", "old", "tiny"):
            shutil.rmtree(self.scratch / name, ignore_errors=True)
        (self.scratch / "tokens").mkdir()

    def write(self, name: str, text: str) -> None:
        with on_every_rank():
            if self.is_writer:
                with replacing_result(self.path / name) as file:
                    file.write(text.encode())

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        self.write("metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    @contextlib.contextmanager
    def unfinished(self) -> Iterator[Path]:
        directory = self.scratch / "unfinished"
        with on_every_rank():
            directory.mkdir(exist_ok=True)
        with on_every_rank():
            yield directory

    @contextlib.contextmanager
    def filling(self, target: Path) -> Iterator[Path]:
        """Yield a directory to write into, and then give it the name `target`."""
        with self.unfinished() as directory:
            yield directory
        with on_every_rank():
            if self.is_writer:
                target.parent.mkdir(exist_ok=True)
                directory.rename(target)

    @contextlib.contextmanager
    def exporting(self, name: str) -> Iterator[Path]:
        """The same for an export, which may be there already, with the user's own changes."""
        with self.unfinished() as directory:
            yield directory
        with on_every_rank():
            if self.is_writer:
                install(directory, self.path / name)

    def snapshot(self, step: int) -> Path:
        return self.path / "snapshots" / f"step-{step}"

    def snapshot_steps(self) -> list[int]:
        names = (path.name for path in self.path.glob("snapshots/*"))
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d+", name))

    def saved_steps(self) -> list[int]:
        """As rank 0 sees them, because another node's view of a shared directory can lag."""
        steps = [self.snapshot_steps()]
        dist.broadcast_object_list(steps, src=0)
        return steps[0]

    def is_whole(self, step: int) -> bool:
        with on_every_rank():
            own = has_whole_entries(self.snapshot(step), dist.get_rank(), dist.get_world_size())
        shares = [False] * dist.get_world_size()
        dist.all_gather_object(shares, own)
        return all(shares)

    def newest_whole_step(self) -> int:
        """0 if there is no snapshot. Later ones, which are damaged, get other names."""
        steps = self.saved_steps()
        newest = next(filter(self.is_whole, reversed(steps)), 0)
        if steps and not newest:
            raise UsageError(f"every snapshot in {self.path} is damaged. Choose another --out.")
        with on_every_rank():
            for path in [self.snapshot(step) for step in steps if step > newest]:
                if self.is_writer:
                    kept = path.rename(name_aside(path.with_name(f"damaged-{path.name}")))
                    say(f"note: {path} is damaged, so the one before is used. It is now {kept}.")
        return newest

    def read_progress(self, step: int) -> tuple[dict[str, Any], int]:
        """With the number of its format."""
        path = self.snapshot(step) / "progress.json"
        try:
            progress = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {path} ({error}). Move its directory away.") from error
        version = progress.pop("format")
        if version > FORMAT:
            raise UsageError(f"{path} is from a later version of this script. Use that one.")
        return progress, version

    def has_data_named(self, sources: list[str]) -> bool:
        """Unless run.json says that the last start had files of other names."""
        try:
            before = json.loads((self.path / "run.json").read_bytes())["settings"]["data"]
        except (OSError, ValueError, LookupError):
            return True
        return [Path(name).name for name in before] == [Path(name).name for name in sources]

    def write_progress(self, directory: Path, progress: dict[str, Any]) -> None:
        if self.is_writer:
            text = json.dumps(progress | {"format": FORMAT})
            write_atomically(directory / "progress.json", text.encode())

    def keep_snapshots(self, best_step: int) -> None:
        """The two newest, the best, and any that has a file of the user's in it."""
        with on_every_rank():
            old_steps = self.snapshot_steps()[:-2] if self.is_writer else []
            for step in old_steps:
                names = os.listdir(self.snapshot(step))
                if step != best_step and all(re.fullmatch(IN_A_SNAPSHOT, name) for name in names):
                    shutil.rmtree(self.snapshot(step).rename(self.scratch / "old"))
