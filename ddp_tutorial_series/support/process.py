"""Every setting that applies to the whole process: its threads, environment, scheduler and allocator."""

import contextlib
import ctypes
import multiprocessing
import os
import platform
import signal
import socket
import threading
import time

import torch

from .errors import exit_now
from .network import stay_on_loopback

PARENT = "STARTED_BY_PID"
SECONDS_TO_SAVE = 20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
# NCCL does not raise at a timeout or a lost peer. A watchdog thread logs the cause and aborts the process.
PROMPT_NCCL_ABORT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",  # As torchrun sets it.
    # By default, it first waits for a dump of recent collectives, for up to four times this.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
}


def exit_with_launcher() -> None:
    """After `kill -9`, torchrun and mp.spawn cannot end their workers. A process started by hand is its own."""
    if "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process():
        exit_with_parent()


def exit_with_parent() -> None:
    """Start a thread that ends this process when its parent has gone, even if that was during the imports."""
    parent, spawner = int(os.environ.pop(PARENT, os.getppid())), multiprocessing.parent_process()

    def watch() -> None:
        if torchruns_store_answers():
            while os.getppid() == parent and (spawner is None or spawner.is_alive()):
                time.sleep(0.2)
        if callable(signal.getsignal(signal.SIGTERM)):  # The script saves on this signal, so let it.
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(SECONDS_TO_SAVE)
        exit_now(1)

    threading.Thread(target=watch, daemon=True).start()


def torchruns_store_answers() -> bool:
    """torchrun does not tell its workers its process id. But it has a store up before it starts any."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return True
    try:
        socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), 10).close()
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError)  # Any other trouble is for the rendezvous to name.
    return True


def set_rank_environment(rank: int, world_size: int) -> None:
    """Give a child of mp.spawn the variables that torchrun would."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))


def set_backend_environment() -> None:
    """Set the variables that gloo and NCCL read when a group is made. The user's own values are kept."""
    for name, value in PROMPT_NCCL_ABORT.items():
        os.environ.setdefault(name, value)
    if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]:
        stay_on_loopback()


def tune_process_for_cpu(device: torch.device) -> None:
    """Set the number of threads and, without an accelerator, the scheduler class and the allocator.

    This changes the speed alone, so it is safe to leave out. Call it before making a group.
    """
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    set_thread_count(processes)
    if device.type == "cpu":
        set_allocator_to_keep_memory()
        if processes > 1:
            set_batch_scheduler()


def set_thread_count(processes: int) -> None:
    if "OMP_NUM_THREADS" not in os.environ:  # Or each of the node's processes starts a thread for each core.
        torch.set_num_threads(max(1, torch.get_num_threads() // processes))


def set_batch_scheduler() -> None:
    """By default, Linux lets a network thread that wakes take the core from the thread that it needs next.

    With every core computing, that makes an all-reduce several times slower. New threads inherit the class.
    """
    if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def set_allocator_to_keep_memory() -> None:
    """PyTorch caches no CPU memory, so by default glibc faults each step's activations in anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # The most that glibc allows.
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(M_ARENA_MAX, 1)  # Or each thread that starts later, as RPC's do, keeps a heap of its own.


def set_allocator_to_return_memory() -> None:
    """The opposite. What glibc keeps of a large model's gathered weights would undo the gain of sharding."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 128 << 10)
        libc.mallopt(M_TRIM_THRESHOLD, 128 << 10)
