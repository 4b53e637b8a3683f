"""The Data that a task hands to the lessons."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ..reporting.metrics import plain_row
from ..runtime import UsageError
from .fingerprint import fingerprint
from .loading import Batch, load_batches
from .shuffle import require_a_full_batch, shuffled_batches
from .sources import checksums_by_split
from .task_results import add_up, join_samples


class Data:
    """Two map-style Datasets, and optionally:

    `collate` makes a batch from a list of samples. `facts` are plain values for run.json, from
    which the model is built. `weights` has a number for each training sample: an epoch then draws
    by them, with replacement.
    """

    collate: Callable | None = None
    weights: torch.Tensor | None = None

    def __init__(
        self,
        train: Any,
        test: Any,
        collate: Callable | None = None,
        facts: dict[str, Any] | None = None,
        weights: Any = None,
    ) -> None:
        self.train = map_style(train, "train")
        self.test = map_style(test, "test")
        self.collate = collate
        self.facts = facts or {}
        if weights is not None:
            self.weights = weights = torch.as_tensor(weights, dtype=torch.float64)
            if weights.shape != (len(train),) or not (
                weights.min() >= 0 and 0 < weights.sum() < torch.inf
            ):
                raise UsageError(
                    f"Data's weights have shape {list(weights.shape)}. Give one for each of the "
                    f"{len(train)} training samples: finite, none below 0, and not all 0."
                )

    def shuffled_batches(
        self, global_batch: int, seed: int, epoch: int, start: int = 0
    ) -> torch.Tensor:
        """Numbers of training samples, a row for each step. Every rank works out the same table."""
        return shuffled_batches(len(self.train), global_batch, seed, epoch, start, self.weights)

    def load(
        self,
        dataset: Any,
        rows: Iterable[torch.Tensor],
        device: torch.device,
        args: Namespace,
        epoch: int = 0,
    ) -> Iterator[tuple[Batch, int]]:
        """For each row of sample numbers, the batch on the device, and how many samples it has."""
        rows = [row for row in rows if row.numel()]
        batches = load_batches(dataset, rows, device, args, epoch, self.collate)
        return zip(batches, map(torch.numel, rows), strict=True)

    def first_batch(
        self, global_batch: int, parts: int, device: torch.device, args: Namespace
    ) -> Batch:
        """One of the `parts` into which ranks and micro-batches divide a step."""
        require_a_full_batch(len(self.train), global_batch)
        row = torch.arange(global_batch // parts)
        (batch,) = load_batches(
            self.train, [row], device, args, collate=self.collate or default_collate
        )
        return batch

    @torch.no_grad()
    def try_scoring(
        self, task: Any, model: torch.nn.Module, device: torch.device, args: Namespace
    ) -> dict[str, Any]:
        """Score one held-out batch, so that a bug in `totals` or `scores` shows early."""

        def score(samples: torch.Tensor) -> dict[str, Any]:
            batches = self.load(self.test, samples.split(args.batch_size), device, args)
            totals = add_up(task.totals(model, batch) for batch, _ in batches)
            return task.scores(join_samples(totals, len(samples)), len(samples))

        samples = torch.arange(len(self.test))
        model.eval()
        with torch.random.fork_rng(devices=[]):
            # Rows of samples would add up in silence, if every batch happened to be as long.
            first = samples[: args.batch_size]
            batches = self.load(self.test, [first, first[1:]], device, args)
            add_up(task.totals(model, batch) for batch, _ in batches)
            try:
                scores = score(
                    samples[:: max(1, len(samples) // args.batch_size)][: args.batch_size]
                )
            except (ArithmeticError, ValueError):
                scores = None  # A score may need more than a batch, such as a sample of each class.
            scores = scores or score(samples)
        plain_row(scores)
        return scores

    def fingerprints(self, args: Namespace) -> dict[str, Any]:
        """Call on every rank, once --out is claimed."""
        checksums = checksums_by_split(args)
        train = fingerprint(self.train, args, self.weights) | {"checksums": checksums["train"]}
        test = fingerprint(self.test, args) | {"checksums": checksums["test"]}
        return {"train": train, "test": test}


def map_style(dataset: Any, name: str) -> Any:
    if isinstance(dataset, DataLoader):
        raise UsageError(
            f"Data's {name} is a DataLoader. Give its .dataset, and its collate_fn as collate."
        )
    if isinstance(dataset, IterableDataset) or not all(
        hasattr(dataset, m) for m in ("__len__", "__getitem__")
    ):
        raise UsageError(
            f"Data's {name} is an IterableDataset or another stream, which cannot be shared out "
            "or resumed exactly. Give a map-style Dataset, with __len__ and __getitem__. For "
            "shards that are larger than memory, start from recipes/stream.py."
        )
    if len(dataset) == 0:
        raise UsageError(f"Data's {name} has no samples. Give it some.")
    return dataset
