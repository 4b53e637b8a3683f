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
from job import UsageError, on_every_rank

FORMAT = 2
EXPORTS = ("model", "adapter", "best")


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    with open(temporary, "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    os.replace(temporary, path)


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
        for name in ("tokens", "unfinished", "old"):
            shutil.rmtree(self.scratch / name, ignore_errors=True)
        (self.scratch / "tokens").mkdir()

    def write(self, name: str, text: str) -> None:
        with on_every_rank():
            if self.is_writer:
                write_atomically(self.path / name, text)

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        self.write("metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    @contextlib.contextmanager
    def filling(self, target: Path) -> Iterator[Path]:
        """Yield a directory to write into, and then give it, or its files, the name `target`."""
        unfinished = self.scratch / "unfinished"
        with on_every_rank():
            unfinished.mkdir(exist_ok=True)
        with on_every_rank():
            yield unfinished
        with on_every_rank():
            if self.is_writer and target.exists():
                # File by file, which spares those that the user has put there.
                shutil.copytree(unfinished, target, copy_function=os.replace, dirs_exist_ok=True)
                shutil.rmtree(unfinished)
            elif self.is_writer:
                target.parent.mkdir(exist_ok=True)
                unfinished.rename(target)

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
            write_atomically(directory / "progress.json", json.dumps(progress | {"format": FORMAT}))

    def keep_snapshots(self, best_step: int) -> None:
        """The two newest, and the best."""
        with on_every_rank():
            old_steps = self.snapshot_steps()[:-2] if self.is_writer else []
            for step in old_steps:
                if step != best_step:
                    shutil.rmtree(self.snapshot(step).rename(self.scratch / "old"))
