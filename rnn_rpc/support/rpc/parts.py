"""The part of a model that one worker owns, with an optimizer whose state can be saved.

DistributedOptimizer has no state_dict, and would apply each trainer's gradient by itself. So every
worker keeps an ordinary optimizer in its Part, and DistributedOptimizer is given a proxy for it.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed import rpc

from ..runtime import feed_watchdog
from ..runtime.tensors import on_cpu
from ..saving.transfer import pieces
from .job import published

# It warns that a proxy holds the GIL while it steps. Here there is only one step at a time.
logging.getLogger("torch.distributed.optim.optimizer").setLevel(logging.ERROR)


class Part:
    """`prefix` is the module's name in the whole model.

    `trainers` is how many send it gradients.
    """

    def __init__(
        self,
        prefix: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        trainers: int = 1,
    ):
        self.prefix = f"{prefix}."
        self.module = module
        self.optimizer = optimizer
        self.trainers = trainers
        self.parameters = dict(module.named_parameters(prefix))
        self.gradients: dict[int, list[Any]] = {}

    def contribute(self, trainer: int) -> None:
        """Take a trainer's gradients. With the last of a step, apply their mean."""
        if self.trainers > 1:
            self.gradients[trainer] = [parameter.grad for parameter in self.parameters.values()]
            if len(self.gradients) < self.trainers:
                return
            for i, parameter in enumerate(self.parameters.values()):
                # In the trainers' order, not the order of arrival, so that runs repeat exactly.
                first, *rest = (self.gradients[t][i] for t in sorted(self.gradients))
                parameter.grad = sum(rest, first).div_(self.trainers)
            self.gradients.clear()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        """This part's own tensors, not copies, under the names that they have in a snapshot."""
        states = {
            name: dict(self.optimizer.state[parameter])
            for name, parameter in self.parameters.items()
        }
        return {
            "MODEL_STATE": self.module.state_dict(prefix=self.prefix),
            "OPTIMIZER_STATE": states,
        }

    def load(self, snapshot: dict[str, Any], rows: slice = slice(None)) -> None:
        """Take this part's share of a snapshot: all of each tensor, or some `rows` of it."""

        def share(tensors: dict[str, Any]) -> dict[str, Any]:
            whole = rows == slice(None)  # A view would keep the other rows in memory.
            return {
                name: t if whole or not t.dim() else t[rows].clone() for name, t in tensors.items()
            }

        weights = {n: w for n, w in snapshot["MODEL_STATE"].items() if n.startswith(self.prefix)}
        self.module.load_state_dict(
            {n.removeprefix(self.prefix): w for n, w in share(weights).items()}
        )
        states = {
            i: share(snapshot["OPTIMIZER_STATE"][name]) for i, name in enumerate(self.parameters)
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})


class OptimizerProxy:
    """DistributedOptimizer makes one on each owner, and calls `step` with `.grad` filled in."""

    def __init__(self, _parameters: list[torch.Tensor], trainer: int = 0) -> None:
        self.trainer = trainer

    def step(self) -> None:
        published().contribute(self.trainer)


def own_module() -> torch.nn.Module:
    return published().module


def own_state() -> tuple[dict[str, Any], dict[str, Any]]:
    weights, states = on_cpu(published().state()).values()
    return weights, states


def own_outline() -> list[tuple[tuple[str, ...], torch.Size, torch.dtype]]:
    return [(path, tensor.shape, tensor.dtype) for path, tensor in by_path(published().state())]


def own_rows(path: tuple[str, ...], rows: Any) -> torch.Tensor:
    # A copy, because RPC would send a view together with all that is behind it.
    return dict(by_path(published().state()))[path][rows].to("cpu", copy=True)


def by_path(
    value: Any, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from by_path(item, (*path, key))


def collect_state(
    workers: Sequence[str], weights_only: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The whole model's weights, and the optimizers' state by parameter name.

    Shards are joined in order.

    They come a piece at a time, so that this process holds the state once, and the others no copy
    of theirs.
    """
    shards: dict[tuple[str, ...], list[Any]] = {}
    for worker in workers:
        for path, shape, dtype in rpc.rpc_sync(worker, own_outline):
            if path[0] == "MODEL_STATE" or not weights_only:
                shards.setdefault(path, []).append((worker, shape, dtype))
    state: dict[str, Any] = {"MODEL_STATE": {}, "OPTIMIZER_STATE": {}}
    for path, held in shards.items():
        place = functools.reduce(lambda outer, key: outer.setdefault(key, {}), path[:-1], state)
        place[path[-1]] = fetch(path, held)
    weights, states = state.values()
    return weights, {name: {} for name in weights} | states


def fetch(path: tuple[str, ...], held: list[Any]) -> torch.Tensor:
    worker, shape, dtype = held[0]
    if not shape:
        return rpc.rpc_sync(worker, own_rows, args=(path, ...))
    lengths = [shape[0] for _, shape, _ in held]
    whole = torch.empty(sum(lengths), *shape[1:], dtype=dtype)
    for (worker, _, _), shard in zip(held, whole.split(lengths), strict=True):
        start = 0
        for piece in pieces(shard, like=shard):
            piece.copy_(
                rpc.rpc_sync(worker, own_rows, args=(path, slice(start, start + len(piece))))
            )
            start += len(piece)
            feed_watchdog()
    return whole
