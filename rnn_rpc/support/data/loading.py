"""Fetch given batches of any Dataset, and put them on the device."""

import copy
import dataclasses
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch.utils.data import TensorDataset

from ..runtime import UsageError, feed_watchdog
from ..runtime.workers import in_workers
from .seeded import SampleBySample

Batch = Any


def load_batches(
    dataset: Any,
    batches: Iterable[torch.Tensor],
    device: torch.device,
    args: Namespace,
    epoch: int = 0,
    collate: Callable | None = None,
) -> Iterator[Batch]:
    """Yield a batch for each row of sample numbers in `batches` that is not empty."""
    rows = [row for row in batches if row.numel()]
    if in_memory(dataset) and collate is None:
        yield from (load_batch(dataset, row, device, args.seed, epoch) for row in rows)
        return
    seeded = SampleBySample(dataset, args.seed, epoch, collate)
    lists = [row.tolist() for row in rows]
    loader: Iterable[Batch] = map(seeded.__getitem__, lists)
    if args.workers and not in_memory(dataset):
        loader = in_workers(seeded, lists, args.workers, can_pin(device), args.timeout)
    yield from (delivered(batch, device) for batch in loader)


def in_memory(dataset: Any) -> bool:
    """Whether one indexing operation fetches a whole batch.

    Not for a subclass, which may transform samples.
    """
    return type(dataset) is TensorDataset or "batch_on_device" in vars(type(dataset))


def load_batch(
    dataset: Any, row: torch.Tensor, device: torch.device, seed: int, epoch: int
) -> Batch:
    if not in_memory(dataset):
        return delivered(SampleBySample(dataset, seed, epoch)[row.tolist()], device)
    feed_watchdog()
    row = row % len(dataset)
    if isinstance(dataset, TensorDataset):
        return [send(tensor.index_select(0, row), device) for tensor in dataset.tensors]
    return dataset.batch_on_device(row, device)


def delivered(batch: Batch, device: torch.device) -> Batch:
    if isinstance(batch, UsageError):
        raise batch
    feed_watchdog()
    return batch if device.type == "cpu" else to_device(batch, device)


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return send(value, device)
    if callable(getattr(value, "to", None)):  # Such as a PackedSequence, or a tokenizer's output.
        return value.to(device)
    if isinstance(value, MutableMapping):
        moved = copy.copy(value)
        moved.update({key: to_device(item, device) for key, item in value.items()})
        return moved
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(to_device(item, device) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **to_device(vars(value), device))
    return value


def can_pin(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps")


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, the copy overlaps with whatever the device is still computing."""
    if can_pin(device) and tensor.device.type == "cpu" and tensor.layout == torch.strided:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
