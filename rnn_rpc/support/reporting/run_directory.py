"""The --out directory of one run: claim it, and write its files without losing an earlier run's."""

import contextlib
import json
import math
import os
import platform
import sys
import uuid
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..runtime import UsageError, gather, is_json_with, not_ours, say, write_atomically
from ..runtime.files import add_name, cannot_write, claim, save_weights
from ..runtime.printing import survive_closed_output
from ..runtime.settings import recorded
from .divergence import GOOD_SNAPSHOT, Divergence
from .finished_run import NOT_FACTS
from .metrics import Board, append_row, epoch_line, plain_row, write_history
from .progress import Progress

PREVIOUS_SNAPSHOT = "snapshot.previous.pt"
RESULTS = (
    "run.json",
    "metrics.jsonl",
    "checkpoint.pt",
    "best.pt",
    PREVIOUS_SNAPSHOT,
    GOOD_SNAPSHOT,
)


def require_finite(
    numbers: Iterable[float],
    weights: dict[str, Any],
    advice: Callable[[], str] = lambda: "Lower --lr, or look for NaN in the data.",
) -> None:
    floats = (
        w for w in weights.values() if torch.is_tensor(w) and w.is_floating_point() and w.numel()
    )
    # Minus infinity is let through, because attention masks hold it.
    if not (all(map(math.isfinite, numbers)) and all(w.amax() < math.inf for w in floats)):
        raise UsageError(
            f"the loss or the weights are no longer finite, and were not saved. {advice()}"
        )


def plain_facts(facts: dict[str, Any]) -> dict[str, Any]:
    if taken := facts.keys() & NOT_FACTS:
        raise UsageError(f"a fact is called {min(taken)}, which run.json has already. Rename it.")
    try:
        return json.loads(json.dumps(facts, default=lambda array: array.tolist()))
    except (AttributeError, TypeError) as error:
        raise UsageError(
            f"run.json cannot hold the facts ({error}). Use numbers, text and lists."
        ) from error


class RunDirectory:
    """Every rank makes one, and only a `writer` touches the disk. `facts` go into run.json.

    Nothing is replaced until there is something new to write, so a mistake costs no earlier result.
    A fresh run then moves the files named in `results` to previous/. Once one is made, a closed
    output is no error.
    """

    def __init__(
        self,
        args: Namespace,
        facts: dict[str, Any],
        writer: bool = True,
        resumes: bool = False,
        results: tuple[str, ...] = RESULTS,
    ):
        survive_closed_output()
        self.results = results
        self.divergence = Divergence(args)
        self.args = args
        self.path = Path(args.out)
        self.writer = writer
        self.settings = recorded(args)
        self.facts = plain_facts(facts)
        # `damaged` is about this node's snapshot.pt.
        self.resumed = self.damaged = self._begun = False
        if not writer:
            return
        self._lock = claim(self.path)
        if not (self.path / "snapshot.pt").exists():
            self._require_own_results()
        elif not resumes:
            raise UsageError(
                f"{self.path / 'snapshot.pt'} belongs to another job. Choose another --out."
            )
        self._board = Board(self.path / "tensorboard") if self.settings.get("tensorboard") else None

    def _results_in(self, directory: Path) -> list[Path]:
        return [directory / name for name in self.results if (directory / name).exists()]

    def _require_own_results(self) -> None:
        """A file counts as ours if our run.json is beside it.

        No other is ever moved or replaced.
        """
        for directory in (self.path, self.path / "previous"):
            if not (found := self._results_in(directory)):
                return
            if not is_json_with(directory / "run.json", NOT_FACTS):
                raise not_ours(found[0])

    def begin(self, progress: Progress) -> None:
        """Before the first write, make the directory agree with `progress`."""
        if self._begun or not self.writer:
            return
        self._begun = True
        if not self.resumed and self._results_in(self.path):
            self.set_aside(*self.results)
            say(f"note: the results of an earlier run are now in {self.path / 'previous'}.")
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        run = {
            "script": Path(sys.argv[0]).name,
            "settings": self.settings,
            "versions": versions,
            **self.facts,
        }
        write_atomically(self.path / "run.json", (json.dumps(run, indent=1) + "\n").encode())
        self.write_metrics(progress)

    def set_aside(self, *names: str) -> None:
        for path in (self.path / name for name in names):
            try:
                if path.exists():
                    (self.path / "previous").mkdir(exist_ok=True)
                    # run.json stays here too, so that after a kill both directories have one.
                    move = add_name if path.name == "run.json" else Path.replace
                    move(path, self.path / "previous" / path.name)
            except OSError as error:
                raise cannot_write(self.path / "previous", error) from error

    def write_metrics(self, progress: Progress) -> None:
        write_history(self.path / "metrics.jsonl", progress.history)

    def log_epoch(self, progress: Progress, unprinted: Iterable[str] = ()) -> None:
        """Write and print the epoch that has just been finished."""
        row = progress.history[-1]
        progress.history[-1] = plain_row(progress.history[-1])
        require_finite([row["train_loss"]], {}, self.divergence.advice)
        if not math.isfinite(float(row.get("test_loss", 0))):
            raise UsageError(f"the held-out loss is not finite. {self.divergence.advice()}")
        if self.writer:
            if self._begun:
                append_row(self.path / "metrics.jsonl", progress.history[-1])
            self.begin(progress)
            if self._board:
                self._board.plot(progress.history[-1])
        say(epoch_line({name: value for name, value in row.items() if name not in unprinted}))
        self.divergence.first_loss = progress.first_loss
        self.divergence.follow(progress.history)
        self.divergence.warn()

    def save_checkpoint(self, weights: dict[str, Any], name: str = "checkpoint.pt") -> None:
        if self.writer:
            require_finite([], weights, self.divergence.advice)
            if not self.resumed:
                self.begin(Progress())
            save_weights(self.path / name, weights)
            self.divergence.warn(again=True)  # A job's last lines are the ones that get read.


def elect_writer(out: Path, timeout: float) -> bool:
    """Choose one writer for each distinct --out: the lowest rank that sees it. Call on every rank.

    Paths prove nothing: one path can be two disks, and two paths one. So the first process of each
    node leaves a mark, and looks for the marks of the nodes before it.
    """
    mark = f".node-{uuid.uuid4().hex}" if os.environ["LOCAL_RANK"] == "0" else None
    try:
        if mark:
            try:
                out.mkdir(parents=True, exist_ok=True)
                (out / mark).touch()
            except OSError as error:
                raise UsageError(
                    f"cannot write to {out}: {error.strerror}. Choose another --out."
                ) from error
        earlier = gather(mark, timeout)[: dist.get_rank()]
        writer = mark is not None and not any(other and (out / other).exists() for other in earlier)
        gather(None, timeout)  # No mark may go before everyone has looked.
        return writer
    finally:
        if mark:
            with contextlib.suppress(OSError):
                (out / mark).unlink()
