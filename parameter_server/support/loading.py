"""Fetch given batches of images and put them on the device."""

import functools
import random
import signal
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from .errors import UsageError
from .image_data import InMemory, normalise

Batch = tuple[torch.Tensor, torch.Tensor]


def load_batches(
    dataset: Any, batches: Iterable[torch.Tensor], device: torch.device, args: Namespace, epoch: int = 0
) -> Iterator[Batch]:
    """Yield (images, labels) for each row of sample numbers in `batches`."""
    rows = [row for row in batches if row.numel()]
    if isinstance(dataset, InMemory) or not args.workers:
        yield from (load_batch(dataset, row, device, args.seed, epoch) for row in rows)
        return
    numbers = (signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGUSR1", signal.SIGTERM))
    loader = DataLoader(
        SampleBySample(dataset, args.seed, epoch),
        batch_size=None,
        sampler=[row.tolist() for row in rows],
        num_workers=args.workers,
        pin_memory=can_pin(device),
        worker_init_fn=functools.partial(ignore, [n for n in numbers if callable(signal.getsignal(n))]),
        generator=torch.Generator(),  # Or the loader would draw from the stream that dropout uses.
    )
    for batch in loader:
        if isinstance(batch, UsageError):
            raise batch
        yield send(batch[0], device), send(batch[1], device)


def load_batch(dataset: Any, row: torch.Tensor, device: torch.device, seed: int, epoch: int) -> Batch:
    if isinstance(dataset, InMemory):
        pixels, labels = dataset.pixels.index_select(0, row), dataset.labels.index_select(0, row)
        return normalise(send(pixels, device)), send(labels, device)  # Bytes are a quarter of the traffic.
    batch = SampleBySample(dataset, seed, epoch)[row.tolist()]
    if isinstance(batch, UsageError):
        raise batch
    return send(batch[0], device), send(batch[1], device)


def can_pin(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps")


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, the copy overlaps with whatever the device is still computing."""
    return tensor.pin_memory().to(device, non_blocking=True) if can_pin(device) else tensor.to(device)


def ignore(signals: list[int], _worker: int) -> None:
    """Schedulers signal every process. A worker must outlive those that its rank handles itself."""
    for number in signals:
        signal.signal(number, signal.SIG_IGN)


class SampleBySample(Dataset):
    """Builds whole batches from an ordinary Dataset.

    Each sample is seeded by its number and the epoch, so that random augmentation does not depend on
    the world size, the number of workers or where a run resumed.
    """

    def __init__(self, dataset: Any, seed: int, epoch: int) -> None:
        self.dataset, self.seed, self.epoch = dataset, seed, epoch

    def __getitem__(self, indices: list[int]) -> Any:
        samples = []
        with torch.random.fork_rng(devices=[]):
            for index in indices:
                seed = hash((self.seed, self.epoch, index)) % 2**32
                for reseed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                    reseed(seed)
                try:
                    samples.append(self.dataset[index])
                except UsageError as error:
                    return error  # Raised in a worker, it would arrive wrapped in a traceback.
        return default_collate(samples)
