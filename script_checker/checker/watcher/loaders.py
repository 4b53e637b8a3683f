"""Record each DataLoader's passes, and the random numbers that its Dataset draws."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DistributedSampler, get_worker_info
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from . import generators, hashes, journal
from .wrapping import wrap

passes = itertools.count()
is_fetching = False
# The newest batch, until a model is called: the pass that it belongs to, and its samples.
newest: tuple[dict[str, Any] | None, list[str]] | None = None


def name_of(dataset: Any) -> str:
    """The same in a rank and in its workers."""
    return f"{type(dataset).__name__} of {length(dataset)}"


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def start_pass(original: Callable[..., Any], loader: DataLoader) -> Any:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    surplus = None
    if isinstance(sampler, DistributedSampler):
        surplus = sampler.total_size - (length(sampler.dataset) or 0)
    iterator = original(loader)
    iterator.checker_pass = {
        "dataset": name_of(loader.dataset),
        "number": next(passes),
        "batches": length(loader),
        "surplus": surplus,  # The samples that a DistributedSampler repeats, or if negative, drops.
        "where": journal.user_line(),
    }
    return iterator


def next_batch(original: Callable[..., Any], iterator: _BaseDataLoaderIter) -> Any:
    global newest
    batch = original(iterator)
    with torch._C.DisableTorchFunction():
        newest = (getattr(iterator, "checker_pass", None), hashes.samples(batch))
    return batch


class SameAugmentation:
    """Every sample gets the same random numbers, so it looks the same wherever it is fetched."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        generators.seed_all(0)
        return self.dataset[index]


def fetching(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    global is_fetching
    is_fetching = True
    try:
        return original(fetcher, indices)
    finally:
        is_fetching = False


def fetch(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    dataset = fetcher.dataset
    states = generators.get_states()
    before = generators.checksums(dataset)
    batch = original(fetcher, indices)
    drawn = generators.drawn_since(before, dataset)
    drawn.pop(
        "GPU", None
    )  # A Dataset's torch.manual_seed sets that too, but nothing draws from it.
    if not drawn:
        return batch
    worker = get_worker_info()
    journal.record(
        "augmentation",
        dataset=name_of(dataset),
        worker=worker.id if worker else None,
        drawn=drawn,
        where=definition_of(dataset) or journal.user_line(),
    )
    if journal.settings.without_noise:
        fetcher.dataset = SameAugmentation(dataset)
        batch = original(fetcher, indices)
        fetcher.dataset = dataset
        generators.set_states(states)
    return batch


def definition_of(dataset: Any) -> str | None:
    code = getattr(type(dataset).__getitem__, "__code__", None)
    if code and (path := journal.users_file(code.co_filename)):
        return f"{path}:{code.co_firstlineno}"
    return None


def install() -> None:
    wrap(DataLoader, "__iter__", start_pass)
    wrap(_BaseDataLoaderIter, "__next__", next_batch)
    wrap(_MapDatasetFetcher, "fetch", fetch)
    wrap(_MapDatasetFetcher, "fetch", fetching)
    wrap(_IterableDatasetFetcher, "fetch", fetching)
