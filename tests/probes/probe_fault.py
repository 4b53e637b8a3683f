"""Cause a fault in a rank: after an optimizer step, at an RPC call, or in the middle of a save."""

import os
import signal
import time
from pathlib import Path

from torch.distributed.rpc.internal import _InternalRPCPickler
from torch.optim.optimizer import register_optimizer_step_post_hook


def install(do, rank=0, step=None, save=None, call=None, times=1):
    """`do` lists signal names, "raise", or "pause", which lasts until a file called go exists.

    `step`, `save` and `call` (sent or served) count from the start of the process.
    `times` counts over restarts too.
    """
    counts = {"step": 0, "save": 0, "call": 0}

    def reached(kind, wanted):
        counts[kind] += 1
        me = int(os.environ.get("RANK", 0))
        tally = Path(f"faults-of-rank-{me}")
        if counts[kind] != wanted or rank not in (me, "all"):
            return
        if tally.exists() and tally.stat().st_size >= times:
            return
        with open(tally, "a") as file:
            file.write("x")
        os.write(1, f"fault in process {os.getpid()}\n".encode())
        for action in do:
            if action == "raise":
                raise ZeroDivisionError("a bug")
            if action == "pause":
                deadline = time.monotonic() + 180
                while not Path("go").exists() and time.monotonic() < deadline:
                    time.sleep(0.05)
            else:
                os.kill(os.getpid(), getattr(signal, action))

    def fsync(descriptor, real=os.fsync):
        if "snapshot" in os.readlink(f"/proc/self/fd/{descriptor}"):
            if counts["save"] + 1 == save and not Path("faults-of-rank-0").exists():
                os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            reached("save", save)
        real(descriptor)

    def serialize(pickler, value, real=_InternalRPCPickler.serialize):
        reached("call", call)
        return real(pickler, value)

    register_optimizer_step_post_hook(lambda *_: reached("step", step))
    if save:
        os.fsync = fsync
    if call:
        _InternalRPCPickler.serialize = serialize
