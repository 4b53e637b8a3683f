"""The order in which an epoch visits the training samples."""

import torch

from .errors import UsageError


def require_a_full_batch(samples: int, global_batch: int) -> None:
    if global_batch > samples:
        raise UsageError(
            f"the global batch is {global_batch}, but there are only {samples} training samples. "
            "Use a smaller batch, or fewer processes."
        )


def shuffled_batches(samples: int, global_batch: int, seed: int, epoch: int, start: int = 0) -> torch.Tensor:
    """Sample numbers, a row for each step, leaving out the first `start` and the tail that fills no row.

    The order depends on the seed and the epoch alone. So every rank works out the same table without
    talking, and sharing out its columns gives the same steps at any world size.
    """
    require_a_full_batch(samples, global_batch)
    generator = torch.Generator().manual_seed(hash((seed, epoch)) % 2**63)
    order = torch.randperm(samples, generator=generator)[start:]
    steps = len(order) // global_batch
    return order[: steps * global_batch].view(steps, global_batch)
