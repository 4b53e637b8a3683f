"""The order in which an epoch visits the training samples."""

import torch

from ..runtime import UsageError


def require_a_full_batch(samples: int, global_batch: int) -> None:
    if global_batch > samples:
        raise UsageError(
            f"the global batch is {global_batch}, but there are only {samples} training samples. "
            "Use a smaller batch, or fewer processes."
        )


def shuffled_batches(
    samples: int,
    global_batch: int,
    seed: int,
    epoch: int,
    start: int = 0,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sample numbers, a row for each step, leaving out the first `start` and the tail that fills no
    row.

    The order depends on the seed and the epoch alone. So every rank works out the same table
    without talking, and sharing out its columns gives the same steps at any world size.
    """
    require_a_full_batch(samples, global_batch)
    generator = torch.Generator().manual_seed(hash((seed, epoch)) % 2**63)
    if weights is None:
        order = torch.randperm(samples, generator=generator)
    else:
        # Not torch.multinomial, which stops at 2**24 samples.
        ends = weights.cumsum(0)
        points = torch.rand(samples, dtype=ends.dtype, generator=generator) * ends[-1]
        # The loader takes each number modulo the length, but seeds augmentation with all of it. So
        # a sample that is drawn twice is augmented in two ways.
        order = torch.searchsorted(ends[:-1], points, right=True) + samples * torch.arange(samples)
    steps = len(order[start:]) // global_batch
    return order[start:][: steps * global_batch].view(steps, global_batch)
