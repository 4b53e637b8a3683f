"""Run stream.py, and record its opening of shards, its memory, and the time that counting takes."""

import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import stream
from figures import report, reset_peak, status_mb

opened: Counter[str] = Counter()
times: list[float] = []


def watch(event: str, details: tuple[Any, ...]) -> None:
    if event == "open" and Path(str(details[0])).parent == args.data[0]:
        opened[str(details[0])] += 1


def count_samples(paths: list[Path], count: Any = stream.count_samples) -> list[int]:
    times.append(time.perf_counter())
    counts = count(paths)
    times.append(time.perf_counter())
    opened.clear()
    return counts


if __name__ == "__main__":
    args = stream.arguments().parse()
    stream.count_samples = count_samples
    sys.addaudithook(watch)
    reset_peak()
    imports = status_mb("VmRSS")
    stream.main(args)
    report(
        args.out,
        opens=opened.total(),
        shards=len(opened),
        extra_mb=status_mb("VmHWM") - imports,
        counting_s=times[1] - times[0],
        epoch_s=time.perf_counter() - times[1],
    )
