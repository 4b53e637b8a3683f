"""End the job on every rank together, at a mistake or when it is done."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch.distributed as dist

from support.runtime import UsageError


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


def merged_over_ranks(own: dict[Any, Any]) -> dict[Any, Any]:
    of_ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, own)
    return {key: value for part in of_ranks for key, value in part.items()}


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
