"""Report training while an epoch runs, and stop it at a loss that is not finite."""

import math
import time
from argparse import Namespace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from ..runtime import feed_watchdog, is_rank_zero, one_line_errors, say
from ..runtime.printing import SECONDS_BETWEEN_LINES, progress_bar
from .divergence import Divergence
from .progress import Progress
from .run_directory import require_finite

_boards: dict[Path, Any] = {}


class StepLog:
    """For the `steps` that are left of the current epoch, in a job of `epochs`.

    The loss is this rank's.
    """

    def __init__(self, progress: Progress, steps: int, epochs: int, args: Namespace) -> None:
        self.progress = progress
        self.steps = steps
        self.later_epochs = epochs - progress.epoch
        self.bar = progress_bar(steps, f"epoch {progress.epoch}")
        self.board = steps_board(args, progress.step)
        self.done = 0
        self.loss_sum = 0.0
        self.rate = 0.0
        self.args = args
        self.unread: list[tuple[Any, int, float]] = []
        self.recent: list[float] = []  # Each step's mean loss, since the last line.
        self.since = time.perf_counter()
        self.samples_then = progress.samples

    def add(
        self, loss: torch.Tensor | float, optimizer: torch.optim.Optimizer, samples: int = 1
    ) -> None:
        """Call once `progress` has advanced.

        `loss` is a mean, or the sum over that many `samples`.
        """
        feed_watchdog()
        self.done += 1
        self.rate = float(optimizer.param_groups[0]["lr"] or 0)
        # Reading a device's loss would make every step wait for it, so those are read later.
        on_device = False
        if isinstance(loss, torch.Tensor):
            on_device = loss.device.type != "cpu"
            loss = loss.detach() if on_device else loss.item()
        self.unread.append((loss, samples, self.rate))

        finished = self.done == self.steps
        interval = SECONDS_BETWEEN_LINES if self.bar is None else 1
        report_is_due = finished or time.perf_counter() - self.since > interval
        if report_is_due or not on_device:
            self.read_losses()
        if self.bar is not None:
            self.bar.update()
            if finished:
                self.bar.close()
        if report_is_due:
            self.report(aloud=not finished)

    @one_line_errors  # A server calls this on an RPC thread, whose errors would go to the trainer.
    def read_losses(self) -> None:
        first_step = self.progress.step - len(self.unread) + 1
        for step, (loss, samples, rate) in enumerate(self.unread, first_step):
            loss = float(loss)
            if not math.isfinite(loss):
                require_finite([loss], {}, Divergence(self.args).advice)
            if self.progress.first_loss is None and not self.progress.history:
                self.progress.first_loss = loss / samples
            self.loss_sum += loss
            self.recent.append(loss / samples)
            if self.board:
                self.board.add_scalar("step/loss", loss / samples, step)
                self.board.add_scalar("step/learning_rate", rate, step)
        self.unread.clear()

    def take_loss(self) -> float:
        """The sum of the losses since the last call.

        In float64, it does not depend on when those were.
        """
        self.read_losses()
        if self.board:
            self.board.flush()
        total = self.loss_sum
        self.loss_sum = 0.0
        return total

    def report(self, aloud: bool) -> None:
        progress = self.progress
        seconds = time.perf_counter() - self.since
        steps = len(self.recent)
        samples = progress.samples - self.samples_then
        steps_left = self.steps - self.done
        an_epoch = progress.samples * steps / samples + steps_left
        left = (steps_left + self.later_epochs * an_epoch) * seconds / steps
        line = (
            f"loss {sum(self.recent) / steps:.4f} | lr {self.rate:.3g} | {samples / seconds:,.0f} "
            "samples/s"
        )
        line += f" | {timedelta(seconds=round(min(left, 1e9)))} left"
        if self.bar is not None:
            self.bar.set_postfix_str(line, refresh=False)
        elif aloud:
            say(
                f"  step {progress.step}, {self.done} of {self.steps} in epoch {progress.epoch} | "
                f"{line}"
            )
        if self.board:
            self.board.add_scalar("step/samples_per_s", samples / seconds, progress.step)
            self.board.add_scalar("step/seconds_left", left, progress.step)
            self.board.flush()
        self.recent = []
        self.since = time.perf_counter()
        self.samples_then = progress.samples


def steps_board(args: Namespace, step: int) -> Any:
    """A run of its own in TensorBoard, because the epochs' run counts in epochs."""
    directory = Path(args.out, "tensorboard", "steps")
    if directory not in _boards and is_rank_zero() and getattr(args, "tensorboard", False):
        from torch.utils.tensorboard import SummaryWriter

        # Hides steps that will be redone.
        _boards[directory] = SummaryWriter(directory, purge_step=step + 1)
    return _boards.get(directory)
