"""Record where each process is, what it prints after an evaluation, and how it ends."""

import atexit
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..records import NO_RANK, End, Halt, Printed, Pulse
from ..settings import PULSE_SECONDS
from . import generators, journal, models
from .wrapping import wrap

# An error that speaks of these may come from the lack of a GPU.
OF_THE_SIMULATION = re.compile(
    r"cuda|nccl|nvidia|triton|ProcessGroupGloo|Backend gloo|\bcpu\b", re.I
)
PASSES_A_CALL_ON = re.compile(r"\b(func|original|getter|redispatch|batch_norm)\(")


def pulse() -> None:
    """So that the launcher can tell a slow process from a stuck one, and say where it is stuck."""
    main_thread = threading.main_thread().ident or 0
    while True:
        computed = time.process_time()
        time.sleep(PULSE_SECONDS)
        is_busy = time.process_time() - computed > 0.05 * PULSE_SECONDS
        frame = sys._current_frames().get(main_thread)
        journal.record(Pulse(is_busy, call_in(frame), where=journal.user_line(frame)))
        del frame  # It would keep the script's objects alive, such as a model that was tried out.


def call_in(frame: FrameType | None) -> str | None:
    """The library function that the user's code is waiting for."""
    name = None
    while frame is not None and not journal.users_file(frame.f_code.co_filename):
        if not frame.f_code.co_name.startswith(("wrap", "_")):
            name = frame.f_code.co_name
        frame = frame.f_back
    return name


def recording_the_end(original: Callable[..., Any], *args: Any) -> None:
    try:
        original(*args)
    except SystemExit as stop:
        journal.record(End(failed=stop.code not in (0, None)))
        raise
    except BaseException as error:
        journal.record(End(True, users_traceback(error), is_by_simulation(error)))
        raise
    journal.record(End(failed=False))


def is_by_simulation(error: BaseException) -> bool:
    last = traceback.extract_tb(error.__traceback__)[-1]
    if last.filename.startswith(str(journal.CHECKER)) and not PASSES_A_CALL_ON.search(
        last.line or ""
    ):
        return True
    return bool(OF_THE_SIMULATION.search(str(error) or last.line or ""))


def users_traceback(error: BaseException) -> str:
    """As Python prints it, without the checker's own frames."""
    report = traceback.TracebackException.from_exception(error)
    frames = list(report.stack)
    first = next((i for i, frame in enumerate(frames) if journal.users_file(frame.filename)), 0)
    kept = [
        frame for frame in frames[first:] if not frame.filename.startswith(str(journal.CHECKER))
    ]
    report.stack = traceback.StackSummary.from_list(kept)
    return "".join(report.format())


def run_process(original: Callable[..., None], process: Any) -> None:
    if journal.rank != NO_RANK:  # A rank's helper, such as a loader worker.
        original(process)
        return
    if not any(thread.name == "checker pulse" for thread in threading.enumerate()):
        start_pulse()  # A fork does not keep threads.
    recording_the_end(original, process)


def prepare(original: Callable[..., None], data: dict[str, Any]) -> None:
    """Runs in a spawned process, before it imports the script. Its name ends in its number."""
    number = re.search(r"\d*$", data["name"])
    generators.seed_by_default(int(number[0]) - 1 if number and number[0] else 0)
    original(data)


def spawned_main(original: Callable[..., int], *args: Any) -> None:
    """End as a fork does, without Python's tear-down.

    The watcher gives Python objects to the tensors of collectives. A thread of gloo's that frees
    one during the tear-down aborts the process.
    """
    status = original(*args)
    atexit._run_exitfuncs()
    os._exit(status)


def run_spawned(original: Callable[..., None], function: Any, *args: Any) -> None:
    """mp.spawn catches its function's exception, so record that first."""
    original(lambda *words: recording_the_end(function, *words), *args)


def start_processes(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not journal.settings.starts_own_processes:
        journal.halt(Halt("starts own processes"))
    return original(*args, **kwargs)


def write(original: Callable[[str], int], text: str) -> int:
    if journal.rank == 0 and journal.step == models.last_evaluated:
        journal.record(Printed(text))
    return original(text)


def start_pulse() -> None:
    threading.Thread(target=pulse, name="checker pulse", daemon=True).start()


def install() -> None:
    wrap("multiprocessing.process.BaseProcess.run", run_process)
    wrap("multiprocessing.spawn.prepare", prepare)
    wrap("multiprocessing.spawn._main", spawned_main)
    wrap("torch.multiprocessing.spawn._wrap", run_spawned)
    wrap("torch.multiprocessing.start_processes", start_processes)
    wrap("sys.stdout.write", write)
    wrap("sys.stderr.write", write)
    start_pulse()
