"""Build batches from an ordinary Dataset, so that its random augmentation repeats."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from .errors import UsageError


class Generator(NamedTuple):
    seed: Callable[[int], Any]
    state: Callable[[], Any]
    restore: Callable[[Any], Any]
    equal: Callable[[Any, Any], bool]


GENERATORS = [
    Generator(torch.default_generator.manual_seed, torch.get_rng_state, torch.set_rng_state, torch.equal),
    Generator(random.seed, random.getstate, random.setstate, tuple.__eq__),
    Generator(
        np.random.seed,
        np.random.get_state,
        np.random.set_state,
        lambda a, b: a[2:] == b[2:] and a[1].tobytes() == b[1].tobytes(),
    ),
]


class SampleBySample(Dataset):
    """Indexed by a list of sample numbers, it gives their batch.

    Each sample is seeded by its number and the epoch, so augmentation does not depend on the world size, the
    workers or where a run resumed. Seeding costs more than fetching a small sample, so it is done only for
    the generators that the Dataset turns out to draw from.
    """

    def __init__(self, dataset: Any, seed: int, epoch: int, collate: Callable | None = None) -> None:
        self.dataset, self.seed, self.epoch, self.collate = dataset, seed, epoch, collate or default_collate
        self.in_use: list[int] = []

    def __getitem__(self, indices: list[int]) -> Any:
        before = [generator.state() for generator in GENERATORS]
        try:
            while True:
                batch = self.collate(self.samples(indices))
                others = ((i, generator) for i, generator in enumerate(GENERATORS) if i not in self.in_use)
                if not (drawn := [i for i, other in others if not other.equal(other.state(), before[i])]):
                    return batch
                self.in_use += drawn  # That batch drew unseeded numbers, so it is made again.
        except UsageError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.
        finally:
            for i in self.in_use:  # Dropout draws from these too.
                GENERATORS[i].restore(before[i])

    def samples(self, numbers: list[int]) -> Any:
        dataset, length = self.dataset, len(self.dataset)  # A number past the length is a repeat: see shuffle.
        if not self.in_use:
            indices, fetch_all = [number % length for number in numbers], getattr(dataset, "__getitems__", None)
            return fetch_all(indices) if fetch_all else [dataset[index] for index in indices]
        samples = []
        for number in numbers:
            for i in self.in_use:
                GENERATORS[i].seed(hash((self.seed, self.epoch, number)) % 2**32)
            samples.append(dataset[number % length])
        return samples
