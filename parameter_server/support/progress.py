"""How far a job has come."""

import time
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    epochs_run: int = 0
    step: int = 0
    # Counted over all ranks, so that the position means the same at any world size.
    samples: int = 0  # trained on in the current epoch
    loss_sum: float = 0.0  # over those samples
    seconds: float = 0.0  # spent on them
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl

    def __post_init__(self) -> None:
        self._clock = time.perf_counter()

    @property
    def epoch(self) -> int:
        """The epoch under way, counted from 1."""
        return self.epochs_run + 1

    def advance(self, samples: int) -> None:
        self.step += 1
        self.samples += samples

    def add_loss(self, loss_sum: float) -> None:
        """Also reads the clock: the caller had to wait for the device to get this number."""
        self.loss_sum += loss_sum
        now = time.perf_counter()
        self.seconds, self._clock = self.seconds + now - self._clock, now

    def finish_epoch(self, **measured: Any) -> dict[str, Any]:
        row = dict(epoch=self.epoch, step=self.step, train_loss=self.loss_sum / self.samples, **measured)
        row["samples_per_s"] = round(self.samples / self.seconds, 1)
        self.history.append(row)
        self.epochs_run, self.samples, self.loss_sum, self.seconds = self.epoch, 0, 0.0, 0.0
        self._clock = time.perf_counter()
        return row
