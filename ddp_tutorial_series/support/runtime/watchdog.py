"""End a process that is alive but stuck, which no peer and no timeout would notice."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .errors import fail

TICK = 0.5
GRACE = 5  # Extra seconds, so that a collective's own timeout, which tells more, comes first.


class Watchdog(threading.Thread):
    """Ends the process with the message `trouble()` after `seconds` without progress.

    Set `unfed` to 0 to report progress. The time does not run while it is `resting`.
    """

    def __init__(self, seconds: float, trouble: Callable[[], str]) -> None:
        super().__init__(daemon=True)
        self.seconds = seconds
        self.trouble = trouble
        self.unfed = 0.0
        self.resting = False
        self.dismissed = threading.Event()
        self.start()

    def run(self) -> None:
        # Counts its own ticks and not the clock's, so that a job may be suspended for any time.
        while not self.dismissed.wait(TICK):
            self.unfed = 0 if self.resting else self.unfed + TICK
            if self.unfed > self.seconds:
                fail(self.trouble())


_active: list[Watchdog] = []


def feed_watchdog() -> None:
    """Logging a step and loading a batch both call this."""
    for dog in _active:
        dog.unfed = 0


@contextmanager
def watchdog(timeout: float) -> Iterator[None]:
    """Fail, and say where, if the code inside goes `timeout` seconds without `feed_watchdog`."""
    watched = threading.get_ident()

    def trouble() -> str:
        traceback.print_stack(sys._current_frames()[watched])
        return (
            f"rank {os.environ.get('RANK', 0)} has made no progress for {timeout:g} s, at the line "
            "above. Fix it, or raise --timeout."
        )

    _active.append(Watchdog(timeout + GRACE, trouble))
    try:
        yield
    finally:
        _active.pop().dismissed.set()
