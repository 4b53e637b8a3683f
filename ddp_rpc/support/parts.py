"""The part of a model that one worker owns, with an optimizer whose state can be saved.

DistributedOptimizer has no state_dict, and would apply each trainer's gradient by itself. So every
worker keeps an ordinary optimizer in its Part, and DistributedOptimizer is given a stand-in for it.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import rpc

from .files import on_cpu
from .rpc_job import published

# It warns that a stand-in holds the GIL while it steps. Here there is only one step at a time.
logging.getLogger("torch.distributed.optim.optimizer").setLevel(logging.ERROR)


class Part:
    """`prefix` is the module's name in the whole model. `trainers` is how many send it gradients."""

    def __init__(
        self, prefix: str, module: torch.nn.Module, optimizer: torch.optim.Optimizer, trainers: int = 1
    ):
        self.prefix, self.module, self.optimizer, self.trainers = f"{prefix}.", module, optimizer, trainers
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

    def load(self, snapshot: dict[str, Any], rows: slice = slice(None)) -> None:
        """Take this part's share of a snapshot: all of each tensor, or some `rows` of it."""

        def share(tensors: dict[str, Any]) -> dict[str, Any]:
            return {name: (t[rows] if t.dim() else t).clone() for name, t in tensors.items()}

        weights = {n: w for n, w in snapshot["MODEL_STATE"].items() if n.startswith(self.prefix)}
        self.module.load_state_dict({n.removeprefix(self.prefix): w for n, w in share(weights).items()})
        states = {i: share(snapshot["OPTIMIZER_STATE"][name]) for i, name in enumerate(self.parameters)}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})


class StandIn:
    """DistributedOptimizer makes one on each owner, and calls `step` under a lock with `.grad` filled in."""

    def __init__(self, _parameters: list[torch.Tensor], trainer: int = 0) -> None:
        self.trainer = trainer

    def step(self) -> None:
        published().contribute(self.trainer)


def own_module() -> torch.nn.Module:
    return published().module


def own_state() -> tuple[dict[str, Any], dict[str, Any]]:
    part: Part = published()
    states = {name: dict(part.optimizer.state[parameter]) for name, parameter in part.parameters.items()}
    return on_cpu(part.module.state_dict(prefix=part.prefix)), on_cpu(states)


def collect_state(workers: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The whole model's weights, and the optimizers' state by parameter name. Shards are joined in order."""
    weights, states = zip(*(rpc.rpc_sync(worker, own_state) for worker in workers), strict=True)
    return join(weights), join(states)


def join(pieces: Sequence[Any]) -> Any:
    if isinstance(pieces[0], dict):
        names = dict.fromkeys(name for piece in pieces for name in piece)
        return {name: join([piece[name] for piece in pieces if name in piece]) for name in names}
    return torch.cat(list(pieces)) if len(pieces) > 1 and pieces[0].dim() else pieces[0]
