"""Compare the gradients of several ranks with those of one process.

The ranks write their weights and gradients at the first few steps. The one process takes over those
weights after each step, so that neither its start nor rounding can set the two apart.
"""

import math
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from ..settings import COMPARED_STEPS
from . import hashes, journal


def offsets_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Where this rank's part starts in the whole tensor."""
    if isinstance(tensor, DTensor):
        return tuple(tensor.__create_chunk_list__()[0].offsets)
    return (0,) * tensor.dim()


def directory() -> Path:
    return Path(journal.settings.scratch, "reference")


def write(kind: str, step: int, tensors: dict[str, torch.Tensor]) -> None:
    parts = {
        name: (tuple(tensor.shape), offsets_of(tensor), hashes.local(tensor).clone())
        for name, tensor in tensors.items()
        if journal.rank == 0 or isinstance(tensor, DTensor)
    }
    torch.save(parts, directory() / f"{kind}-{step}-{journal.rank}")


def read(kind: str, step: int) -> dict[str, torch.Tensor]:
    """Whole tensors, joined from the ranks' parts."""
    whole: dict[str, torch.Tensor] = {}
    for path in sorted(directory().glob(f"{kind}-{step}-*")):
        for name, (shape, offsets, part) in torch.load(path, mmap=True).items():
            if name not in whole:
                whole[name] = part.new_zeros(shape)
            place = [slice(start, start + n) for start, n in zip(offsets, part.shape, strict=True)]
            whole[name][tuple(place)] = part
    return whole


def at_gradients(gradients: dict[str, torch.Tensor]) -> None:
    step = journal.step + 1
    if step in COMPARED_STEPS and journal.settings.gradients == "write":
        write("gradients", step, gradients)
    if step in COMPARED_STEPS and journal.settings.gradients == "compare":
        compare(step, read("gradients", step), gradients)


def compare(step: int, of_ranks: dict[str, torch.Tensor], own: dict[str, torch.Tensor]) -> None:
    """Record three norms for each weight: of both gradients, and of their difference."""
    norms = {}
    for name in sorted(of_ranks.keys() | own.keys()):
        mine = hashes.local(own[name]) if name in own else torch.zeros_like(of_ranks[name])
        theirs = of_ranks.get(name, torch.zeros_like(mine))
        difference = norm(theirs - mine) if theirs.shape == mine.shape else math.nan
        norms[name] = [norm(theirs), norm(mine), difference]
    journal.record("comparison", step=step, norms=norms)


def norm(tensor: torch.Tensor) -> float:
    return tensor.abs().double().norm().item()


def after_step(weights: dict[str, torch.Tensor]) -> None:
    if journal.step + 1 in COMPARED_STEPS and journal.settings.gradients == "write":
        write("weights", journal.step, weights)
    if journal.step + 1 in COMPARED_STEPS and journal.settings.gradients == "compare":
        of_ranks = read("weights", journal.step)
        shapes = {name: weight.shape for name, weight in weights.items()}
        if shapes != {name: weight.shape for name, weight in of_ranks.items()}:
            journal.halt("halted", passes=None)
        for name, weight in weights.items():
            hashes.local(weight).copy_(of_ranks[name])
