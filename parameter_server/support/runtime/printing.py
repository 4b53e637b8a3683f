"""What people see while a job runs. Only rank 0 prints."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 5


class Percent(float):
    """A score from 0 to 1 that is printed as a percentage.

    In metrics.jsonl it is the plain number.
    """


class ForgivingStream:
    """Wraps a stream, and ignores errors in writing to it."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self.stream.flush()


def survive_closed_output() -> None:
    """Make print ignore a closed pipe. Ctrl-C also ends a `tee`, which must not stop a save."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and not isinstance(stream, ForgivingStream):
            setattr(sys, name, ForgivingStream(stream))


def is_rank_zero() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def say(line: str) -> None:
    """Print from rank 0 alone."""
    if is_rank_zero():
        print(line, flush=True)


def note(message: str) -> None:
    """Unlike `say`, from any rank, and to stderr, so that it stays out of a predictor's lines."""
    print(f"note: {message}", file=sys.stderr, flush=True)


def progress_bar(total: int, label: str, unit: str = "step") -> Any:
    """A tqdm bar. None in a log, or without tqdm."""
    if is_rank_zero() and sys.stderr.isatty():
        with contextlib.suppress(ImportError):
            from tqdm import tqdm

            return tqdm(total=total, desc=label, unit=unit, leave=False)
    return None


def with_progress(items: Iterable[T], total: int, label: str, unit: str) -> Iterator[T]:
    """Draw a bar on a terminal. Otherwise, print a plain line now and then."""
    bar = progress_bar(total, label, unit)
    last_line = time.monotonic()
    for done, item in enumerate(items):
        if bar is not None:
            bar.update()
        elif time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            say(f"  {done:,} of {total:,} {unit}s of {label}")
            last_line = time.monotonic()
        yield item
    if bar is not None:
        bar.close()
