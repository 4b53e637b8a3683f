"""Build batches from an ordinary Dataset, so that its random augmentation repeats."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from ..runtime import UsageError


def torch_state() -> bytes:
    return torch.default_generator.get_state().numpy().tobytes()


# To see whether a Dataset draws from NumPy. The usual generator's state is far slower to read.
NUMPY_STAND_IN = np.random.PCG64()
# For each library's global generator: how to seed it, and how to read its state.
GENERATORS: dict[str, tuple[Callable[[int], Any], Callable[[], Any]]] = {
    "torch": (torch.default_generator.manual_seed, torch_state),
    "numpy": (np.random.seed, lambda: NUMPY_STAND_IN.state),
    "python": (random.seed, random.getstate),
}


class SampleBySample(Dataset):
    """Indexed by a list of sample numbers, it gives their batch.

    Each sample is seeded by its number and the epoch, so augmentation does not depend on the world
    size, the workers or where a run resumed. Seeding costs more than fetching a small sample, so it
    is done only for the generators that the Dataset turns out to draw from.
    """

    def __init__(
        self, dataset: Any, seed: int, epoch: int, collate: Callable | None = None
    ) -> None:
        self.dataset = dataset
        self.seed = seed
        self.epoch = epoch
        self.collate = collate or default_collate
        self.in_use: list[str] = []

    def __getitem__(self, indices: list[int]) -> Any:
        torch_before = torch.get_rng_state()
        try:
            batch, drawn = self.watched_batch(indices)
            while drawn:  # That batch drew unseeded numbers, so it is made again.
                self.in_use += drawn
                batch, drawn = self.watched_batch(indices)
            return batch
        except UsageError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.
        finally:
            if "torch" in self.in_use:  # Dropout draws from it too.
                torch.set_rng_state(torch_before)

    def watched_batch(self, indices: list[int]) -> tuple[Any, list[str]]:
        """With the generators that it drew from, and that are not yet seeded."""
        readers = {name: read for name, (_, read) in GENERATORS.items() if name not in self.in_use}
        before = {name: read() for name, read in readers.items()}
        usual = np.random.get_bit_generator()
        if "numpy" in readers:
            np.random.set_bit_generator(NUMPY_STAND_IN)
        try:
            batch = self.collate(self.samples(indices))
        finally:
            np.random.set_bit_generator(usual)
        return batch, [name for name, read in readers.items() if read() != before[name]]

    def samples(self, numbers: list[int]) -> Any:
        # A number past the length is a repeat: see shuffle.
        dataset = self.dataset
        length = len(dataset)
        if not self.in_use:
            indices = [number % length for number in numbers]
            fetch_all = getattr(dataset, "__getitems__", None)
            return fetch_all(indices) if fetch_all else [dataset[index] for index in indices]
        samples = []
        for number in numbers:
            for name in self.in_use:
                GENERATORS[name][0](hash((self.seed, self.epoch, number)) % 2**32)
            samples.append(dataset[number % length])
        return samples
