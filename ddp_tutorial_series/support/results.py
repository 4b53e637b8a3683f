"""The files in --out: metrics.jsonl, checkpoint.pt and run.json."""

import json
import math
import platform
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .console import say
from .errors import UsageError
from .files import cannot_write, load_tensors, lock, save_tensors, write_atomically
from .progress import Progress


def require_finite(numbers: Iterable[float], weights: dict[str, torch.Tensor]) -> None:
    if not (all(map(math.isfinite, numbers)) and all(w.isfinite().all() for w in weights.values())):
        raise UsageError("the loss or the weights are no longer finite, and were not saved. Lower --lr.")


class Results:
    """Every rank makes one, and only a `writer` touches the disk.

    `facts` go into run.json: a description of the data under "data", and whatever prediction needs.
    Nothing is replaced until there is something new to write, so a mistake costs no earlier result.
    """

    def __init__(self, args: Namespace, facts: dict[str, Any], writer: bool = True, resumes: bool = False):
        self.args, self.out, self.facts, self.writer = args, Path(args.out), facts, writer
        self.settings = {key: str(v) if isinstance(v, Path) else v for key, v in vars(args).items()}
        self.resumed = self._begun = False
        self._board: Any = None
        if not writer:
            return
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            self._lock = lock(self.out / ".lock", wait=False)
            (self.out / ".probe").touch()
            (self.out / ".probe").unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {self.out}: {error.strerror}. Choose another --out.") from error
        if self._lock is None:
            raise UsageError(f"another job is writing to {self.out}. Wait for it, or choose another --out.")
        if not resumes and (self.out / "snapshot.pt").exists():
            raise UsageError(f"{self.out / 'snapshot.pt'} belongs to another job. Choose another --out.")
        if self.settings.get("tensorboard"):
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError as error:
                raise UsageError("--tensorboard needs TensorBoard: pip install tensorboard.") from error
            self._open_board = SummaryWriter

    def begin(self, progress: Progress) -> None:
        """Before the first write, make the directory agree with `progress`."""
        if self._begun or not self.writer:
            return
        self._begun = True
        if not self.resumed:
            self._set_aside("checkpoint.pt", "metrics.jsonl", "run.json")
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        run = {"script": Path(sys.argv[0]).name, "settings": self.settings, "versions": versions, **self.facts}
        write_atomically(self.out / "run.json", (json.dumps(run, indent=1) + "\n").encode())
        self.write_metrics(progress)

    def _set_aside(self, *names: str) -> None:
        for path in (self.out / name for name in names):
            try:
                if path.exists():
                    (self.out / "previous").mkdir(exist_ok=True)
                    path.replace(self.out / "previous" / path.name)
            except OSError as error:
                raise cannot_write(self.out / "previous", error) from error

    def write_metrics(self, progress: Progress) -> None:
        # The whole file, from the history that snapshots carry: an epoch that is redone appears once.
        lines = "".join(json.dumps(row) + "\n" for row in progress.history)
        write_atomically(self.out / "metrics.jsonl", lines.encode())

    def record(self, progress: Progress, scores: dict[str, Any]) -> None:
        """Close the current epoch with its held-out scores."""
        require_finite([progress.loss_sum, *scores.values()], {})
        self.begin(progress)
        row = progress.finish_epoch(world_size=dist.get_world_size() if dist.is_initialized() else 1, **scores)
        score = (
            f"accuracy {row['test_accuracy']:.2%}"
            if "test_accuracy" in row
            else f"perplexity {row['test_perplexity']:.1f}"
        )
        if self.writer:
            self.write_metrics(progress)
            self._plot(row)
        say(
            f"epoch {row['epoch']} | train loss {row['train_loss']:.4f} | test loss {row['test_loss']:.4f} "
            f"| {score} | {row['samples_per_s']:,.0f} samples/s"
        )

    def _plot(self, row: dict[str, Any]) -> None:
        if self.args.tensorboard:
            # purge_step hides what an earlier attempt logged from this epoch on.
            self._board = self._board or self._open_board(self.out / "tensorboard", purge_step=row["epoch"])
            for name in row.keys() - {"epoch"}:
                self._board.add_scalar(name, row[name], row["epoch"])
            self._board.flush()

    def save_checkpoint(self, weights: dict[str, torch.Tensor]) -> None:
        if self.writer:
            require_finite([], weights)
            save_tensors(self.out / "checkpoint.pt", {k: w.cpu().contiguous() for k, w in weights.items()})


def load_run(directory: Path, needs: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """A finished run's run.json, which must have the key `needs`, and its weights."""
    fix = "Give the --out directory of a finished run of this example."
    try:
        run = json.loads((directory / "run.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {directory / 'run.json'}. {fix}") from error
    if not isinstance(run, dict) or needs not in run:
        raise UsageError(f"{directory / 'run.json'} is from another program. {fix}")
    return run, load_tensors(directory / "checkpoint.pt", fix)


def load_weights(model: torch.nn.Module, weights: dict[str, torch.Tensor], directory: Path) -> None:
    try:
        model.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"{directory / 'checkpoint.pt'} does not fit the model that run.json describes. Train it again."
        ) from error
