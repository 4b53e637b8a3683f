"""The part of a model that one worker owns, with an optimizer whose state can be saved.

DistributedOptimizer has no state_dict, and would apply each trainer's gradient by itself. So every
worker keeps an ordinary optimizer in its Part, and DistributedOptimizer is given a proxy for it.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import rpc

from ..runtime import on_cpu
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


def own_state() -> dict[str, Any]:
    return on_cpu(published().state())


def joined(shards: list[Any]) -> Any:
    """Merge dicts by key, and tensors by row. A count of steps is the same in every shard."""
    first = shards[0]
    if isinstance(first, dict):
        keys = dict.fromkeys(key for shard in shards for key in shard)
        return {key: joined([shard[key] for shard in shards if key in shard]) for key in keys}
    return torch.cat(shards) if len(shards) > 1 and first.dim() else first


def collect_state(workers: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The whole model's weights, and the optimizers' state by parameter name."""
    state = joined([rpc.rpc_sync(worker, own_state) for worker in workers])
    return state["MODEL_STATE"], state["OPTIMIZER_STATE"]
