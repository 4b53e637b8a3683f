"""Turn a signal to any rank, at any moment, into a save and an exit that all ranks make at the same point.

A point is the end of a step, or a rest: a time in which the state does not change, such as the start-up or an
evaluation. A rest may be long, so there a thread stops the job without waiting for the main one.

Until there is a signal, nothing is sent: a thread in each rank waits for a message from the rank before it.
A signalled rank starts that message round the ring, and the threads then agree on the next point.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .collectives import gloo_group
from .errors import UsageError, exit_now, last_word, one_line_errors, tell_torchrun
from .printing import say, survive_closed_output
from .workers import STOP_SIGNALS

STOPPED = 75  # EX_TEMPFAIL: not finished, and worth running again.
FOR_EVER = timedelta(days=3650)


class StopVote:
    """Once one is made, SIGTERM, SIGINT and SIGUSR1 no longer end the process. They are put to the vote."""

    def __init__(self) -> None:
        survive_closed_output()
        self._received = self._signal = self._point = self._last_point = 0
        self._lock, self._called = threading.Lock(), threading.Event()
        self._group: Any = None
        self._thread: Any = None
        self._error: RuntimeError | None = None
        self._stop_here: Callable[[], None] | None = lambda: self.leave(None)  # Set during a rest.
        # Python runs handlers in the main thread, which may be in a long call. It also writes to this socket.
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        signal.set_wakeup_fd(self._ringer.fileno(), warn_on_full_buffer=False)
        before = {number: signal.signal(number, self.note) for number in STOP_SIGNALS}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: restore_handlers(before))
        threading.Thread(target=self._listen, daemon=True).start()

    def note(self, number: int, _frame: Any) -> None:
        # A handler can run in the middle of an update, or twice. It is only safe for it to take a note.
        self._received = number

    def join(self, timeout: float) -> None:
        """Call on every rank, once there is a process group. Until then, a signalled rank stops by itself."""
        group = gloo_group(timeout)
        with self._lock:
            self._group, self._rank, self._ranks = group, dist.get_rank(), dist.get_world_size()
            self._timeout, self._thread = timeout, threading.Thread(target=self._vote, daemon=True)
            self._thread.start()

    def begin_step(self) -> None:
        with self._lock:
            self._stop_here = None

    def result(self) -> bool:
        """Call at the end of each step. If true, every rank must save and `leave`."""
        if self._received:
            self._wait_for_outcome()
        with self._lock:
            self._point += 1
            return self._is_last_point()

    @contextlib.contextmanager
    def at_rest(self, progress: Any, save: Callable[[], None]) -> Iterator[None]:
        """A signal or an error inside leads to `save`, which must not need the other ranks."""

        def stop_here() -> None:
            save()
            self.leave(progress)

        with self._lock:
            self._point, self._stop_here = self._point + 1, stop_here
            if self._is_last_point():
                stop_here()
        try:
            yield
        except Exception:
            with self._lock:
                self._stop_here = None
                save()
            raise
        self.begin_step()

    def close(self) -> None:
        """Call on every rank when the work is done. A signal has then nothing left to stop."""
        self.begin_step()
        self._wait_for_outcome()  # This ends the threads.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def _is_last_point(self) -> bool:
        return bool(self._signal) and self._point >= self._last_point

    def _wait_for_outcome(self) -> None:
        self._call_next_rank()
        self._thread.join(self._timeout)
        if self._thread.is_alive():
            raise UsageError(f"rank {self._rank} timed out waiting for its peers to stop. Check their logs.")
        if self._error:
            raise self._error

    def _call_next_rank(self) -> None:
        with self._lock:
            if self._ranks > 1 and not self._called.is_set():
                self._message: Any = dist.isend(torch.zeros(1), (self._rank + 1) % self._ranks, self._group)
            self._called.set()

    @one_line_errors
    def _listen(self) -> None:
        while (number := self._bell.recv(1)[0]) not in STOP_SIGNALS:
            pass
        self._received = number
        if last_word.locked() and not self._signal:  # This rank is failing, and only waits for its turn.
            exit_now(1)
        if self._thread:
            with contextlib.suppress(RuntimeError):
                self._call_next_rank()
            self._thread.join()
        with self._lock:
            if self._stop_here and not self._signal:  # There was nobody to vote with.
                self._signal, self._group = number, None
                self._stop_here()

    @one_line_errors
    def _vote(self) -> None:
        try:
            if self._ranks > 1:
                call: Any = dist.irecv(torch.zeros(1), (self._rank - 1) % self._ranks, self._group)
                call.wait(FOR_EVER)
                self._call_next_rank()
                self._message.wait()
            self._called.wait()
        except RuntimeError as error:  # A peer is gone, which the training loop will find out too.
            self._error = error
            return
        with self._lock:  # Keeps this rank from passing a point until it knows whether that is the last.
            ballot = torch.tensor([self._received, self._point + (self._stop_here is None)])
            try:
                dist.all_reduce(ballot, dist.ReduceOp.MAX, self._group)
            except RuntimeError as error:
                self._error = error
                return
            self._signal, self._last_point = ballot.tolist()
            if self._stop_here and self._is_last_point():
                self._stop_here()

    def leave(self, progress: Any) -> NoReturn:
        """Call on every rank, after saving."""
        last_word.acquire()
        saved = f"and saved at step {progress.step}" if progress else "before any training"
        name = signal.Signals(self._signal).name
        line = f"Stopped by {name} {saved}. Run the same command again to carry on."
        say(f"{line} A traceback from the launcher is expected now: it takes status {STOPPED} for a failure.")
        tell_torchrun(line)
        if self._group:  # The first exit sets the launcher on the rest, so let every writer finish.
            with contextlib.suppress(RuntimeError):
                dist.barrier(self._group)
        exit_now(STOPPED)


def restore_handlers(handlers: dict[int, Any]) -> None:
    """A forked process must not report its own signals as this rank's, as when a Pool ends its workers."""
    signal.set_wakeup_fd(-1)
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)
