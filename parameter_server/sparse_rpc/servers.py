"""Servers that combine the trainers' sparse gradients."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod

import torch
from torch.distributed.rpc.functions import async_execution
from torch.futures import Future

from support.rpc import published

from .metrics import Metrics, now

# Row indices and values. A COO tensor would cross RPC with its spare storage, and lose its flags.
Rows = tuple[torch.Tensor, torch.Tensor]


def sum_repeats(rows: torch.Tensor, values: torch.Tensor) -> Rows:
    unique, position = rows.unique(return_inverse=True)
    return unique, values.new_zeros(len(unique), values.shape[1]).index_add_(0, position, values)


class ParameterServerBase(ABC):
    """Gathers each trainer's gradient for a step and bucket, and answers with `combine`."""

    def __init__(self, trainers: int, device: torch.device, metrics: Metrics) -> None:
        self.trainers = trainers
        self.device = device
        self.metrics = metrics
        self.lock = threading.Lock()
        self.pending: dict[tuple[int, int], tuple[Future, dict[int, Rows], float]] = {}

    @abstractmethod
    def combine(self, gradients: list[Rows]) -> Rows:
        """The gradients are in the trainers' order."""

    def receive(self, step: int, bucket: int, trainer: int, gradient: Rows) -> Future:
        arrival = now(self.device)
        with self.lock:
            fresh: Future = Future(devices=None if self.device.type == "cpu" else [self.device])
            answer, gradients, first = self.pending.setdefault((step, bucket), (fresh, {}, arrival))
            gradients[trainer] = gradient
            if len(gradients) < self.trainers:
                return answer
            del self.pending[step, bucket]
        with self.metrics.timing("combine_ms", step, self.device):
            rows, values = self.combine([gradients[t] for t in range(self.trainers)])
        answer.set_result((rows, values))
        self.metrics.add("straggler_wait_ms", step, abs(arrival - first))
        self.metrics.add("bytes_sent", step, (rows.nbytes + values.nbytes) * self.trainers)
        return answer


class AverageParameterServer(ParameterServerBase):
    def combine(self, gradients: list[Rows]) -> Rows:
        rows, sums = sum_repeats(*(torch.cat(parts) for parts in zip(*gradients, strict=True)))
        return rows, sums.div_(self.trainers)


@async_execution
def submit(step: int, bucket: int, trainer: int, gradient: Rows) -> Future:
    """What trainers call.

    It returns a future, so any number can wait without holding an RPC thread.
    """
    return published().receive(step, bucket, trainer, gradient)


SERVERS: dict[str, type[ParameterServerBase]] = {"average": AverageParameterServer}
