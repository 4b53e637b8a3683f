"""End a process that is alive but stuck, which no peer and no timeout would notice."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .causes import our_last_line
from .errors import fail

TICK = 0.5
GRACE = 5  # Where a wait for a peer is what is stuck, its own timeout tells more, so let that come first.


class Watchdog(threading.Thread):
    """Fails with `trouble()` once it has not been fed for `seconds`, unless it is `resting`."""

    def __init__(self, seconds: float, trouble: Callable[[], str]) -> None:
        super().__init__(daemon=True)
        self.seconds, self.trouble = seconds, trouble
        self.unfed, self.resting, self.dismissed = 0.0, False, threading.Event()
        self.start()

    def run(self) -> None:
        # Counts its own ticks and not the clock's, so that a job may be suspended for any time.
        while not self.dismissed.wait(TICK):
            self.unfed = 0 if self.resting else self.unfed + TICK
            if self.unfed > self.seconds:
                fail(self.trouble())


_on_duty: list[Watchdog] = []


def feed_watchdog() -> None:
    """Logging a step and loading a batch both call this."""
    for dog in _on_duty:
        dog.unfed = 0


@contextmanager
def watchdog(timeout: float) -> Iterator[None]:
    """Fail, and say where, if the code inside goes `timeout` seconds without `feed_watchdog`."""
    watched = threading.get_ident()

    def trouble() -> str:
        where = our_last_line(traceback.extract_stack(sys._current_frames()[watched]))
        who = f"rank {os.environ.get('RANK', 0)}"
        return f"{who} has made no progress for {timeout:g} s, and is at {where}. Mend it, or raise --timeout."

    _on_duty.append(Watchdog(timeout + GRACE, trouble))
    try:
        yield
    finally:
        _on_duty.pop().dismissed.set()
