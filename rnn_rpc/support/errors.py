"""End a failed process truthfully: one line for a mistake or a lost peer, a traceback for a bug."""

import functools
import multiprocessing
import os
import re
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, ParamSpec, TypeVar

import torch.distributed as dist
import torch.multiprocessing as mp

P = ParamSpec("P")
T = TypeVar("T")

# Gloo and RPC raise plain RuntimeErrors, so only the text tells that they did, and what they mean.
TRANSPORT = re.compile(r"gloo/|tensorpipe/|pair closure|connectFullMesh|RPC ran for more than set timeout")
TIMED_OUT = re.compile(
    r"Timed out (waiting|after)|wait timeout|socket has timed out|more than set timeout"
    r"|[Oo]peration time(d )?out|timed out in blocking wait"
)
DISCONNECTED = re.compile(
    r"Connection (closed|reset|refused|was likely closed)|Broken pipe|connectFullMesh|pair closure"
    r"|Socket (closed|unexpectedly closed)|Failed to recv|(?i:eof).* \(this error|ECONN|EPIPE"
    r"|ncclRemoteError|communicator was aborted"
)
# What DDP says of a model that it cannot train as it is, and what to do about it.
DDP_LIMITS = {
    "Expected to have finished reduction in the prior iteration": (
        "some parameters got no gradient, which DDP must be told to expect. Give --find_unused_parameters, "
        "or set requires_grad_(False) on those that are never used."
    ),
    "Expected to mark a variable ready only once": (
        "DDP got two gradients for one parameter. Give activation checkpointing use_reentrant=False, "
        "and use parameters only inside the model's forward()."
    ),
    "SyncBatchNorm layers only work with GPU modules": "SyncBatchNorm needs an accelerator. Leave it out here.",
}
_failing = threading.Lock()


class UsageError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def exit_now(status: int) -> NoReturn:
    """Exit without Python's clean-up, which can wait for ever on a peer that is gone."""
    if hasattr(signal, "SIGCHLD"):
        restore_default(signal.SIGCHLD)  # Or PyTorch reports the end of its loader workers as a crash.
    for child in multiprocessing.active_children():
        child.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def restore_default(number: int) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(number, signal.SIG_DFL)


def fail(message: str, status: int = 1, secondary: bool = False) -> NoReturn:
    """Print one `error:` line for the node, and exit.

    A launcher ends the other workers when one exits. So a worker that may only be repeating local
    rank 0, or whose trouble is `secondary` to another's, holds back and is usually ended first.
    """
    _failing.acquire()  # Never released: of several threads in trouble, the first one speaks.
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        restore_default(signal.SIGTERM)
        time.sleep((1 if secondary else 0) + (4 if int(os.environ.get("LOCAL_RANK", 0)) else 0))
    sys.stderr.write(f"error: {' '.join(message.splitlines())}\n")
    exit_now(status)


def lost_peer(error: BaseException) -> str | None:
    """If the error means that a peer is gone, say what this process was waiting for."""
    if not (
        isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and TRANSPORT.search(str(error)))
    ):
        return None  # The user's own code may well say "Connection refused" too.
    folder = Path(__file__).resolve().parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    ours = [f for f in frames if Path(f.filename).resolve().parent in (folder, folder / "support")]
    who = f"rank {os.environ.get('RANK', 0)}"
    where = f"`{ours[-1].line}` ({Path(ours[-1].filename).name}:{ours[-1].lineno})"
    if TIMED_OUT.search(str(error)):
        return (
            f"{who} timed out waiting for its peers at {where}. One is frozen, cut off or not started: "
            "check the other nodes, or raise --timeout."
        )
    if DISCONNECTED.search(str(error)):
        return f"{who} lost a peer while waiting at {where}. The other processes' logs give the cause."
    return None


def ended_by(rank: int, signal_name: str) -> str:
    if signal_name == "SIGABRT":
        return (
            f"rank {rank} was ended by SIGABRT, and the lines above say why. NCCL does that when a peer is "
            "lost or a wait outlasts --timeout. Run the command again."
        )
    return f"rank {rank} was ended by {signal_name}. Run the command again."


def stdout_is_closed() -> bool:
    if not hasattr(select, "poll"):
        return False
    (watch := select.poll()).register(1, select.POLLERR)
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
                fail(ended_by(error.error_index, error.signal_name))
            exit_now(error.exit_code)  # The worker has said why.
        except Exception as error:
            if isinstance(error, BrokenPipeError) and stdout_is_closed():
                os._exit(141)  # Whoever read our output, such as `head`, has had enough.
            if message := lost_peer(error):
                fail(message, secondary=True)
            for symptom, advice in DDP_LIMITS.items():
                if symptom in str(error):
                    fail(advice)
            traceback.print_exc()
            exit_now(1)

    return guarded
