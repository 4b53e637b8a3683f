"""How far a job has come, and what people see of it: lines, metrics and predictions."""

import csv
import io
import json
import math
import re
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist

from .runtime import Parser, Percent, UsageError, as_usage_error, is_rank_zero, refuse, say

Row = dict[str, Any]  # A line of metrics.jsonl.


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def print_layout(device: torch.device | str, global_batch: int) -> None:
    """The job's first line."""
    backend = dist.get_backend() if dist.is_initialized() else "none"
    ranks = world_size()
    say(f"device {device} | backend {backend} | world size {ranks} | global batch {global_batch}")


@dataclass
class Progress:
    """Counted over all ranks, so that the position means the same at any world size."""

    epochs_run: int = 0
    step: int = 0
    samples: int = 0  # Trained on in the current epoch.
    loss_sum: float = 0.0  # Over those samples.
    seconds: float = 0.0  # Spent on them.
    trained: bool = False  # The current epoch lacks only its evaluation.
    first_loss: float | None = None  # This rank's, in the job's first step.
    history: list[Row] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.clock = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return {each.name.upper(): getattr(self, each.name) for each in fields(self)}

    @classmethod
    def of(cls, snapshot: dict[str, Any]) -> "Progress":
        defaults = cls().state_dict()  # An earlier snapshot lacks the newer keys.
        return cls(*(snapshot.get(key, default) for key, default in defaults.items()))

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
        self.seconds += time.perf_counter() - self.clock
        self.clock = time.perf_counter()

    def finish_epoch(self, **scores: Any) -> None:
        """Add the epoch's row to the history, and start the next epoch."""
        row: Row = {"epoch": self.epoch, "step": self.step, "world_size": world_size()}
        row["train_loss"] = self.loss_sum / self.samples
        if taken := scores.keys() & row:
            raise UsageError(f"a score is called {min(taken)}, which metrics.jsonl has. Rename it.")
        speed = round(self.samples / self.seconds, 1)
        self.history.append(row | scores | {"samples_per_s": speed})
        self.epochs_run += 1
        self.samples = 0
        self.loss_sum = self.seconds = 0.0
        self.trained = False
        self.clock = time.perf_counter()


def plain_number(name: str, value: Any) -> float | None:
    """One that JSON and a snapshot can hold. None if it is not finite."""
    with as_usage_error(f"log {name}", "It is not one number. Sum it over the samples."):
        number = value if type(value) is int else float(value)
    return number if math.isfinite(number) else None


def epoch_line(row: Row) -> str:
    parts = [f"epoch {row['epoch']}"]
    for name, value in row.items():
        if name not in ("epoch", "step", "world_size", "test_count", "samples_per_s"):
            label = name.replace("_", " ") if name.endswith("_loss") else name.removeprefix("test_")
            style = ".2%" if isinstance(value, Percent) else ".4f"
            parts.append(f"{label} {float(value):{style}}")
    return " | ".join([*parts, f"{row['samples_per_s']:,.0f} samples/s"])


class Board:
    """A run in TensorBoard."""

    writer: Any = None

    def __init__(self, directory: Path) -> None:
        with as_usage_error("use --tensorboard", "Install it: pip install tensorboard."):
            from torch.utils.tensorboard import SummaryWriter
        self.open = lambda first: SummaryWriter(directory, purge_step=first)

    def plot(self, values: Row, x: int) -> None:
        # Opening it hides what an earlier attempt logged from here on.
        self.writer = self.writer or self.open(x)
        for name, value in values.items():
            if value is not None:
                self.writer.add_scalar(name, value, x)
        self.writer.flush()


open_board = cache(Board)


class StepLog:
    """Prints a line every few seconds, and stops the job at a loss that is not finite.

    It is for the `steps` that are left of the current epoch. The loss is this rank's.
    """

    def __init__(self, progress: Progress, steps: int, epochs: int, args: Namespace) -> None:
        self.progress = progress
        self.last_step = progress.step + steps
        self.later_epochs = epochs - progress.epoch
        self.args = args
        self.board = None
        if args.tensorboard and is_rank_zero():  # A run of its own, since the other counts epochs.
            self.board = open_board(args.out / "tensorboard/steps")
        self.loss_sum = 0.0
        self.unread: list[tuple[int, Any, int, float]] = []
        self.start_line()

    def start_line(self) -> None:
        self.losses: list[float] = []
        self.since = time.perf_counter()
        self.samples_before = self.progress.samples

    def add(self, loss: Any, optimizer: torch.optim.Optimizer, samples: int = 1) -> None:
        """Call once `progress` has advanced. `loss` is a mean, or a sum over many `samples`."""
        rate = float(optimizer.param_groups[0]["lr"] or 0)
        loss = loss.detach() if torch.is_tensor(loss) else loss
        self.unread.append((self.progress.step, loss, samples, rate))
        seconds = time.perf_counter() - self.since
        # Reading a device's loss would make every step wait for it, so those are read later.
        if seconds > 5 or self.progress.step == self.last_step or getattr(loss, "is_cpu", True):
            self.read_losses()
        if seconds > 5:
            self.print_line(seconds, rate)

    def read_losses(self) -> None:
        for step, tensor, samples, rate in self.unread:
            loss = float(tensor)
            if not math.isfinite(loss):
                # Not raised: on a server's RPC thread, the error would go to the trainer.
                refuse(not_finite(Divergence(self.args).advice()))
            if step == 1:
                self.progress.first_loss = loss / samples
            self.loss_sum += loss
            self.losses.append(loss / samples)
            if self.board:
                self.board.plot({"step/loss": loss / samples, "step/learning_rate": rate}, step)
        self.unread.clear()

    def take_loss(self) -> float:
        """The sum of the losses since the last call."""
        self.read_losses()
        total = self.loss_sum
        self.loss_sum = 0.0
        return total

    def print_line(self, seconds: float, rate: float) -> None:
        progress = self.progress
        samples = progress.samples - self.samples_before
        left_of_epoch = (self.last_step - progress.step) * seconds / len(self.losses)
        speed = samples / seconds
        left = left_of_epoch + self.later_epochs * (progress.samples / speed + left_of_epoch)
        say(
            f"  step {progress.step}, in epoch {progress.epoch} | loss {fmean(self.losses):.4f} | "
            f"lr {rate:.3g} | {speed:,.0f} samples/s | {timedelta(0, int(min(left, 1e9)))} left"
        )
        if self.board:
            self.board.plot({"step/samples_per_s": speed, "step/seconds_left": left}, progress.step)
        self.start_line()


def not_finite(advice: str) -> UsageError:
    return UsageError(f"the loss or the weights are no longer finite, and were not saved. {advice}")


class Divergence:
    """Notices a loss that is finite but far worse than it was.

    It judges a run by its history, so that a restart comes to the same conclusion.
    """

    problem = ""  # Empty while all is well.
    good_step = 0  # The last step at which the model is known to have been good.
    good_loss: float | None = None  # The training loss there.
    first_loss: float | None = None  # Of the first step.
    least_rise = 0.0
    rows_seen = 0
    warned_at = 0  # The number of rows then.

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.lowest: dict[str, float] = {}
        self.recovery_advice: Callable[[], str] = lambda: recovery_advice(args.out)

    def follow(self, history: list[Row]) -> None:
        """Judge the rows that are new."""
        for row in history[self.rows_seen :]:
            losses = {name: row[name] for name in ("train_loss", "test_loss") if row.get(name)}
            if problem := self.far_worse(losses):
                self.problem = self.problem or f"by step {row['step']}, {problem}"
            elif not self.problem or self.has_recovered(row["train_loss"]):
                self.problem = ""
                self.warned_at = 0
                self.good_step = max(self.good_step, row["step"])
                self.good_loss = row["train_loss"]
                for name, loss in losses.items():
                    self.lowest[name] = min(loss, self.lowest.get(name, loss))
                # A loss near zero can double by chance.
                self.least_rise = abs(history[0]["train_loss"]) / 10
        self.rows_seen = len(history)

    def far_worse(self, losses: dict[str, float]) -> str:
        """Describes a loss that is over twice its lowest. Empty if there is none."""
        for name, loss in losses.items():
            lowest = self.lowest.get(name, math.inf)
            allowed_rise = max(abs(lowest), self.least_rise)
            if name == "train_loss" and not self.lowest and self.first_loss:
                lowest = self.first_loss
                allowed_rise = 2 * abs(lowest)  # One step's loss is noisy.
            if loss - lowest > allowed_rise:
                return f"{name} had risen from {lowest:.4g} to {loss:.4g}"
        return ""

    def has_recovered(self, loss: float) -> bool:
        """A model that only guesses has a steady loss too, about that of its first step."""
        if self.good_loss is not None:
            return loss <= self.good_loss
        return self.first_loss is None or loss < self.first_loss - abs(self.first_loss) / 10

    def is_well(self, loss_sum: float, count: int) -> bool:
        """Whether all is well, also by the training loss since the last evaluation."""
        return not (self.problem or count and self.far_worse({"train_loss": loss_sum / count}))

    def warn(self, again: bool = False) -> None:
        """Once, unless `again` and there have been evaluations since."""
        if self.problem and self.warned_at < (self.rows_seen if again else 1):
            say(f"note: this run is far worse than it was: {self.problem}. {self.advice()}")
            self.warned_at = self.rows_seen

    def advice(self) -> str:
        rates = " or ".join(f"--{name}" for name in vars(self.args) if name.endswith("lr"))
        return (
            f"Lower {rates or 'the learning rate'}, or look for NaN and other faults in the data. "
            + self.recovery_advice()
        )


def recovery_advice(out: Path) -> str:
    """A lower learning rate alone cannot repair weights that were saved after they had exploded."""
    newest = out / "snapshot.pt"
    good = out / "snapshot.good.pt"
    if good.exists():
        return f"To resume from the last one that scored well, first copy {good} over {newest}."
    return "If that does not help, start afresh, with another --out."


def one_cycle(done: float) -> float:
    """A schedule: up from 0.04 to 1 over the first quarter of the job, then smoothly down to 0."""
    if done < 0.25:
        return 0.04 + 0.96 * done / 0.25
    return math.cos(math.pi / 2 * (done - 0.25) / 0.75) ** 2


def read_run(directory: Path) -> dict[str, Any]:
    with as_usage_error(f"read {directory / 'run.json'}", "Give the --out of a training run."):
        return dict(json.loads((directory / "run.json").read_bytes()))


def earlier_facts(args: Namespace) -> dict[str, Any]:
    """Of the run that --allow_changed_data carries on. Reuse those that the weights depend on."""
    if getattr(args, "allow_changed_data", False) and (args.out / "snapshot.pt").exists():
        return read_run(args.out)
    return {}


def add_output_arguments(parser: Parser) -> None:
    about = "print JSON with every class's probability"
    parser.add_argument("--probabilities", action="store_true", help=about)
    about = "for a spreadsheet: input, label, probability"
    parser.add_argument("--csv", action="store_true", help=about)


def one_line(text: object) -> str:
    return " ".join(str(text).splitlines())


def as_cell(text: str) -> str:
    """A spreadsheet would run a cell such as =1+1. After an apostrophe, it is text."""
    return re.sub(r"^(?=\s*[=@＝＠]|\s*[-+－＋](?!\d+(\.\d+)?$))", "'", one_line(text))


def class_lines(
    logits: torch.Tensor,
    classes: Sequence[str],
    inputs: Sequence[str],
    full: bool,
    as_csv: bool = False,
) -> Iterator[str]:
    """The best class of each input. With `full`, JSON that also has every class's probability.

    `as_csv`: the input, the best class and its probability, or with `full` that of every class.
    """
    for name, row in zip(inputs, logits.cpu().double().softmax(dim=1), strict=True):
        label = classes[int(row.argmax())]
        probabilities = [round(value, 6) for value in row.tolist()]
        if as_csv:
            numbers = probabilities if full else [max(probabilities)]
            line = io.StringIO()
            writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow([as_cell(name), as_cell(label), *numbers])
            yield line.getvalue().rstrip()
        elif full:
            by_class = dict(zip(classes, probabilities, strict=True))
            yield json.dumps({"input": name, "label": label, "probabilities": by_class})
        else:
            yield one_line(label)
