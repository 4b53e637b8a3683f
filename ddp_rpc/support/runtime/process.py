"""Settings of the whole process: its lifetime, environment, threads, allocator and seeds."""

import contextlib
import ctypes
import multiprocessing
import os
import platform
import random
import signal
import socket
import threading
import time

import numpy as np
import torch

from .errors import exit_now
from .network import stay_on_loopback

PARENT = "STARTED_BY_PID"
SECONDS_TO_SAVE = 20
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8
# NCCL does not raise at a timeout or a lost peer. A watchdog thread logs the cause and aborts the
# process.
PROMPT_NCCL_ABORT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",  # As torchrun sets it.
    # By default, it first waits for a dump of recent collectives, for up to four times this.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
}


def exit_with_launcher() -> None:
    """Exit when torchrun or mp.spawn does. After `kill -9`, they cannot end their workers."""
    if "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process():
        exit_with_parent()


def exit_with_parent() -> None:
    """End this process when its parent has gone, even if that was during the imports."""
    parent = int(os.environ.pop(PARENT, os.getppid()))
    spawner = multiprocessing.parent_process()

    def watch() -> None:
        if torchruns_store_answers():
            while os.getppid() == parent and (spawner is None or spawner.is_alive()):
                time.sleep(0.2)
        # The script saves on this signal, so let it.
        if callable(signal.getsignal(signal.SIGTERM)):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(SECONDS_TO_SAVE)
        exit_now(1)

    threading.Thread(target=watch, daemon=True).start()


def torchruns_store_answers() -> bool:
    """False if torchrun's store refuses a connection, which means that torchrun has died.

    torchrun does not tell its workers its process id, but it starts its store before them.
    """
    if (
        os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        or "TORCHELASTIC_RUN_ID" not in os.environ
    ):
        return True
    try:
        socket.create_connection(
            (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), 10
        ).close()
    except OSError as error:
        # Any other trouble is for the rendezvous to name.
        return not isinstance(error, ConnectionRefusedError)
    return True


def set_rank_environment(rank: int, world_size: int) -> None:
    """Give a child of mp.spawn the variables that torchrun would."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))


def set_backend_environment() -> None:
    """Set the variables that gloo and NCCL read when a group is made.

    The user's own values are kept.
    """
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


def pin_to_own_cores(device: torch.device) -> None:
    """If the node's ranks compute on all of its cores, keep each rank on its own.

    gloo's threads inherit this, so an all-reduce wakes them on the core that has just become free.
    It changes the speed alone. Call it after `tune_process_for_cpu`, and before making a group.
    """
    if device.type != "cpu" or not hasattr(os, "sched_setaffinity"):
        return
    cores = sorted(os.sched_getaffinity(0))
    threads = torch.get_num_threads()
    if threads * int(os.environ["LOCAL_WORLD_SIZE"]) == len(cores):
        first = threads * int(os.environ["LOCAL_RANK"])
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cores[first : first + threads])


def set_thread_count(processes: int) -> None:
    # Otherwise each of the node's processes starts a thread for each core.
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // processes))


def set_batch_scheduler() -> None:
    """Use SCHED_BATCH, so that a network thread that wakes does not pre-empt a computing one.

    With every core busy, pre-emption makes an all-reduce several times slower. New threads inherit
    the class.
    """
    if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def set_allocator_to_keep_memory() -> None:
    """PyTorch caches no CPU memory, so by default every step asks the kernel for new pages."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # The most that glibc allows.
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
        # Otherwise each thread that starts later, as RPC's do, keeps a heap of its own.
        libc.mallopt(M_ARENA_MAX, 1)


def set_allocator_to_return_memory() -> None:
    """Otherwise glibc keeps a large model's gathered weights, which undoes the gain of sharding."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 128 << 10)
        libc.mallopt(M_TRIM_THRESHOLD, 128 << 10)


def seed_from(device: torch.device, *position: int) -> None:
    """Seed torch, NumPy and Python from a position such as (seed, step, rank)."""
    # Unlike a string's, the hash of integers is the same in every process.
    seed = hash(position) % 2**63
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):  # An RPC thread has no device set.
            torch.get_device_module(device).manual_seed(seed)
