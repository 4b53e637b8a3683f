"""What people see while a job runs. Only rank 0 speaks."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 30


class Percent(float):
    """A score from 0 to 1 that is printed as a percentage. In metrics.jsonl it is the plain number."""


def speaks() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def say(line: str) -> None:
    if speaks():
        print(line, flush=True)


def show_progress(steps: Iterable[T], total: int, epoch: int) -> Iterator[T]:
    """Draw a bar on a terminal. In a log, or without tqdm, print a plain line now and then."""
    if speaks() and sys.stderr.isatty():
        try:
            from tqdm import tqdm
        except ImportError:
            pass
        else:
            yield from tqdm(steps, total=total, desc=f"epoch {epoch}", unit="step", leave=False)
            return
    last_line = time.monotonic()
    for done, step in enumerate(steps):
        if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            say(f"  {done} of {total} steps of epoch {epoch}")
            last_line = time.monotonic()
        yield step
