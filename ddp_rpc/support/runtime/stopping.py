"""On a signal to any rank, have all ranks save and exit at the same stopping point.

A stopping point is the end of a step, or an interruptible phase: one in which the state does not
change, such as start-up or an evaluation. Such a phase may be long, so there a thread stops the
job without waiting for the main thread.

Until there is a signal, nothing is sent: a thread in each rank waits for a message from the rank
before it. A signalled rank sends that message round the ring. The threads then all-reduce the
next stopping point.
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
from .errors import UsageError, exit_lock, exit_now, one_line_errors, tell_torchrun
from .printing import say, survive_closed_output
from .workers import STOP_SIGNALS

STOPPED = 75  # EX_TEMPFAIL: not finished, and worth running again.
FOR_EVER = timedelta(days=3650)


class StopVote:
    """Once one is made, SIGTERM, SIGINT, SIGUSR1 and SIGHUP no longer end the process.

    They start a vote.
    """

    def __init__(self) -> None:
        survive_closed_output()
        self._received = self._signal = self._point = self._last_point = 0
        self._lock = threading.Lock()
        self._alerted = threading.Event()
        self._group: Any = None
        self._thread: Any = None
        self._error: RuntimeError | None = None
        # Set in an interruptible phase.
        self._stop_here: Callable[[], None] | None = lambda: self.exit(None)
        # Python runs handlers in the main thread, which may be in a long call. It also writes to
        # this socket.
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        before = {number: signal.signal(number, self.handle_signal) for number in STOP_SIGNALS}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: restore_handlers(before))
        threading.Thread(target=self._listen, daemon=True).start()

    def handle_signal(self, number: int, _frame: Any) -> None:
        # A handler can run in the middle of an update, or twice. So it only records the signal.
        self._received = number

    def join(self, timeout: float) -> None:
        """Call on every rank, once there is a process group.

        Until then, a signalled rank stops by itself.
        """
        group = gloo_group(timeout)
        with self._lock:
            self._group = group
            self._rank = dist.get_rank()
            self._ranks = dist.get_world_size()
            self._timeout = timeout
            self._thread = threading.Thread(target=self._vote, daemon=True)
            self._thread.start()

    def begin_step(self) -> None:
        """From here on the state changes, so a signal waits for `should_stop`."""
        with self._lock:
            self._stop_here = None

    def should_stop(self) -> bool:
        """Call at the end of each step. If true, every rank must save and `exit`."""
        if self._received:
            self._wait_for_outcome()
        with self._lock:
            self._point += 1
            return self._is_last_point()

    @contextlib.contextmanager
    def interruptible(self, progress: Any, save: Callable[[], None]) -> Iterator[None]:
        """A signal or an error inside leads to `save`, which must not need the other ranks."""

        def stop_here() -> None:
            save()
            self.exit(progress)

        with self._lock:
            self._point += 1
            self._stop_here = stop_here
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
        self._alert_next_rank()
        self._thread.join(self._timeout)
        if self._thread.is_alive():
            raise UsageError(
                f"rank {self._rank} timed out waiting for its peers to stop. Check their logs."
            )
        if self._error:
            raise self._error

    def _alert_next_rank(self) -> None:
        with self._lock:
            if self._ranks > 1 and not self._alerted.is_set():
                self._message: Any = dist.isend(
                    torch.zeros(1), (self._rank + 1) % self._ranks, self._group
                )
            self._alerted.set()

    @one_line_errors
    def _listen(self) -> None:
        while (number := self._wakeup_reader.recv(1)[0]) not in STOP_SIGNALS:
            pass
        self._received = number
        # This rank is failing, and only waits for its turn.
        if exit_lock.locked() and not self._signal:
            exit_now(1)
        if self._thread:
            with contextlib.suppress(RuntimeError):
                self._alert_next_rank()
            self._thread.join()
        with self._lock:
            if self._stop_here and not self._signal:  # There was nobody to vote with.
                self._signal = number
                self._group = None
                self._stop_here()

    @one_line_errors
    def _vote(self) -> None:
        try:
            if self._ranks > 1:
                alert: Any = dist.irecv(torch.zeros(1), (self._rank - 1) % self._ranks, self._group)
                alert.wait(FOR_EVER)
                self._alert_next_rank()
                self._message.wait()
            self._alerted.wait()
        except RuntimeError as error:  # A peer is gone, which the training loop will find out too.
            self._error = error
            return
        # Keeps this rank from passing a point until it knows whether that is the last.
        with self._lock:
            votes = torch.tensor([self._received, self._point + (self._stop_here is None)])
            try:
                dist.all_reduce(votes, dist.ReduceOp.MAX, self._group)
            except RuntimeError as error:
                self._error = error
                return
            self._signal, self._last_point = votes.tolist()
            if self._stop_here and self._is_last_point():
                self._stop_here()

    def exit(self, progress: Any) -> NoReturn:
        """Call on every rank, after saving."""
        exit_lock.acquire()
        saved = f"and saved at step {progress.step}" if progress else "before any training"
        name = signal.Signals(self._signal).name
        line = f"Stopped by {name} {saved}. Run the same command again to carry on."
        say(
            f"{line} A traceback from the launcher is expected now: it takes status {STOPPED} for "
            "a failure."
        )
        tell_torchrun(line)
        # When one rank exits, the launcher kills the rest. Let every writer finish.
        if self._group:
            with contextlib.suppress(RuntimeError):
                dist.barrier(self._group)
        exit_now(STOPPED)


def restore_handlers(handlers: dict[int, Any]) -> None:
    """A forked child, such as a Pool's worker, must not report its signals as this rank's."""
    signal.set_wakeup_fd(-1)
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)
