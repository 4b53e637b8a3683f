"""Collect measurements, and summarise them for the terminal and for JSON."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

Summary = dict[str, dict[str, float]]


def now(device: torch.device) -> float:
    """Milliseconds. An accelerator works behind the program, so the clock must wait for it."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return 1000 * time.perf_counter()


class Metrics:
    """Measurements by name. Those of the first `warm_up` steps are left out."""

    def __init__(self, warm_up: int) -> None:
        self.warm_up = warm_up
        self.values: dict[str, list[float]] = defaultdict(list)

    def add(self, name: str, step: int, value: float) -> None:
        if step >= self.warm_up:
            self.values[name].append(value)

    @contextmanager
    def timing(self, name: str, step: int, device: torch.device) -> Iterator[None]:
        start = now(device)
        yield
        self.add(name, step, now(device) - start)


def summarise(everyone: list[Metrics]) -> Summary:
    pooled: dict[str, list[float]] = defaultdict(list)
    for metrics in everyone:
        for name, values in metrics.values.items():
            pooled[name] += values
    return {
        name: {
            "mean": statistics.fmean(v),
            "median": statistics.median(v),
            "p95": float(np.percentile(v, 95)),
        }
        for name, v in pooled.items()
    }


def table(summaries: dict[str, Summary]) -> str:
    lines = [f"{'':18}{'':20}{'mean':>15}{'median':>15}{'p95':>15}"]
    for who, summary in summaries.items():
        for i, (name, figures) in enumerate(summary.items()):
            cells = "".join(
                f"{value:15,.{2 * name.endswith('_ms')}f}" for value in figures.values()
            )
            lines.append(f"{'' if i else who:18}{name:20}{cells}")
    return "\n".join(lines)
