"""Turn a signal to any rank into a decision that all ranks take at the same step."""

import signal
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .console import say
from .errors import exit_now
from .job import cpu_group
from .progress import Progress

STOPPED = 75  # EX_TEMPFAIL: not finished, and worth running again.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


class StopVote:
    """Every rank calls `cast` as a step starts and `result` as it ends."""

    def __init__(self, timeout: float) -> None:
        # The vote travels between CPUs while the step computes, so it never waits for a device.
        self._group = cpu_group(timeout)
        self._received = 0
        self._ballot = torch.zeros(1, dtype=torch.int32)
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    def _note(self, number: int, _frame: Any) -> None:
        # A handler can run in the middle of an update, or twice. It is only safe for it to take a note.
        self._received = number

    def cast(self) -> None:
        self._ballot.fill_(self._received)
        self._counting = dist.all_reduce(self._ballot, dist.ReduceOp.MAX, self._group, async_op=True)

    def result(self) -> bool:
        self._counting.wait()
        return bool(self._ballot)

    def leave(self, progress: Progress) -> NoReturn:
        """Call on every rank, after saving."""
        say(
            f"Stopped by {signal.Signals(int(self._ballot)).name} and saved at step {progress.step}. "
            "Run the same command again to carry on."
        )
        dist.barrier(self._group)  # The first exit sets the launcher on the rest, so let every writer finish.
        dist.destroy_process_group()
        exit_now(STOPPED)
