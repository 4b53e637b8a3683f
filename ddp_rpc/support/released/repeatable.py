"""Now progress.py and resuming.py."""

import torch

from .progress import seed_from  # noqa: F401
from .resuming import throwaway_step


def settle_buckets(model: torch.nn.Module, inputs: torch.Tensor) -> None:
    with throwaway_step(model):
        model(inputs).sum().mul(0).backward()
