"""An all-to-all that gradients flow back through. Lessons 5 and 6 both rest on it."""

from typing import Any

import torch
import torch.distributed as dist


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Any
    ) -> torch.Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        # Each row's gradient goes to the rank that the row came from.
        return AllToAll.apply(gradient, *ctx.way_back), None, None, None


def all_to_all(
    rows: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
) -> torch.Tensor:
    """Send the first `sent[0]` rows to the group's rank 0, the next `sent[1]` to rank 1, and so on.

    Returns the `received[i]` rows from each rank i, in order of ranks. Any number may be 0.
    """
    return AllToAll.apply(rows, sent, received, group)
