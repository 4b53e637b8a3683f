"""The norm of a gradient whose parts are sharded or replicated in different ways."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist


def norm_over_all_ranks(weights: Iterable[Any]) -> torch.Tensor:
    """Call on every rank.

    It takes one all-reduce, where PyTorch's own would take one for each weight.
    """
    weights = list(weights)
    squares = []
    for grad in (weight.grad for weight in weights if weight.grad is not None):
        assert not any(placement.is_partial() for placement in grad.placements)
        dimensions = zip(grad.device_mesh.shape, grad.placements, strict=True)
        copies = math.prod(size for size, placement in dimensions if placement.is_replicate())
        squares.append(torch.linalg.vector_norm(grad.to_local()) ** 2 / copies)
    if not squares:  # Every weight on this rank is frozen.
        squares.append(torch.zeros((), device=weights[0].device))
    total = torch.stack(squares).sum()
    dist.all_reduce(total)
    return total.sqrt()
