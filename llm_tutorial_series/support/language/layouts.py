"""How the ranks are arranged, and which arrangements can work."""

import itertools
import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from ..runtime import UsageError

FLAGS = ("replicas", "tp", "pp", "microbatches", "accumulate")


class Dimension(NamedTuple):
    """A lesson's own way to split the work, among neighbouring ranks of those that FSDP uses."""

    flag: str = ""
    size: int = 1
    parts: str = ""  # What it splits the work into, in words.
    # From the model's shape and the flags: the numbers that the size must divide, by their names.
    must_divide: Callable[[dict[str, Any], Namespace], dict[str, int]] = lambda _shape, _args: {}
    splits_sequences: bool = False  # Otherwise each of its ranks has rows of its own.


class Layout(NamedTuple):
    """Ranks are numbered by stage, replica, shard and tensor slice. The last changes fastest."""

    world_size: int
    replicas: int = 1
    tp: int = 1
    pp: int = 1
    microbatches: int = 1
    accumulate: int = 1
    fsdp: bool = True  # False for a plain model in one process.
    pipeline_schedule: str | None = None  # None without a pipeline.
    extra: Dimension = Dimension()

    @property
    def sizes(self) -> dict[str, int]:
        """By their flags. Their product must divide the world size."""
        sizes = {"replicas": self.replicas, "tp": self.tp, "pp": self.pp}
        return sizes | {self.extra.flag: self.extra.size}

    @property
    def sequence_parts(self) -> int:
        return self.extra.size if self.extra.splits_sequences else 1

    @property
    def data_parallel_size(self) -> int:
        """How many parts a batch is split into. The ranks of one model all get the same part."""
        return self.world_size // (self.tp * self.pp * self.sequence_parts)

    @property
    def shards(self) -> int:
        return self.data_parallel_size * self.sequence_parts // self.replicas

    def data_parallel_rank(self) -> int:
        return dist.get_rank() // (self.tp * self.sequence_parts) % self.data_parallel_size

    def rows(self, args: Namespace) -> int:
        """The sequences in each of a rank's --accumulate passes."""
        parts = self.data_parallel_size * self.accumulate * self.microbatches
        return math.ceil(args.global_batch_size / parts) * self.microbatches

    def __str__(self) -> str:
        sizes = {
            "stages": self.pp,
            "replicas": self.replicas,
            "shards": self.shards,
            "tensor slices": self.tp,
        }
        grid = " x ".join(f"{n} {name}" for name, n in sizes.items() if n > 1) or "one process"
        return f"{grid}, with {self.extra.size} {self.extra.parts}" if self.extra.size > 1 else grid


def stage_layers(layers: int, stages: int, head_cost: float) -> list[range]:
    """Each stage's layers, so that the slowest stage has the least work.

    The last stage also computes the head, which costs as much as `head_cost` layers.
    """
    if stages == 1:
        return [range(layers)]

    def slowest(before_last: int) -> float:
        return max(math.ceil(before_last / (stages - 1)), layers - before_last + head_cost)

    before_last = min(range(stages - 1, layers), key=slowest)
    starts = [before_last * stage // (stages - 1) for stage in range(stages)]
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, layers])]


def why_impossible(layout: Layout, shape: dict[str, Any], args: Namespace) -> str | None:
    sizes = layout.sizes
    if layout.world_size % math.prod(sizes.values()):
        flags = " x ".join(f"--{name} {size}" for name, size in sizes.items() if size > 1)
        return f"{flags} does not divide the world size, {layout.world_size}"

    heads = shape["num_key_value_heads"]
    width = shape["intermediate_size"]
    split_by_tp = {
        f"the model's {heads} key-value heads": heads,
        f"the model's intermediate size, {width}": width,
        f"--seq_len {args.seq_len}": args.seq_len,
    }
    for what, size in split_by_tp.items():
        if size % layout.tp:
            return f"--tp {layout.tp} does not divide {what}"
    for what, size in layout.extra.must_divide(shape, args).items():
        if size % layout.extra.size:
            return f"--{layout.extra.flag} {layout.extra.size} does not divide {what}"

    if layout.pp > shape["num_hidden_layers"]:
        return f"--pp {layout.pp} is more than the model's {shape['num_hidden_layers']} layers"
    if layout.microbatches < layout.pp:
        return f"--microbatches {layout.microbatches} cannot fill {layout.pp} stages"
    parts = layout.data_parallel_size * layout.microbatches * layout.accumulate
    if args.global_batch_size < parts:
        return (
            f"--global_batch_size {args.global_batch_size} has no row for some of a step's "
            f"{parts} micro-batches"
        )
    return None


def alternatives(asked: Layout, args: Namespace) -> Iterator[Layout]:
    """Layouts of the same ranks that this lesson's flags can ask for."""
    divisors = [n for n in range(1, asked.world_size + 1) if asked.world_size % n == 0]
    tp_sizes = divisors if "tp" in args else [1]
    pp_sizes = divisors if "pp" in args else [1]
    extra_sizes = divisors if asked.extra.flag else [1]
    for tp, pp, extra_size in itertools.product(tp_sizes, pp_sizes, extra_sizes):
        ranks_left, left_over = divmod(asked.world_size, tp * pp * extra_size)
        if left_over:
            continue
        layout = asked._replace(tp=tp, pp=pp, extra=asked.extra._replace(size=extra_size))
        rows = args.global_batch_size // layout.data_parallel_size
        microbatches = max(pp, min(asked.microbatches, rows))
        yield layout._replace(
            replicas=math.gcd(asked.replicas, ranks_left),
            microbatches=microbatches,
            accumulate=max(1, min(asked.accumulate, rows // microbatches)),
        )


def check_layout(asked: Layout, shape: dict[str, Any], args: Namespace) -> None:
    """Refuse a layout that cannot work, and name the nearest ones that can."""
    problem = why_impossible(asked, shape, args)
    if not problem:
        return

    def flags(layout: Layout) -> dict[str, int]:
        return layout.sizes | {name: getattr(layout, name) for name in FLAGS}

    def distance(layout: Layout) -> float:
        return sum(abs(math.log(size / flags(asked)[name])) for name, size in flags(layout).items())

    def changes(layout: Layout) -> str:
        changed = {name: size for name, size in flags(layout).items() if size != flags(asked)[name]}
        return " ".join(f"--{name} {size}" for name, size in changed.items())

    possible = [each for each in alternatives(asked, args) if not why_impossible(each, shape, args)]
    nearest = sorted(sorted(possible), key=distance)[:3]
    if nearest:
        raise UsageError(f"{problem}. Use {', or '.join(map(changes, nearest))}.")
    raise UsageError(
        f"{problem}. Use --global_batch_size {asked.world_size} or more, or fewer ranks."
    )
