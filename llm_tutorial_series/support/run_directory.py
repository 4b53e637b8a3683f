"""The --out directory of one run: claim it, and write its files without losing an earlier run's."""

import json
import math
import platform
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .errors import UsageError
from .files import cannot_write, lock, save_tensors, write_atomically
from .finished_run import NOT_FACTS
from .metrics import Board, append_row, epoch_line, plain_row, write_history
from .printing import say
from .progress import Progress
from .settings import recorded

PREVIOUS_SNAPSHOT = "snapshot.previous.pt"


def require_finite(numbers: Iterable[float], weights: dict[str, Any]) -> None:
    floats = (w for w in weights.values() if torch.is_tensor(w) and w.is_floating_point() and w.numel())
    # Minus infinity is let through, because attention masks hold it.
    if not (all(map(math.isfinite, numbers)) and all(w.amax() < math.inf for w in floats)):
        raise UsageError(
            "the loss or the weights are no longer finite, and were not saved. "
            "Lower --lr, or look for NaN in the data."
        )


def plain_facts(facts: dict[str, Any]) -> dict[str, Any]:
    if taken := facts.keys() & NOT_FACTS:
        raise UsageError(f"a fact is called {min(taken)}, which run.json has already. Rename it.")
    try:
        return json.loads(json.dumps(facts, default=lambda array: array.tolist()))
    except (AttributeError, TypeError) as error:
        raise UsageError(f"run.json cannot hold the facts ({error}). Use numbers, text and lists.") from error


class RunDirectory:
    """Every rank makes one, and only a `writer` touches the disk. `facts` go into run.json.

    Nothing is replaced until there is something new to write, so a mistake costs no earlier result.
    """

    def __init__(self, args: Namespace, facts: dict[str, Any], writer: bool = True, resumes: bool = False):
        self.args, self.path, self.writer = args, Path(args.out), writer
        self.settings, self.facts = recorded(args), plain_facts(facts)
        self.resumed = self.damaged = self._begun = False  # `damaged`: snapshot.pt here is.
        if not writer:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = lock(self.path / ".lock", wait=False)
            (self.path / ".probe").touch()
            (self.path / ".probe").unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {self.path}: {error.strerror}. Choose another --out.") from error
        if self._lock is None:
            raise UsageError(f"another job is writing to {self.path}. Wait for it, or choose another --out.")
        if not resumes and (self.path / "snapshot.pt").exists():
            raise UsageError(f"{self.path / 'snapshot.pt'} belongs to another job. Choose another --out.")
        self._board = Board(self.path / "tensorboard") if self.settings.get("tensorboard") else None

    def begin(self, progress: Progress) -> None:
        """Before the first write, make the directory agree with `progress`."""
        if self._begun or not self.writer:
            return
        self._begun = True
        if not self.resumed:
            self.set_aside("checkpoint.pt", "best.pt", PREVIOUS_SNAPSHOT, "metrics.jsonl", "run.json")
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        run = {"script": Path(sys.argv[0]).name, "settings": self.settings, "versions": versions, **self.facts}
        write_atomically(self.path / "run.json", (json.dumps(run, indent=1) + "\n").encode())
        self.write_metrics(progress)

    def set_aside(self, *names: str) -> None:
        for path in (self.path / name for name in names):
            try:
                if path.exists():
                    (self.path / "previous").mkdir(exist_ok=True)
                    path.replace(self.path / "previous" / path.name)
            except OSError as error:
                raise cannot_write(self.path / "previous", error) from error

    def write_metrics(self, progress: Progress) -> None:
        write_history(self.path / "metrics.jsonl", progress.history)

    def log_epoch(self, progress: Progress, unprinted: Iterable[str] = ()) -> None:
        """Write and print the epoch that has just been finished."""
        row, progress.history[-1] = progress.history[-1], plain_row(progress.history[-1])
        require_finite([row["train_loss"]], {})
        if not math.isfinite(float(row.get("test_loss", 0))):
            raise UsageError("the held-out loss is not finite. Look for NaN in the data, or lower --lr.")
        if self.writer:
            if self._begun:
                append_row(self.path / "metrics.jsonl", progress.history[-1])
            self.begin(progress)
            if self._board:
                self._board.plot(progress.history[-1])
        say(epoch_line({name: value for name, value in row.items() if name not in unprinted}))

    def save_checkpoint(self, weights: dict[str, Any], name: str = "checkpoint.pt") -> None:
        if self.writer:
            require_finite([], weights)
            if not self.resumed:
                self.begin(Progress())
            plain = {k: w.cpu().contiguous() if isinstance(w, torch.Tensor) else w for k, w in weights.items()}
            save_tensors(self.path / name, plain)
