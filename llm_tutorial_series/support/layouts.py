"""How the ranks are arranged, and which arrangements can work."""

import math
from argparse import Namespace
from typing import Any, NamedTuple

import torch.distributed as dist

from .errors import UsageError

FLAGS = ("replicas", "tp", "pp", "microbatches", "accumulate")


class Layout(NamedTuple):
    """Ranks are numbered in the order stage, replica, shard, tensor slice: the last changes fastest."""

    world_size: int
    replicas: int
    tp: int
    pp: int
    microbatches: int
    accumulate: int

    @property
    def shares(self) -> int:
        """Into how many a batch is split. The ranks of one pipeline, or one layer, all get the same rows."""
        return self.world_size // (self.tp * self.pp)

    @property
    def shards(self) -> int:
        return self.shares // self.replicas

    def share(self) -> int:
        return dist.get_rank() // self.tp % self.shares

    def rows(self, args: Namespace) -> int:
        """In each of a rank's --accumulate pieces."""
        return (
            -(-args.global_batch_size // (self.shares * self.accumulate * self.microbatches))
            * self.microbatches
        )

    def __str__(self) -> str:
        sides = {"stages": self.pp, "replicas": self.replicas, "shards": self.shards, "tensor slices": self.tp}
        return " x ".join(f"{size} {name}" for name, size in sides.items() if size > 1) or "one process"


def obstacle(layout: Layout, shape: dict[str, Any], args: Namespace) -> str | None:
    world_size, replicas, tp, pp, microbatches, accumulate = layout
    if world_size % (replicas * tp * pp):
        sides = " x ".join(
            f"--{name} {getattr(layout, name)}" for name in FLAGS[:3] if getattr(layout, name) > 1
        )
        return f"{sides} does not divide the world size, {world_size}"
    for what, size in {
        f"the model's {shape['num_key_value_heads']} key-value heads": shape["num_key_value_heads"],
        f"the model's intermediate size, {shape['intermediate_size']}": shape["intermediate_size"],
        f"--seq_len {args.seq_len}": args.seq_len,
    }.items():
        if size % tp:
            return f"--tp {tp} does not divide {what}"
    if pp > shape["num_hidden_layers"]:
        return f"--pp {pp} is more than the model's {shape['num_hidden_layers']} layers"
    if microbatches < pp:
        return f"--microbatches {microbatches} cannot fill {pp} stages"
    if args.global_batch_size < (pieces := layout.shares * microbatches * accumulate):
        return f"--global_batch_size {args.global_batch_size} has no row for each of a step's {pieces} pieces"
    return None


def choose_layout(shape: dict[str, Any], world_size: int, args: Namespace) -> Layout:
    """The one that the flags ask for. If it cannot work, the error names the nearest that can."""
    asked = Layout(world_size, *(getattr(args, name, 1) for name in FLAGS))
    if not (problem := obstacle(asked, shape, args)):
        return asked
    divisors = [n for n in range(1, world_size + 1) if world_size % n == 0]
    tps, pps = (divisors if hasattr(args, name) else [1] for name in ("tp", "pp"))
    working = set()
    for tp, pp in ((tp, pp) for tp in tps for pp in pps if world_size % (tp * pp) == 0):
        shares = world_size // (tp * pp)
        microbatches = max(pp, min(asked.microbatches, args.global_batch_size // shares))
        accumulate = max(1, min(asked.accumulate, args.global_batch_size // (shares * microbatches)))
        layout = Layout(world_size, math.gcd(asked.replicas, shares), tp, pp, microbatches, accumulate)
        working |= set() if obstacle(layout, shape, args) else {layout}

    def distance(layout: Layout) -> tuple[float, Layout]:
        return sum(abs(math.log(ours / theirs)) for ours, theirs in zip(layout, asked, strict=True)), layout

    def changes(layout: Layout) -> str:
        return " ".join(f"--{n} {getattr(layout, n)}" for n in FLAGS if getattr(layout, n) != getattr(asked, n))

    nearest = ", or ".join(map(changes, sorted(working, key=distance)[:3]))
    raise UsageError(
        f"{problem}. Use {nearest or f'--global_batch_size {world_size} or more, or fewer ranks'}."
    )
