"""Now stopping.py. These scripts never end a vote, so theirs is held at every step, without a thread."""

import signal

import torch
import torch.distributed as dist

from . import stopping
from .collectives import cpu_group
from .stopping import STOP_SIGNALS, STOPPED  # noqa: F401


class StopVote(stopping.StopVote):
    def __init__(self, timeout: float) -> None:
        self._group, self._received = cpu_group(timeout), 0
        for number in STOP_SIGNALS:
            signal.signal(number, self.note)

    def cast(self) -> None:
        self._ballot = torch.tensor([self._received])
        self._counting = dist.all_reduce(self._ballot, dist.ReduceOp.MAX, self._group, async_op=True)

    def result(self) -> bool:
        self._counting.wait()
        self._signal = int(self._ballot)
        return bool(self._signal)
