"""Trace a few training steps, and say how their time divides."""

import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.profiler import profile, record_function

from support.runtime import gather, say
from support.saving import writing

T = TypeVar("T")
WARM_UP_STEPS = 5
TRACED_STEPS = 20


def profiled(loader: Iterator[T], steps: int, device: torch.device, args: Namespace) -> Iterator[T]:
    """Pass the batches on.

    With --profile, trace some steps of the first epoch that this launch trains.
    """
    if all(gather(args.profile, args.timeout)) and steps:
        args.profile = False
        warm_up = min(WARM_UP_STEPS, steps // 2)
        traced = min(TRACED_STEPS, steps - warm_up)
        for _ in range(warm_up):
            yield next(loader)
        loading = 0.0
        with profile(acc_events=True) as trace:
            start = time.perf_counter()
            for _ in range(traced):
                before = time.perf_counter()
                with record_function("loading"):
                    batch = next(loader)
                loading += time.perf_counter() - before
                yield batch
            if device.type != "cpu":
                torch.accelerator.synchronize()
            total = time.perf_counter() - start
        report(
            trace, total / traced, loading / traced, waiting(trace.events(), device) / traced, args
        )
    yield from loader


def waiting(events: Any, device: torch.device) -> float:
    """Seconds in which a collective was under way and no computation was."""
    on_cpu = device.type == "cpu"
    communicating = []
    computing = []
    for event in events:
        if (event.device_type == torch.autograd.DeviceType.CPU) == on_cpu:
            span = (event.time_range.start, event.time_range.end)
            if event.name.startswith("gloo:") or "ccl" in event.name.lower():
                communicating.append(span)
            elif event.name.startswith("aten::") or not (on_cpu or event.is_user_annotation):
                computing.append(span)
    return (covered(communicating + computing) - covered(computing)) / 1e6


def covered(spans: list[tuple[float, float]]) -> float:
    total = 0.0
    reached = float("-inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def report(trace: profile, step: float, loading: float, waited: float, args: Namespace) -> None:
    path = args.out / f"trace-rank{dist.get_rank()}.json"
    with writing(path):
        trace.export_chrome_trace(str(path))
    parts = [1000 * seconds for seconds in (step, loading, step - loading - waited, waited)]
    for rank, times in enumerate(gather(parts, args.timeout)):
        say(
            "rank {}: step {:.2f} ms = loading {:.2f} + compute {:.2f} + waiting {:.2f}".format(
                rank, *times
            )
        )
    say(f"Traces are in {args.out / 'trace-rank*.json'}.")
