"""The two servers of batch_update_server.py.

They differ in when they update, and who then gets a batch.
"""

from __future__ import annotations

import threading
from argparse import Namespace

import torch
from torch import nn
from torch.distributed.rpc.functions import async_execution
from torch.futures import Future

from support.image_job import build_optimizer, flatten, set_learning_rate, unflatten
from support.reporting import Progress, StepLog
from support.rpc import published


@async_execution
def exchange(trainer: int, gradient: torch.Tensor | None, loss: float) -> Future:
    """What trainers call. As a method of an RRef, it would cost messages for reference counts."""
    return published().exchange(trainer, gradient, loss)


class UpdateServer:
    """Owns the weights and the optimizer, and hands out the batches of an epoch by number."""

    def __init__(self, model: nn.Module, trainers: int, samples: int, args: Namespace) -> None:
        self.optimizer = build_optimizer(args, model.parameters())
        self.weights = [*model.parameters(), *model.buffers()]
        self.gradients = [torch.zeros_like(parameter) for parameter in model.parameters()]
        for parameter, gradient in zip(model.parameters(), self.gradients, strict=True):
            parameter.grad = gradient
        self.trainers = trainers
        self.samples = samples
        self.args = args
        self.progress = Progress()
        self.batches = samples // (args.batch_size * trainers) * trainers
        self.lock = threading.Lock()
        self.waiting: dict[int, Future] = {}
        self.start_epoch()

    def start_epoch(self) -> None:
        self.handed_out = 0
        self.staleness: list[int] = []
        self.log: StepLog | None = None

    def exchange(self, trainer: int, gradient: torch.Tensor | None, loss: float) -> Future:
        """Take a trainer's gradient. Answer, when it is time, with the weights and its next batch.

        The batch is None at the end of the epoch. Returning a future frees the RPC thread: handlers
        that waited for each other would use up the pool.
        """
        answer: Future = Future()
        with self.lock:
            self.waiting[trainer] = answer
            self.receive(trainer, gradient, loss)
        return answer

    def receive(self, trainer: int, gradient: torch.Tensor | None, loss: float) -> None:
        raise NotImplementedError

    def update(self, gradient: torch.Tensor, loss: float, batches: int) -> None:
        # Buffers, such as batch-norm statistics, follow the gradients and are copied as they are.
        unflatten(gradient, into=self.gradients + self.weights[len(self.gradients) :])
        epochs_done = self.progress.epochs_run + self.progress.samples / self.samples
        set_learning_rate(self.optimizer, self.args, epochs_done / self.args.epochs)
        self.log = self.log or StepLog(
            self.progress, self.batches // batches, self.args.epochs, self.args
        )
        self.optimizer.step()
        self.progress.advance(batches * self.args.batch_size)
        self.progress.add_loss(loss * batches * self.args.batch_size)
        self.log.add(loss, self.optimizer)

    def answer(self, trainers: list[int]) -> None:
        weights = flatten(self.weights)
        for trainer in trainers:
            batch = None
            if self.handed_out < self.batches:
                batch = self.handed_out
                self.handed_out += 1
            self.waiting.pop(trainer).set_result((weights, batch))


class SyncServer(UpdateServer):
    """Waits for one gradient from each trainer, and applies their mean.

    This is what DDP computes.
    """

    def start_epoch(self) -> None:
        super().start_epoch()
        self.received: dict[int, tuple[torch.Tensor, float]] = {}

    def receive(self, trainer: int, gradient: torch.Tensor | None, loss: float) -> None:
        if gradient is not None:
            self.received[trainer] = gradient, loss
        if len(self.waiting) < self.trainers:
            return
        if self.received:
            # In the trainers' order, not the order of arrival, so that runs repeat exactly.
            total, loss_sum = self.received.pop(0)
            for other in range(1, self.trainers):
                their_gradient, their_loss = self.received.pop(other)
                total += their_gradient
                loss_sum += their_loss
            self.update(total.div_(self.trainers), loss_sum / self.trainers, batches=self.trainers)
            self.staleness.append(0)
        self.answer(sorted(self.waiting))


class AsyncServer(UpdateServer):
    """Applies each gradient as it comes.

    Its staleness is the updates made since its weights were sent.
    """

    def start_epoch(self) -> None:
        super().start_epoch()
        self.applied = 0
        # For each busy trainer, `applied` when it got its weights.
        self.computing: dict[int, int] = {}

    def receive(self, trainer: int, gradient: torch.Tensor | None, loss: float) -> None:
        if gradient is not None:
            self.staleness.append(self.applied - self.computing.pop(trainer))
            self.update(gradient, loss, batches=1)
            self.applied += 1
        while self.waiting and self.handed_out < self.batches:
            # At worst, the oldest gradient comes after all the others. Holding back a batch that
            # would make it too stale keeps the bound without throwing any work away.
            oldest = min(self.computing.values(), default=self.applied)
            if self.handed_out - oldest > self.args.max_staleness:
                break
            longest_waiting = next(iter(self.waiting))
            self.computing[longest_waiting] = self.applied
            self.answer([longest_waiting])
        if self.applied == self.batches:
            self.answer(list(self.waiting))
