"""End a failed process: one line for a mistake, and a traceback for anything else."""

import builtins
import contextlib
import functools
import json
import multiprocessing
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, ParamSpec, TypeVar

import torch.multiprocessing as mp

P = ParamSpec("P")
T = TypeVar("T")

# Never released: if several threads end the process, only the first one prints why.
exit_lock = threading.Lock()


class UsageError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def in_notebook() -> bool:
    """Whether this is IPython's own process and thread, which must outlive the script."""
    main = (
        threading.current_thread() is threading.main_thread()
        and not multiprocessing.parent_process()
    )
    return main and hasattr(builtins, "__IPYTHON__")


def exit_now(status: int) -> NoReturn:
    """Exit without Python's clean-up, which can wait for ever on a peer that is gone."""
    if in_notebook():
        sys.exit(status)
    if hasattr(signal, "SIGCHLD"):
        # Otherwise PyTorch reports the end of its loader workers as a crash.
        restore_default(signal.SIGCHLD)
    for child in multiprocessing.active_children():
        child.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def restore_default(number: int) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(number, signal.SIG_DFL)


def wait_for_turn(seconds: float) -> None:
    """A launcher ends the other workers when one exits. So one whose trouble may only follow from
    another's waits, and is usually ended before it prints.
    """
    if not in_notebook():
        exit_lock.acquire()
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        restore_default(signal.SIGTERM)
        time.sleep(seconds)


def fail(message: str, status: int = 1, secondary: bool = False) -> NoReturn:
    """Print one `error:` line for the node, and exit. `secondary`: another rank is the cause."""
    seconds = 4 if int(os.environ.get("LOCAL_RANK", 0)) > 0 else 0
    wait_for_turn(seconds + 1 if secondary else seconds)
    line = f"error: {' '.join(message.splitlines())}"
    sys.stderr.write(f"{line}\n")
    tell_torchrun(line)
    exit_now(status)


def tell_torchrun(line: str) -> None:
    """Put this line in torchrun's closing summary, which is what the end of a log shows."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        report = {"message": {"message": line, "extraInfo": {"timestamp": str(int(time.time()))}}}
        with contextlib.suppress(OSError):
            Path(f"{path}.tmp").write_text(json.dumps(report))
            os.replace(f"{path}.tmp", path)  # Half a file would crash torchrun.


def stdout_is_closed() -> bool:
    if not hasattr(select, "poll"):
        return False
    watch = select.poll()
    watch.register(1, select.POLLERR)
    return bool(watch.poll(0))


def one_line_errors(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a process's entry point, so that every failure ends it with a non-zero status."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except UsageError as error:
            fail(str(error))
        except KeyboardInterrupt:
            exit_now(130)
        except mp.ProcessExitedException as error:
            if error.signal_name:
                fail(f"{error}. Run the command again.")
            exit_now(error.exit_code)  # The worker has said why.
        except Exception as error:
            if isinstance(error, BrokenPipeError) and stdout_is_closed():
                os._exit(141)  # Whoever read our output, such as `head`, has had enough.
            if in_notebook():
                raise
            wait_for_turn(1)
            traceback.print_exc()
            tell_torchrun(f"{type(error).__name__}, whose traceback is above: {str(error)[:300]!r}")
            exit_now(1)

    return guarded
