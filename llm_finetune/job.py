"""What any job under torchrun needs: a device, a store that survives restarts, and plain errors."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist


class UsageError(Exception):
    """The user's mistake. It is shown as one line, with no traceback."""


def say(line: str) -> None:
    if dist.get_rank() == 0:
        with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee`. That must not cost a save.
            os.write(1, f"{line}\n".encode())


def leave(status: int) -> NoReturn:
    """End the job on every rank."""
    dist.barrier()  # When one rank exits, torchrun ends the rest.
    dist.destroy_process_group()
    atexit.register(skip_tear_down, status)
    sys.exit(status)


def skip_tear_down(status: int) -> NoReturn:
    """FSDP's caches keep gloo's threads alive. One that frees a tensor while Python tears itself
    down aborts the process, with "terminate called without an active exception".
    """
    atexit.unregister(skip_tear_down)
    atexit._run_exitfuncs()  # Loggers flush there.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Every rank raises the same UsageError, and one process of each node prints it."""
    try:
        yield
    except UsageError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print("error:", *str(error).split(), file=sys.stderr, flush=True)
        if dist.is_initialized():
            leave(1)
        sys.exit(1)


@contextlib.contextmanager
def on_every_rank() -> Iterator[None]:
    """Wait for all ranks. If some met a mistake or a bad file inside, raise it on all."""
    message = None
    try:
        yield
    except (UsageError, OSError) as error:
        message = str(error)
    messages: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(messages, message)
    if any(messages):
        raise UsageError(next(filter(None, messages)))


def choose_device(name: str) -> torch.device:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise UsageError("this script needs torchrun. Use `torchrun --standalone` for `python`.")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = accelerator.type if accelerator else "cpu"
    if name == "auto":
        name = "cpu" if available == "mps" else available  # No backend serves MPS.
    if name == "cpu":
        return torch.device("cpu")
    devices = torch.accelerator.device_count() if name == available else 0
    if devices < int(os.environ["LOCAL_WORLD_SIZE"]):
        raise UsageError(
            f"this node has {devices} {name} devices. Start as many processes, or use --device cpu."
        )
    return torch.device(name, int(os.environ["LOCAL_RANK"]))


def restart_safe_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """After a restart, torchrun's store still holds the dead workers' addresses.

    So move to keys under a new token. Each rank asks for it with a random nonce, which no earlier
    attempt can have answered.
    """
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    deadline = time.monotonic() + timeout.total_seconds()
    if rank == 0:
        token = os.urandom(16).hex()
    else:
        nonce = os.urandom(16).hex()
        store.set(f"nonce/{rank}", nonce)
        token = store.get(f"answer/{nonce}").decode()
    store.add(f"{token}/arrived", 1)
    while rank == 0 and store.add(f"{token}/arrived", 0) < world_size:
        if time.monotonic() > deadline:
            raise UsageError(
                "some ranks never joined. Check that they started, or raise --timeout."
            )
        for peer in range(1, world_size):
            if store.check([f"nonce/{peer}"]):
                nonce = store.get(f"nonce/{peer}").decode()
                store.set(f"answer/{nonce}", token)
        time.sleep(0.02)
    return dist.PrefixStore(token, store), rank, world_size


def exit_with_launcher() -> None:
    """After kill -9, torchrun cannot end its workers itself."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
