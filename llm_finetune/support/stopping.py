"""On a signal to any rank, have all ranks save and exit at the same stopping point.

A stopping point is the end of a step, or an interruptible phase: one in which the state does not
change, such as start-up or an evaluation. Such a phase may be long, so there a thread stops the
job without waiting for the main thread.

Until there is a signal, nothing is sent: a thread in each rank waits for a message from the rank
before it. A signalled rank sends that message round the ring. The threads then all-reduce the
next stopping point.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from multiprocessing import resource_tracker
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from .runtime import (
    UsageError,
    exit_lock,
    exit_now,
    gloo_group,
    one_line_errors,
    refuse,
    say,
    tell_torchrun,
)

STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT]
if os.name == "posix":
    STOP_SIGNALS.append(signal.SIGUSR1)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        STOP_SIGNALS.append(signal.SIGHUP)


class ForgivingStream:
    """Wraps a stream, and ignores errors in writing to it."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self.stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self.stream.flush()


def survive_closed_output() -> None:
    """Make print ignore a closed pipe. Ctrl-C also ends a `tee`, which must not stop a save."""
    sys.stdout = ForgivingStream(sys.stdout)
    sys.stderr = ForgivingStream(sys.stderr)


class StopVote:
    """Once one is made, SIGTERM, SIGINT, SIGUSR1 and SIGHUP start a vote, and end no process."""

    group: Any = None
    thread: Any = None
    message: Any = None
    error: RuntimeError | None = None
    received = 0  # The signal that this rank has had.
    signal = 0  # The one that the ranks have agreed to stop for.
    point = 0  # The stopping points that this rank has reached.
    last_point = math.inf

    def __init__(self) -> None:
        survive_closed_output()
        self.lock = threading.Lock()
        self.alerted = threading.Event()
        self.stop_here: Callable[[], None] | None = self.exit  # Set in an interruptible phase.
        # Python runs handlers in the main thread, which may be in a long call. It also writes
        # each signal's number to this socket, at once.
        self.reader, self.writer = socket.socketpair()
        self.writer.setblocking(False)
        signal.set_wakeup_fd(self.writer.fileno(), warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            signal.signal(number, self.record_signal)
        if os.name == "posix":
            os.register_at_fork(after_in_child=leave_the_vote)
        threading.Thread(target=self.listen, daemon=True).start()

    def record_signal(self, number: int, _frame: Any) -> None:
        # A handler can run in the middle of an update, or twice. So it does no more than this.
        self.received = number

    def join(self, timeout: float) -> None:
        """Call on every rank, once there is a process group. Until then, a rank stops by itself."""
        group = gloo_group(timeout)
        with self.lock:
            self.group = group
            self.timeout = timeout
            self.thread = threading.Thread(target=self.vote, daemon=True)
            self.thread.start()

    def begin_step(self) -> None:
        """From here on the state changes, so a signal waits for `should_stop`."""
        with self.lock:
            self.stop_here = None

    def should_stop(self) -> bool:
        """Call at the end of each step. If true, every rank must save and `exit`."""
        if self.received:
            self.wait_for_outcome()
        with self.lock:
            self.point += 1
            return self.point >= self.last_point

    @contextlib.contextmanager
    def interruptible(self, progress: Any, save: Callable[[], None]) -> Iterator[None]:
        """A signal or an error inside leads to `save`, which must not need the other ranks."""

        def stop_here() -> None:
            save()
            self.exit(progress)

        with self.lock:
            self.point += 1
            self.stop_here = stop_here
            if self.point >= self.last_point:
                stop_here()
        try:
            yield
        except Exception:
            self.begin_step()
            save()
            raise
        self.begin_step()

    def close(self) -> None:
        """Call on every rank when the work is done. A signal has then nothing left to stop."""
        self.begin_step()
        self.wait_for_outcome()  # This ends the thread.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def exit(self, progress: Any = None) -> NoReturn:
        """Call on every rank, after saving."""
        if not exit_lock.acquire(blocking=False):  # This rank is failing, as in `listen`.
            exit_now(1)
        saved = f"and saved at step {progress.step}" if progress else "before any training"
        name = signal.Signals(self.signal).name
        line = f"Stopped by {name} {saved}. Run the same command again to carry on."
        say(f"{line} A traceback from the launcher is expected: it takes status 75 for a failure.")
        tell_torchrun(line)
        if self.group:  # When one rank exits, the launcher kills the rest. Let every writer finish.
            with contextlib.suppress(RuntimeError):
                dist.barrier(self.group)
        exit_now(75)  # EX_TEMPFAIL: not finished, and worth running again.

    def wait_for_outcome(self) -> None:
        self.alert_next_rank()
        self.thread.join(self.timeout)
        if self.thread.is_alive():
            raise UsageError("timed out waiting for the other ranks to stop. Check their logs.")
        if self.error:
            raise self.error

    def alert_next_rank(self) -> None:
        with self.lock:
            if self.group.size() > 1 and self.message is None:
                next_rank = (self.group.rank() + 1) % self.group.size()
                self.message = dist.isend(torch.zeros(1), next_rank, self.group)
            self.alerted.set()

    @one_line_errors
    def listen(self) -> None:
        while (number := self.reader.recv(1)[0]) not in STOP_SIGNALS:
            pass
        self.received = number
        if exit_lock.locked() and not self.signal:  # This rank is failing, and waits for its turn.
            exit_now(1)
        if self.thread:
            with contextlib.suppress(RuntimeError):
                self.alert_next_rank()
            self.thread.join()
        with self.lock:
            if self.stop_here and not self.signal:  # There was nobody to vote with.
                self.signal = number
                self.group = None
                self.stop_here()

    @one_line_errors
    def vote(self) -> None:
        try:
            if self.group.size() > 1:
                rank_before = (self.group.rank() - 1) % self.group.size()
                alert: Any = dist.irecv(torch.zeros(1), rank_before, self.group)
                alert.wait(timedelta(days=3650))
                self.alert_next_rank()
                self.message.wait()
            self.alerted.wait()
            # Keeps this rank from passing a point until it knows whether that is the last.
            with self.lock:
                votes = torch.tensor([self.received, self.point + (self.stop_here is None)])
                dist.all_reduce(votes, dist.ReduceOp.MAX, self.group)
                if votes[0]:
                    self.signal, self.last_point = votes.tolist()
                if self.stop_here and self.point >= self.last_point:
                    self.stop_here()
        except RuntimeError as error:  # A peer is gone, which the training loop will find out too.
            self.error = error


def leave_the_vote() -> None:
    """A forked child, such as a Pool's worker, must not report its signals as this rank's."""
    signal.set_wakeup_fd(-1)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


class Watchdog(threading.Thread):
    """Ends the process when `seconds_left` have run out, for a wait that has no timeout."""

    seconds_left = math.inf

    def __init__(self, problem: str) -> None:
        super().__init__(daemon=True)
        self.problem = problem
        self.watched = threading.get_ident()
        self.cancelled = threading.Event()
        self.start()

    def run(self) -> None:
        # Counts its own ticks and not the clock's, so that a job may be suspended for any time.
        while not self.cancelled.wait(1):
            self.seconds_left -= 1
            if self.seconds_left < -5:  # So that a collective's own timeout comes first.
                traceback.print_stack(sys._current_frames()[self.watched])
                refuse(self.problem)


def in_workers(
    batches: Any, rows: Iterable[Any], workers: int, pin_memory: bool, timeout: float
) -> Iterator[Any]:
    """`batches[row]` for each row, fetched ahead in processes that outlive a stop signal."""
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=rows,
        collate_fn=unchanged,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=exit_with_rank,
        generator=torch.Generator(),  # So that it does not draw from the one that dropout uses.
    )
    others = set(multiprocessing.active_children())
    with stop_signals_blocked():
        fetched = iter(loader)
    started = set(multiprocessing.active_children()) - others
    # DataLoader's own timeout misses a worker that freezes while it hands over a batch.
    watchdog = Watchdog(
        f"a loader worker gave no batch for {timeout:g} s. Try --workers 0, or raise --timeout."
    )
    watchdog.seconds_left = timeout
    try:
        for batch in fetched:
            watchdog.seconds_left = math.inf
            yield batch
            watchdog.seconds_left = timeout
    finally:
        watchdog.cancelled.set()
        del fetched  # This ends the workers, but not a frozen one.
        for worker in started:
            worker.kill()


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Schedulers signal every process. Those that start in here inherit the block, and keep it."""
    if os.name != "posix":
        yield
        return
    if multiprocessing.get_start_method() != "fork":
        resource_tracker.ensure_running()  # First, because starting it would lift the block.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def exit_with_rank(_worker: int) -> None:
    """PyTorch's own check watches the parent process, which under forkserver is not the rank."""

    def watch(rank: Any) -> None:
        rank.join()
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def unchanged(batch: Any) -> Any:
    """DataLoader's own default would turn tuples into lists, and arrays into tensors."""
    return batch
