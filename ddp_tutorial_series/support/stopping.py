"""Turn a signal to any rank into a decision that all ranks take at the same step.

Until there is a signal, nothing is sent: a thread in each rank waits for a message from the rank before it.
A signalled rank starts that message round the ring, and the threads then agree on the last step.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .collectives import gloo_group
from .errors import UsageError, exit_now
from .printing import say
from .progress import Progress
from .workers import STOP_SIGNALS

STOPPED = 75  # EX_TEMPFAIL: not finished, and worth running again.
FOR_EVER = timedelta(days=3650)


class StopVote:
    """Every rank calls `cast` as a step starts and `result` as it ends."""

    def __init__(self, timeout: float) -> None:
        self._group, self._timeout = gloo_group(timeout), timeout
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._received = self._steps = self._signal = self._last_step = 0
        self._lock, self._called = threading.Lock(), threading.Event()
        self._message: Any = None
        self._error: RuntimeError | None = None
        self._thread = threading.Thread(target=self._vote, daemon=True)
        self._thread.start()

    def note(self, number: int, _frame: Any) -> None:
        # A handler can run in the middle of an update, or twice. It is only safe for it to take a note.
        self._received = number

    def cast(self) -> None:
        if self._received:
            self.hold()

    def result(self) -> bool:
        with self._lock:
            self._steps += 1
            return bool(self._signal) and self._steps >= self._last_step

    def hold(self) -> None:
        """Start the vote, unless another rank has, and wait for its outcome."""
        self._call_next_rank()
        self._thread.join(self._timeout)
        if self._thread.is_alive():
            raise UsageError(f"rank {self._rank} timed out waiting for its peers to stop. Check their logs.")
        if self._error:
            raise self._error

    def _call_next_rank(self) -> None:
        with self._lock:
            if self._ranks > 1 and not self._called.is_set():
                self._message = dist.isend(torch.zeros(1), (self._rank + 1) % self._ranks, self._group)
            self._called.set()

    def _vote(self) -> None:
        try:
            if self._ranks > 1:
                call: Any = dist.irecv(torch.zeros(1), (self._rank - 1) % self._ranks, self._group)
                call.wait(FOR_EVER)
                self._call_next_rank()
                self._message.wait()
            self._called.wait()
            with self._lock:  # Keeps this rank from finishing its step until it knows whether that is the last.
                ballot = torch.tensor([self._received, self._steps + 1])
                dist.all_reduce(ballot, dist.ReduceOp.MAX, self._group)
                self._signal, self._last_step = ballot.tolist()
        except RuntimeError as error:  # A peer is gone, which the training loop will find out too.
            self._error = error

    def leave(self, progress: Progress) -> NoReturn:
        """Call on every rank, after saving."""
        say(
            f"Stopped by {signal.Signals(self._signal).name} and saved at step {progress.step}. "
            "Run the same command again to carry on."
        )
        dist.barrier(self._group)  # The first exit sets the launcher on the rest, so let every writer finish.
        dist.destroy_process_group()
        exit_now(STOPPED)


@contextmanager
def catch_stop_signals(timeout: float) -> Iterator[StopVote]:
    """From here on, SIGTERM, SIGINT and SIGUSR1 no longer end the process. They are put to the vote."""
    vote = StopVote(timeout)
    for number in STOP_SIGNALS:
        signal.signal(number, vote.note)
    yield vote
    vote.hold()  # The job is done, so the outcome does not matter. This ends the threads.
