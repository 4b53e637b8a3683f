"""A large sparse table under a small dense head: in one process, or over servers and trainers."""

from argparse import Namespace
from typing import Any

import torch
from torch import nn


def shard_rows(table_rows: int, servers: int) -> list[slice]:
    """Each server holds one run of rows. Hashing spreads the load evenly over them."""
    return [
        slice(table_rows * i // servers, table_rows * (i + 1) // servers) for i in range(servers)
    ]


def build_table(rows: int, args: Namespace) -> nn.EmbeddingBag:
    # Zeros: a feature that training never saw adds nothing, and every sharding starts the same.
    zeros = torch.zeros(rows, args.embedding_dim)
    # sparse=True: a gradient holds only the rows that the batch used.
    return nn.EmbeddingBag.from_pretrained(
        zeros, freeze=False, mode="sum", sparse=True, include_last_offset=True
    )


def build_head(classes: int, args: Namespace) -> nn.Module:
    torch.manual_seed(args.seed)
    return nn.Sequential(nn.Dropout(args.dropout), nn.Linear(args.embedding_dim, classes))


def classify(head: nn.Module, sums: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    # The square root keeps long and short rows on the same scale.
    scaled = sums / offsets.diff().sqrt().unsqueeze(1)
    return head(scaled.to(next(head.parameters()).device))


class LocalModel(nn.Module):
    """The whole model in one process. checkpoint.pt is its state_dict."""

    def __init__(self, classes: int, args: Namespace) -> None:
        super().__init__()
        self.table = build_table(args.table_rows, args)
        self.head = build_head(classes, args)

    def forward(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return classify(self.head, self.table(ids, offsets), offsets)


class HybridModel(nn.Module):
    """`shards` are RemoteModules, one on each server.

    `head` is local, and wrapped in DDP for training.
    """

    def __init__(self, shards: list[Any], table_rows: int, head: nn.Module) -> None:
        super().__init__()
        self.shards = shards
        self.rows = shard_rows(table_rows, len(shards))
        self.head = head

    def forward(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        lookups = []
        for shard, rows in zip(self.shards, self.rows, strict=True):
            held = (ids >= rows.start) & (ids < rows.stop)
            held_before = torch.cat([offsets.new_zeros(1), held.cumsum(0)])
            # Ask every server before waiting for any. Each sums the rows that it holds.
            lookups.append(shard.forward_async(ids[held] - rows.start, held_before[offsets]))
        sums = torch.stack([lookup.wait() for lookup in lookups]).sum(0)
        return classify(self.head, sums, offsets)
