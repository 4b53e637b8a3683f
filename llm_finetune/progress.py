"""How far the job has come, and the lines that say so."""

import math
import resource
import sys
import time
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from job import say

Sums = Mapping[str, tuple[float, int]]  # For each metric: a sum, and how many things it sums.


@dataclass
class Progress:
    """A snapshot holds this, beside the weights and the optimizer's state."""

    settings: dict[str, Any]
    planned_steps: int
    trained_tokens: list[int] = field(default_factory=list)  # Whose embeddings train with LoRA.
    step: int = 0
    first_comparable_step: int = 0  # Earlier evaluations were of other tokens, or another score.
    scoring: str = ""  # The task score's fingerprint.
    rows: list[dict[str, Any]] = field(default_factory=list)  # Of metrics.jsonl.
    reference: dict[str, float] = field(default_factory=dict)  # DPO's gap for each pair.
    # Since the last evaluation.
    sums: dict[str, tuple[float, int]] = field(default_factory=dict)
    tokens: int = 0
    seconds: float = 0.0

    @property
    def is_evaluated(self) -> bool:
        last = self.rows[-1] if self.rows else {}
        return last.get("step") == self.step and ("test_score" in last or not self.scoring)

    @property
    def best_step(self) -> int:
        """By the score if there is one, and then by the loss."""

        def badness(row: dict[str, Any]) -> tuple[float, float]:
            return -row.get("test_score", -math.inf) if self.scoring else 0, row["test_loss"] or 0

        rows = [row for row in self.rows if row["step"] >= self.first_comparable_step]
        rows = rows or self.rows
        return min(rows, key=badness)["step"] if rows else 0

    def score_by(self, scoring: str) -> None:
        """A score can be added or changed at a resume. It is then taken at once, if one is due."""
        if scoring != self.scoring and self.step:
            say(f"note: the score is new, so the best step is chosen from step {self.step} on.")
            self.first_comparable_step = self.step
            if self.rows[-1]["step"] == self.step:
                self.rows[-1].pop("test_score", None)
        self.scoring = scoring


def peak_memory_mb(device: torch.device) -> float:
    """Of the largest rank."""
    if device.type == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    else:
        peak = torch.accelerator.max_memory_allocated(device)
    largest = torch.tensor(peak / 1e6, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.item()


def means(sums: Sums) -> dict[str, float]:
    return {name: total / count for name, (total, count) in sums.items()}


def in_words(metrics: dict[str, float]) -> str:
    return " | ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in metrics.items())


class Log:
    def __init__(self, progress: Progress, device: torch.device, args: Namespace) -> None:
        self.progress = progress
        self.device = device
        self.args = args
        self.first_step = progress.step
        self.began = time.monotonic()
        self.step_began = self.began
        self.board = None
        if args.tensorboard and dist.get_rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            # purge_step hides what a killed run logged after its last snapshot.
            purged = progress.step + 1 if progress.step else 0
            self.board = SummaryWriter(str(args.out / "tensorboard"), purge_step=purged)

    def plot(self, **values: float) -> None:
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(name, value, self.progress.step)
            self.board.flush()

    def step(self, sums: Sums, tokens: int, rate: float, norm: float) -> None:
        progress = self.progress
        progress.step += 1
        for name, (total, count) in sums.items():
            earlier_total, earlier_count = progress.sums.get(name, (0, 0))
            progress.sums[name] = (earlier_total + total, earlier_count + count)
        progress.tokens += tokens
        progress.seconds += time.monotonic() - self.step_began
        if progress.step % self.args.log_every:
            return
        speed = progress.tokens / progress.seconds
        each_step = (time.monotonic() - self.began) / (progress.step - self.first_step)
        left = round(each_step * (self.args.steps - progress.step))
        say(
            f"  step {progress.step} of {self.args.steps} | {in_words(means(sums))} | "
            f"lr {rate:.3g} | grad norm {norm:.3g} | {speed:,.0f} tokens/s | "
            f"{timedelta(seconds=left)} left"
        )
        self.plot(**means(sums))
        self.plot(lr=rate, grad_norm=norm, tokens_per_s=speed, seconds_left=left)

    def evaluation(self, metrics: dict[str, Any]) -> None:
        progress = self.progress
        row: dict[str, Any] = {
            "step": progress.step,
            "world_size": dist.get_world_size(),
            "train_loss": None,
        }
        row |= metrics
        row |= {"tokens_per_s": None, "peak_memory_mb": peak_memory_mb(self.device)}
        held_out = {name: value for name, value in metrics.items() if isinstance(value, float)}
        line = f"step {progress.step} | {in_words(held_out)}"
        if progress.tokens:
            trained = {f"train_{name}": mean for name, mean in means(progress.sums).items()}
            row |= trained
            row["tokens_per_s"] = progress.tokens / progress.seconds
            line += f" | {in_words(trained)} | {row['tokens_per_s']:,.0f} tokens/s"
            line += f" | steps took {progress.seconds:.1f} s"
        say(line)
        self.plot(**held_out)
        if progress.rows and progress.rows[-1]["step"] == progress.step:  # Only the score is new.
            row |= progress.rows.pop()
        progress.rows.append(row)
        if progress.step == self.first_step:  # Or the time left would count this at every step.
            self.began = time.monotonic()
        progress.sums = {}
        progress.tokens = 0
        progress.seconds = 0.0
