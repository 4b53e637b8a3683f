"""Loader workers that outlive a stop signal, however they are started, but never their rank."""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from .watchdog import GRACE, Watchdog

STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
]
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As by nohup.
    STOP_SIGNALS.append(signal.SIGHUP)


def in_workers(
    batches: Dataset, rows: Iterable[Any], workers: int, pin_memory: bool, timeout: float
) -> Iterator[Any]:
    """`batches[row]` for each row, fetched ahead in other processes."""
    handled = [number for number in STOP_SIGNALS if callable(signal.getsignal(number))]
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=rows,
        collate_fn=unchanged,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=functools.partial(prepare_worker, handled),
        generator=torch.Generator(),  # So that it does not draw from the one that dropout uses.
    )
    others = set(multiprocessing.active_children())
    with stop_signals_blocked():
        fetched = iter(loader)
    started = set(multiprocessing.active_children()) - others
    # DataLoader's own timeout misses a worker that freezes while it hands over a batch.
    trouble = (
        f"a loader worker gave no batch for {timeout:g} s. Try --workers 0, or raise --timeout."
    )
    dog = Watchdog(timeout + GRACE, lambda: trouble)
    try:
        for batch in fetched:
            dog.unfed = 0
            dog.resting = True
            yield batch
            dog.resting = False
    finally:
        dog.dismissed.set()
        # This ends the workers, but not a frozen one, for which Python would wait at its exit.
        del fetched
        for worker in started:
            worker.kill()


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Processes that start in here inherit the block, so no signal kills them as they import."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if multiprocessing.get_start_method() != "fork":
            resource_tracker.ensure_running()  # Now, because starting it lifts the block.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def prepare_worker(handled: list[int], worker: int) -> None:
    ignore(handled, worker)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=exit_with_rank, daemon=True).start()


def ignore(signals: list[int], _worker: int) -> None:
    """Schedulers signal every process. A worker must outlive those that its rank handles itself."""
    for number in signals:
        signal.signal(number, signal.SIG_IGN)


def exit_with_rank() -> None:
    """PyTorch's own check watches the parent process, which under forkserver is not the rank."""
    if rank := multiprocessing.parent_process():
        rank.join()
        os._exit(1)


def unchanged(batch: Any) -> Any:
    """DataLoader's own default would turn tuples into lists, and arrays into tensors."""
    return batch
