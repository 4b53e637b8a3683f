"""A task's `Data`: read, loaded in batches that are the same at any world size, and recognised."""

import copy
import csv
import io
import itertools
import random
import re
import unicodedata
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from .reporting import one_line, plain_number
from .runtime import CPU, UsageError, as_usage_error, say, seed_cpu
from .saving import checksum_files, map_tensors
from .stopping import in_workers

# What our own readers have read, so that a resume can compare all of it: where it is from (a file,
# "train" or "test"), and its checksum, or else the files to take one of.
sources: list[tuple[Path | str, int | list[str]]] = []


@dataclass
class Data:
    """Two map-style Datasets, and optionally:

    `collate` makes a batch from a list of samples. `facts` are plain values for run.json, from
    which the model is built. `weights` has a number for each training sample: an epoch then draws
    by them, with replacement.
    """

    train: Any
    test: Any
    collate: Callable | None = None
    facts: Any = None
    weights: Any = None

    def __post_init__(self) -> None:
        self.facts = self.facts or {}
        for dataset in (self.train, self.test):
            is_map = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
            if not (is_map and len(dataset)):
                raise UsageError(
                    f"Data was given a {type(dataset).__name__} that is empty, or has no __len__ "
                    "and __getitem__. For a DataLoader, give its .dataset. An IterableDataset "
                    "cannot be shared out or resumed exactly: start from recipes/stream.py."
                )
        if self.weights is not None:
            self.weights = torch.as_tensor(self.weights, dtype=torch.float64)
            are_usable = self.weights.min() >= 0 and 0 < self.weights.sum() < torch.inf
            if not are_usable or self.weights.shape != (len(self.train),):
                raise UsageError(
                    f"Data needs a weight for each of the {len(self.train)} training samples: "
                    "finite, none below 0, and not all 0."
                )

    def shuffled_batches(self, size: int, seed: int, epoch: int, start: int = 0) -> torch.Tensor:
        return shuffled_batches(len(self.train), size, seed, epoch, start, self.weights)

    def load(
        self,
        dataset: Any,
        rows: Iterable[torch.Tensor],
        device: torch.device,
        args: Namespace,
        epoch: int = 0,
    ) -> Iterator[tuple[Any, int]]:
        """For each row of sample numbers, its batch on the device, and how many samples it has."""
        rows = [row for row in rows if len(row)]
        batches = Batches(dataset, self.collate, args.seed, epoch)
        loader: Iterable[Any] = map(batches.__getitem__, rows)
        if args.workers and not batches.in_memory:
            pin_memory = device.type not in ("cpu", "mps")
            loader = in_workers(batches, rows, args.workers, pin_memory, args.timeout)
        for batch, row in zip(loader, rows, strict=True):
            # A fetch in this process drops NumPy's spare normal number. So must one in a worker.
            set_bit_generator(get_bit_generator())
            yield to_device(batch, device), len(row)

    def first_batch(self, size: int, parts: int, device: torch.device, args: Namespace) -> Any:
        """One of the `parts` into which ranks and micro-batches divide a step, and its length."""
        require_a_full_batch(len(self.train), size)
        (batch,) = self.load(self.train, [torch.arange(size // parts)], device, args)
        return batch

    @torch.no_grad()
    def try_scoring(self, task: Any, model: Any, device: torch.device, args: Namespace) -> Any:
        """Score a few held-out samples, so that a bug in `totals` or `scores` shows at once."""

        def totals_of(rows: Iterable[torch.Tensor]) -> dict[str, Any]:
            batches = self.load(self.test, rows, device, args)
            return add_up(task.totals(model, batch) for batch, _ in batches)

        def score(samples: torch.Tensor) -> dict[str, Any]:
            totals = totals_of(samples.split(args.batch_size))
            return task.scores(join_samples(totals, len(samples)), len(samples))

        samples = torch.arange(len(self.test))
        size = args.batch_size
        model.eval()
        with torch.random.fork_rng(devices=[]):
            # Rows of samples would add up in silence, if every batch happened to be as long.
            totals_of([samples[:size], samples[1:size]])
            try:
                scores = score(samples[:: max(1, len(samples) // size)][:size])
            except (ArithmeticError, ValueError):  # A score may need a sample of each class.
                scores = score(samples)
        for name, value in scores.items():
            plain_number(name, value)
        return scores

    def fingerprints(self, args: Namespace) -> dict[str, Any]:
        """What a resume compares. Call on every rank, once --out is claimed."""
        found = {
            "train": fingerprint(self.train, args, self.weights),
            "test": fingerprint(self.test, args),
        }
        for source, content in sources:
            split = "test" if source in ("test", getattr(args, "test_data", None)) else "train"
            checksum = content if isinstance(content, int) else checksum_files(content, args)
            found[split]["checksums"].append(checksum)
        return found


def shuffled_batches(
    samples: int, size: int, seed: int, epoch: int, start: int = 0, weights: Any = None
) -> torch.Tensor:
    """Sample numbers, a row of `size` for each step, without the first `start` and the tail.

    The order depends on the seed and the epoch alone. So every rank works out the same table
    without talking, and sharing out its columns gives the same steps at any world size.
    """
    require_a_full_batch(samples, size)
    generator = torch.Generator().manual_seed(hash((seed, epoch)) % 2**63)
    if weights is None:
        order = torch.randperm(samples, generator=generator)
    else:
        ends = weights.cumsum(0)  # Not torch.multinomial, which stops at 2**24 samples.
        points = torch.rand(samples, dtype=ends.dtype, generator=generator) * ends[-1]
        order = torch.searchsorted(ends[:-1], points, right=True)
        # Batches takes each number modulo the length, but seeds with all of it. So a sample that
        # is drawn twice is augmented in two ways.
        order += samples * torch.arange(samples)
    steps = len(order[start:]) // size
    return order[start:][: steps * size].view(steps, size)


def require_a_full_batch(samples: int, global_batch: int) -> None:
    if global_batch > samples:
        raise UsageError(
            f"the global batch is {global_batch}, but there are only {samples} training samples. "
            "Use a smaller batch, or fewer processes."
        )


class Batches:
    """Indexed by a row of sample numbers, it gives their batch.

    Each sample is seeded by its number and the epoch, so augmentation does not depend on the world
    size, the workers or where a run resumed. Seeding costs more than fetching a small sample, so it
    starts only when the Dataset turns out to draw random numbers.
    """

    is_random = False
    # Stand-ins for NumPy's global generator, whose own state is slow to read.
    watched = np.random.PCG64()
    seeded = np.random.MT19937()

    def __init__(self, dataset: Any, collate: Callable | None, seed: int, epoch: int) -> None:
        self.dataset = dataset
        self.collate = collate or default_collate
        self.position = (seed, epoch)
        self.length = len(dataset)
        # Not a subclass, which may transform its samples.
        is_tensors = type(dataset) is TensorDataset or "whole_batch" in vars(type(dataset))
        self.in_memory = is_tensors and collate is None

    def __getitem__(self, row: torch.Tensor) -> Any:
        if self.in_memory:
            batch = [each.index_select(0, row % self.length) for each in self.dataset.tensors]
            return getattr(self.dataset, "whole_batch", list)(batch)
        # Dropout and the task draw from these generators too, so they are put back.
        before = self.random_states()
        usual = get_bit_generator()
        try:
            if not self.is_random:
                set_bit_generator(self.watched)
                batch = self.fetch([number % self.length for number in row.tolist()])
                if self.random_states() == before:
                    return batch
                self.is_random = True
            set_bit_generator(self.seeded)
            return self.collate(list(map(self.seeded_sample, row.tolist())))
        except UsageError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.
        finally:
            set_bit_generator(usual)
            if self.is_random:
                torch.set_rng_state(torch.frombuffer(before[0], dtype=torch.uint8))
                random.setstate(before[1])

    def random_states(self) -> tuple[Any, ...]:
        return bytearray(torch.get_rng_state().numpy()), random.getstate(), self.watched.state

    def fetch(self, indices: list[int]) -> Any:
        if getattr(self.dataset, "__getitems__", None):
            return self.collate(self.dataset.__getitems__(indices))
        return self.collate([self.dataset[index] for index in indices])

    def seeded_sample(self, number: int) -> Any:
        seed_cpu(hash((*self.position, number)) % 2**32)
        return self.dataset[number % self.length]


def to_device(value: Any, device: torch.device) -> Any:
    """A batch, or a part of one. It may also be the error that fetching it gave."""
    if isinstance(value, UsageError):
        raise value
    if device == CPU:
        return value
    if torch.is_tensor(value):
        return value.to(device, non_blocking=True)
    if callable(getattr(value, "to", None)):  # Such as a PackedSequence, or a tokenizer's output.
        return value.to(device)
    if isinstance(value, MutableMapping):
        moved = copy.copy(value)
        moved.update({key: to_device(item, device) for key, item in value.items()})
        return moved
    if isinstance(value, list | tuple):
        make = getattr(value, "_make", type(value))  # A named tuple has its own way.
        return make(to_device(item, device) for item in value)
    if is_dataclass(type(value)):
        return replace(value, **to_device(vars(value), device))
    return value


def fingerprint(dataset: Any, args: Namespace, weights: Any = None) -> dict[str, Any]:
    """Recognises any Dataset again, by its length and the parts of 64 seeded samples.

    Each part has a row of numbers for each sample, and by how much another machine may round them.
    """
    chosen = random.Random(0).sample(range(len(dataset)), min(64, len(dataset)))
    # In a worker if training uses any, because forking would share a file that a Dataset opens.
    loading = Namespace(seed=0, workers=min(1, args.workers), timeout=args.timeout)
    rows = torch.tensor(chosen * 2).split(1)
    loader = Data(dataset, dataset, summarise).load(dataset, rows, CPU, loading)
    readings: list[dict[Any, list]] = [{}, {}]
    for number, (summaries, _) in enumerate(loader):
        for key, summary in summaries.items():
            readings[number // len(chosen)].setdefault(key, []).append(summary)
    first, second = readings
    repeats = first == second
    parts: dict[Any, Any] = {}
    for key, values in first.items():
        # If anything is random even when it is seeded, keep to the parts that are always there.
        if repeats or (values == second.get(key) and len(values) == len(chosen)):
            table = torch.tensor(values, dtype=torch.float64)
            is_large = key[1] >= 256
            spread = table.std(None if is_large else 0, correction=0)
            parts[key] = table, spread * (0.1 if is_large else 0.001)
    shares = torch.ones(len(chosen)) if weights is None else weights[chosen] / weights.mean()
    parts["the sampling weight", 1] = shares, 0
    return {"length": len(dataset), "parts": parts, "repeats": repeats, "checksums": []}


def summarise(samples: list[Any]) -> dict[tuple[str, int], list[float]]:
    """By name and size: a checksum of what is exact, and else the values, or 32 if it is large."""
    summaries = {}
    for name, array in arrays_in(samples[0], "sample"):
        # JPEG decoders round differently, so the bytes of a picture are not exact.
        if array.size and (array.dtype.kind == "f" or array.dtype == np.uint8):
            numbers = np.nan_to_num(array.astype(float).ravel(), posinf=0, neginf=0)
            if array.size >= 256:
                numbers = numbers[np.linspace(0, array.size - 1, 32, dtype=int)]
            summaries[name, array.size] = numbers.tolist()
        else:
            summaries[name, 1] = [zlib.crc32(ascii(array.tolist()).encode())]
    return summaries


def arrays_in(value: Any, name: str, depth: int = 4) -> Iterator[tuple[str, np.ndarray]]:
    if torch.is_tensor(value):
        value = value.to_dense().cpu().detach()
        value = (value.double() if value.is_floating_point() else value).numpy()
    is_sequence = isinstance(value, list) and set(map(type, value)) in ({int}, {float})
    if is_sequence or np.isscalar(value) or hasattr(value, "__array_interface__"):
        yield name, np.asarray(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from arrays_in(item, f"{name}[{key!r}]", depth)
    elif depth:  # Objects may refer to each other.
        yield from arrays_in(getattr(value, "__dict__", {}), name, depth - 1)


class PerSample:
    """In `totals`, a value that is kept for each sample and not added up, such as a prediction.

    It is a tensor with a row for each sample, or a list with anything for each.
    """

    def __init__(self, rows: torch.Tensor | list[Any]) -> None:
        self.parts = [map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), rows)]

    def __add__(self, later: "PerSample") -> "PerSample":
        both = PerSample([])
        both.parts = self.parts + later.parts  # Joined only once, at the end.
        return both


def add_up(totals: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The sum of several results of task.totals, on the CPU and in 64 bits."""
    sums: dict[str, Any] = {}
    for part in totals:
        for name, value in part.items():
            if not isinstance(value, PerSample):
                value = torch.as_tensor(value).cpu()
                value = value.double() if value.is_floating_point() else value.long()
                if sums.get(name, value).shape != value.shape:
                    raise UsageError(
                        f"totals() gave {name!r} the shapes of different batches. Sum over the "
                        "samples, or keep a row for each with support.data.PerSample."
                    )
            sums[name] = sums[name] + value if name in sums else value
    return sums


def join_samples(totals: dict[str, Any], samples: int) -> dict[str, Any]:
    """For task.scores: each PerSample becomes one tensor or list, in the order of adding up."""
    joined = dict(totals)
    for name, value in totals.items():
        if isinstance(value, PerSample):
            if isinstance(value.parts[0], list):
                joined[name] = list(itertools.chain(*value.parts))
            else:
                joined[name] = torch.cat(list(map(torch.as_tensor, value.parts)))
            if len(joined[name]) != samples:
                raise UsageError(
                    f"totals() gave {name!r} {len(joined[name])} rows for {samples} samples. "
                    "Give PerSample one for each sample."
                )
    return joined


def losses_and_counts(result: Any, samples: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """From task.losses. A mean is refused: it would depend on how the ranks split the batch."""
    losses, counts = result if isinstance(result, tuple | list) else (result, None)
    if losses.shape != (samples,) or (
        counts is not None and (counts.shape != losses.shape or counts.requires_grad)
    ):
        raise UsageError(
            f"losses() returned shape {list(losses.shape)} for a batch of {samples}. Return one "
            'loss for each sample, with reduction="none", or for tokens or pixels a pair: each '
            "sample's sum, and its count. For two losses that take turns, see recipes/gan.py."
        )
    return losses, counts


def read_columns(
    path: Path, wanted: Sequence[Sequence[str]], encoding: str | None
) -> list[tuple[str, ...]]:
    """From a CSV file, a tuple of cells for each row. A column is `wanted` under several names."""
    with as_usage_error(f"read {path}", "If it is text, name its --encoding, such as cp1252."):
        text = path.read_text(encoding or "utf-8")
        if "\0" in text:
            raise ValueError("it has a zero byte")
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").removesuffix("\x1a"))
    lines = io.StringIO(text).readlines() or [""]

    def is_header(line: str) -> bool:
        cells = {cell.strip('" \n') for cell in re.split("[,;\t|]", line.casefold())}
        return all(cells.intersection(map(str.casefold, names)) for names in wanted)

    start = lines.index(
        next(filter(is_header, lines[:20]), lines[0])
    )  # There may be a title above it.
    delimiter = max(",;\t|", key=lines[start].count)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        header = [name.strip().casefold() for name in next(reader)]
        places = [find_column(path, header, names) for names in wanted]
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not any(cells):
                continue
            if len(cells) <= max(places) or any(cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells, where the header has {len(header)}")
            if [cell.casefold() for cell in cells] == header:
                raise csv.Error("the header is repeated")
            rows.append(tuple(cells[place] for place in places))
            if "" in rows[-1]:
                raise csv.Error(f"the {header[places[rows[-1].index('')]]} is empty")
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {start + reader.line_num}: {error}. Fix or remove it."
        ) from error
    if not rows:
        raise UsageError(f"{path} has a header and no rows. Give a table that has some.")
    sources.append((path, zlib.crc32(ascii(rows).encode())))
    return rows


def find_column(path: Path, header: list[str], names: Sequence[str]) -> int:
    found = [place for place, name in enumerate(header) if name in map(str.casefold, names)]
    if len(found) != 1:
        raise UsageError(
            f"{path} has {len(found)} columns called {' or '.join(names)}, and needs one. Its "
            f"header has: {listed(header)}. See --help to name a column."
        )
    return found[0]


def read_arrays(path: Path, names: Sequence[str]) -> list[torch.Tensor]:
    """From an .npz file. Each is in float64, with one flat row for each sample."""
    fix = "Save numbers with numpy.savez, and see --help to name the arrays."
    with as_usage_error(f"read {path}", fix), np.load(path) as archive:
        stored = [archive[name].astype(float, "C", "same_kind") for name in names]
        arrays = [array.reshape(len(array), -1) for array in stored]
    for name, array in zip(names, arrays, strict=True):
        if len(array) != len(arrays[0]):
            raise UsageError(f"{name} in {path} has {len(array)} rows. Give as many in each array.")
        if len(bad := np.argwhere(~np.isfinite(array))):
            raise UsageError(f"{name} in {path} has NaN or infinity in row {bad[0, 0]}. Fix it.")
        sources.append((path, zlib.crc32(array.data)))
    return list(map(torch.from_numpy, arrays))


def listed(items: Iterable[Any], most: int = 100) -> str:
    names = [one_line(item)[:200] for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def say_classes(names: Sequence[str], train: Any, test: Any) -> None:
    """So that a misreading shows at once. `train` and `test` have each sample's class number."""
    trained = Counter(np.asarray(train).tolist())
    held_out = Counter(np.asarray(test).tolist())
    each = (f"{name} {trained[number]}+{held_out[number]}" for number, name in enumerate(names))
    say(f"{len(names)} classes (training+held out): {listed(each)}")
