"""The same model without servers: each rank holds some of the table's rows on its device."""

from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from hybrid_model import build_head, build_table, shard_rows


def exchange(sent: torch.Tensor) -> torch.Tensor:
    """Row i goes to rank i, and row i of the result is from rank i."""
    received = torch.empty(sent.shape, dtype=sent.dtype, device=sent.device)
    dist.all_to_all_single(received, sent.contiguous())
    return received


class ReturnSums(torch.autograd.Function):
    """An all-to-all whose backward pass sends each gradient to the rank that its value is from."""

    @staticmethod
    def forward(ctx: Any, sums: torch.Tensor) -> torch.Tensor:
        return exchange(sums)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        # The mean over ranks, as DDP takes for the head.
        return exchange(gradient) / dist.get_world_size()


class ShardedModel(nn.Module):
    def __init__(self, classes: int, args: Namespace) -> None:
        super().__init__()
        shards = shard_rows(args.table_rows, dist.get_world_size())
        self.rows = shards[dist.get_rank()]
        self.starts = torch.tensor([rows.start for rows in shards])
        self.table = build_table(self.rows.stop - self.rows.start, args)
        self.head = build_head(classes, args)

    def look_up(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """Each bag's sum. All ranks must call this together, with as many bags."""
        ranks = len(self.starts)
        bags = len(offsets) - 1
        device = self.table.weight.device
        owners = torch.bucketize(ids, self.starts, right=True) - 1
        bag_of_each_id = torch.repeat_interleave(offsets.diff())
        places = owners * bags + bag_of_each_id  # A flat index into a (ranks, bags) table.
        # First how many ids of each bag an owner will get, so that it can make room. Then the ids.
        lengths = places.bincount(minlength=ranks * bags).view(ranks, bags)
        their_lengths = exchange(lengths.to(device))
        receive_sizes = their_lengths.sum(1).tolist()
        send_sizes = lengths.sum(1).tolist()
        wanted = torch.empty(sum(receive_sizes), dtype=ids.dtype, device=device)
        local_ids = ids - self.starts[owners]  # Row numbers within the owner's shard.
        by_owner = owners.argsort(stable=True)  # Stable, so that the bags stay in order.
        ids = local_ids[by_owner]
        dist.all_to_all_single(wanted, ids.to(device), receive_sizes, send_sizes)

        # Most ids recur in a batch. Fetching each row once makes the sparse gradient smaller.
        distinct, repeats = wanted.unique(return_inverse=True)
        rows = F.embedding(distinct, self.table.weight, sparse=True)
        ends = F.pad(their_lengths.flatten().cumsum(0), (1, 0))
        sums = F.embedding_bag(repeats, rows, ends, mode="sum", include_last_offset=True)
        # Each owner has summed only its own rows of a bag. Send those sums back, and add them.
        partial_sums = ReturnSums.apply(sums.view(ranks, bags, -1))
        return partial_sums.sum(0)
