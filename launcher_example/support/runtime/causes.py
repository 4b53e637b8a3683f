"""Recognise exceptions that are not bugs: a lost peer or loader worker, or too little memory."""

import os
import re
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

# Gloo and RPC raise plain RuntimeErrors, so only the text tells that they did, and what they mean.
TRANSPORT = re.compile(
    r"gloo/|tensorpipe/|pair closure|connectFullMesh|RPC ran for more than set timeout"
)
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
        "some parameters got no gradient, which DDP must be told to expect. Give "
        "--find_unused_parameters, or set requires_grad_(False) on those that are never used."
    ),
    "Expected to mark a variable ready only once": (
        "DDP got two gradients for one parameter. Give activation checkpointing "
        "use_reentrant=False, and use parameters only inside the model's forward()."
    ),
    "SyncBatchNorm layers only work with GPU modules": (
        "SyncBatchNorm needs an accelerator. Leave it out here."
    ),
}
NO_MEMORY = re.compile(
    r"can(no|')t allocate memory|out of memory|not enough memory|bad_alloc"
    r"|size calculation overflowed",
    re.IGNORECASE,
)
LOST_LOADER = re.compile(r"DataLoader worker \(pid.*(exited unexpectedly|killed by signal)")


def our_last_line(frames: traceback.StackSummary) -> str:
    """The innermost frame that is in a script of this folder, or in its support/."""
    support = Path(__file__).resolve().parents[1]

    def is_ours(path: Path) -> bool:
        return path.parent == support.parent or path.is_relative_to(support)

    ours = [frame for frame in frames if is_ours(Path(frame.filename).resolve())] or frames
    return f"`{ours[-1].line}` ({Path(ours[-1].filename).name}:{ours[-1].lineno})"


def lost_peer(error: BaseException) -> str | None:
    """If the error means that a peer is gone, say what this process was waiting for."""
    if not (
        isinstance(error, dist.DistError)
        or (isinstance(error, RuntimeError) and TRANSPORT.search(str(error)))
    ):
        return None  # The user's own code may well say "Connection refused" too.
    who = f"rank {os.environ.get('RANK', 0)}"
    where = our_last_line(traceback.extract_tb(error.__traceback__))
    if TIMED_OUT.search(str(error)):
        return (
            f"{who} timed out waiting for its peers at {where}. One is frozen, cut off or not "
            "started: check the other nodes, or raise --timeout."
        )
    if DISCONNECTED.search(str(error)):
        return (
            f"{who} lost a peer while waiting at {where}. The other processes' logs give the cause."
        )
    return None


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError | OSError) and NO_MEMORY.search(str(error))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(said)


def explain(error: BaseException, memory_flags: list[str]) -> str | None:
    """The cause and the fix, or None for a bug."""
    if is_out_of_memory(error):
        lower = (
            f"Lower {' or '.join(f'--{name}' for name in memory_flags)}, or use"
            if memory_flags
            else "Use"
        )
        return (
            f"rank {os.environ.get('RANK', 0)} ran out of memory at "
            f"{our_last_line(traceback.extract_tb(error.__traceback__))}. "
            f"{lower} a machine or device with more. What was saved is intact."
        )
    if isinstance(error, RuntimeError) and LOST_LOADER.search(str(error)):
        return (
            f"a loader worker of rank {os.environ.get('RANK', 0)} died, most often for lack of "
            "memory or of room in /dev/shm. Run the command again, with fewer --workers, or with "
            "0 to see a crash."
        )
    return next((advice for symptom, advice in DDP_LIMITS.items() if symptom in str(error)), None)


def ended_by(rank: int, signal_name: str) -> str:
    if signal_name == "SIGABRT":
        return (
            f"rank {rank} was ended by SIGABRT, and the lines above say why. NCCL does that when "
            "a peer is lost or a wait outlasts --timeout. Run the command again."
        )
    why = ", as happens when memory runs out" if signal_name == "SIGKILL" else ""
    return f"rank {rank} was ended by {signal_name}{why}. Run the command again."
