"""Run a function in a process of its own, which then ends every process that the function started.

The kernel makes the keeper the parent of each orphan, so not even one that called setsid is lost.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from . import linux

IsAbandoned = Callable[[], bool]


def children() -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended.
            _state, parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                found.append(int(process.name))
    return found


def end_descendants() -> None:
    """Each that dies leaves its own children to this process."""
    while pids := children():
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)


def keep(function: Callable[[IsAbandoned], Any], own: Connection, checkers: Connection) -> None:
    checkers.close()
    os.register_at_fork(after_in_child=own.close)
    os.setsid()  # So that it outlives a signal to the checker's whole group.
    if sys.platform == "linux":
        linux.switch_on(linux.PR_SET_CHILD_SUBREAPER)
    try:
        # The checker sends nothing. Its end of the pipe closes when it stops, even by kill -9.
        result = function(own.poll)
    except OSError as error:
        result = error
    finally:
        end_descendants()
    with contextlib.suppress(BrokenPipeError):
        own.send(result)


def run(function: Callable[[IsAbandoned], Any]) -> Any:
    """`function` gets a way to ask whether the checker has stopped, and must then return."""
    checkers, keepers = multiprocessing.Pipe()
    arguments = (function, keepers, checkers)
    process = multiprocessing.get_context("fork").Process(target=keep, args=arguments)
    process.start()
    keepers.close()
    try:
        result = checkers.recv()
    finally:
        checkers.close()
        process.join()
    if isinstance(result, OSError):
        raise result
    return result
