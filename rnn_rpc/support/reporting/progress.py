"""How far a job has come, and the learning rate that follows from that."""

import math
import time
from dataclasses import dataclass, field, fields
from typing import Any

import torch
import torch.distributed as dist

from ..runtime import UsageError


@dataclass
class Progress:
    epochs_run: int = 0
    step: int = 0
    # Counted over all ranks, so that the position means the same at any world size.
    samples: int = 0  # trained on in the current epoch
    loss_sum: float = 0.0  # over those samples
    seconds: float = 0.0  # spent on them
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    trained: bool = False  # the current epoch lacks only its evaluation
    first_loss: float | None = None  # this rank's, in the job's first step

    def __post_init__(self) -> None:
        self._clock = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return {part.name.upper(): getattr(self, part.name) for part in fields(self)}

    @property
    def epoch(self) -> int:
        """The epoch under way, counted from 1."""
        return self.epochs_run + 1

    def done(self, total_epochs: int, samples: int) -> float:
        """The finished fraction of the job, from 0 to 1, if an epoch has that many `samples`."""
        return (self.epochs_run + self.samples / samples) / total_epochs

    def advance(self, samples: int) -> None:
        self.step += 1
        self.samples += samples

    def add_loss(self, loss_sum: float) -> None:
        """Also reads the clock: the caller had to wait for the device to get this number."""
        self.loss_sum += loss_sum
        now = time.perf_counter()
        self.seconds = self.seconds + now - self._clock
        self._clock = now

    def finish_epoch(self, **measured: Any) -> dict[str, Any]:
        """Add the epoch's row to the history, and start the next epoch."""
        row = dict(epoch=self.epoch, step=self.step, train_loss=self.loss_sum / self.samples)
        row["world_size"] = measured.pop(
            "world_size", dist.get_world_size() if dist.is_initialized() else 1
        )
        if taken := measured.keys() & {*row, "samples_per_s"}:
            raise UsageError(
                f"a score is called {min(taken)}, which metrics.jsonl has already. Rename it."
            )
        row |= measured | {"samples_per_s": round(self.samples / self.seconds, 1)}
        self.history.append(row)
        self.epochs_run = self.epoch
        self.samples = 0
        self.loss_sum = 0.0
        self.seconds = 0.0
        self.trained = False
        self._clock = time.perf_counter()
        return row


def as_built(group: dict[str, Any]) -> dict[str, Any]:
    """An optimizer group's settings from before its first step. They are saved with it."""
    if "as_built" not in group:
        group["as_built"] = {key: value for key, value in group.items() if key != "params"}
    return group["as_built"]


def scale_learning_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Set each group's rate to `factor` times the one that it was built with.

    PyTorch's schedulers count steps towards a fixed total. A factor that follows from the position
    has no state to save, and stays right when a resume changes the number of epochs or the size of
    a step.
    """
    if not math.isfinite(factor):
        raise UsageError(
            f"the schedule gave a factor of {factor} for the learning rate. Fix schedule()."
        )
    for group in optimizer.param_groups:
        was_changed = group.get("scaled_lr", group["lr"]) != group["lr"]
        if "initial_lr" in group or was_changed:
            raise UsageError(
                "a scheduler, or other code, also sets the learning rate, and would be "
                "overwritten. Put its curve in the task's schedule(). For a rate that follows a "
                "score, as ReduceLROnPlateau's does, start from recipes/plateau.py."
            )
        built = as_built(group)["lr"]  # None for an optimizer that finds its own rate.
        group["lr"] = group["scaled_lr"] = built if factor == 1 else built * float(factor)


def one_cycle(done: float) -> float:
    """A schedule: up from 0.04 to 1 over the first quarter of the job, then smoothly down to 0."""
    return (
        0.04 + 0.96 * done / 0.25
        if done < 0.25
        else math.cos(math.pi / 2 * (done - 0.25) / 0.75) ** 2
    )
