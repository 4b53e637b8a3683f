"""Recognise any Dataset again, from its length and a seeded sample of its items.

It misses a change that touches none of the sampled items, a very small change in numbers (see
`tolerance`), and any change in a part of the items that comes out differently even when its random
numbers are seeded.
"""

import random
import statistics
import zlib
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .loading import load_batches

ITEMS = 64
LARGE = 256
# For each part of an item, such as "[0]['label']", a summary of it in each sampled item.
Parts = dict[str, list[Any]]


def fingerprint(
    dataset: Any, workers: int, weights: torch.Tensor | None = None, timeout: float = 300
) -> dict[str, Any]:
    chosen = random.Random(0).sample(range(len(dataset)), min(ITEMS, len(dataset)))
    # In a worker if training uses any, because forking would share a file that a Dataset opens.
    loading = Namespace(seed=0, workers=min(1, workers), timeout=timeout)
    rows = torch.tensor(chosen * 2).split(1)
    items = list(load_batches(dataset, rows, torch.device("cpu"), loading, collate=summarise))
    first = by_part(items[: len(chosen)])
    second = by_part(items[len(chosen) :])
    parts = {name: values if values == second.get(name) else None for name, values in first.items()}
    if weights is not None:
        parts["weights"] = [
            [share, share, 1] for share in (weights[chosen] / weights.mean()).tolist()
        ]
    return {"length": len(dataset), "parts": parts}


def of_checksum(length: int, checksum: int) -> dict[str, Any]:
    """For data that can be compared whole."""
    return {"length": length, "parts": {"[0] content": [checksum]}}


def by_part(items: list[dict[str, Any]]) -> Parts:
    parts: Parts = {}
    for item in items:
        for name, summary in item.items():
            parts.setdefault(name, []).append(summary)
    return parts


def summarise(samples: Any) -> dict[str, Any]:
    return {name: summary(leaf) for name, leaf in leaves(samples, "")}


def leaves(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, np.ndarray | str]]:
    if isinstance(value, torch.Tensor):
        value = (value.to_dense() if value.is_sparse else value).detach().cpu()
        yield name, (value.double() if value.is_floating_point() else value).numpy()
    elif isinstance(value, str | bytes):
        yield name, ascii(value)
    elif is_numeric(value):
        array = np.asarray(value)
        yield name, array if array.dtype.kind in "biufc" else ascii(array.tolist())
    elif isinstance(value, Mapping | list | tuple) or (hasattr(value, "__dict__") and depth < 4):
        inside = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        for key, item in (inside if isinstance(inside, Mapping) else vars(value)).items():
            yield from leaves(item, f"{name}[{key!r}]", depth + 1)
    else:
        yield name, type(value).__name__


def is_numeric(value: Any) -> bool:
    """A number, an array, a picture, or a list of one kind of number.

    A tuple may hold different things.
    """
    if isinstance(value, list):
        return set(map(type, value)) in ({int}, {float})
    return isinstance(value, int | float) or hasattr(value, "__array_interface__")


def summary(leaf: np.ndarray | str) -> Any:
    """A checksum of what is exact.

    For what another machine may round otherwise, a fixed random projection.
    """
    if isinstance(leaf, str):
        return zlib.crc32(leaf.encode())
    # Integers are compared exactly, except uint8 images, which JPEG decoders round differently.
    if leaf.dtype.kind in "biu" and not (leaf.dtype == np.uint8 and leaf.ndim > 1):
        return zlib.crc32(leaf.astype("<i8").tobytes())
    numbers = np.nan_to_num(leaf.real.astype(np.float64).ravel(), nan=0, posinf=0, neginf=0)
    if len(numbers) < LARGE:
        numbers = np.arcsinh(numbers)  # Otherwise a column of large numbers would drown the others.
    direction = np.random.RandomState(0).uniform(-0.5, 0.5, len(numbers))
    projection = (numbers * (direction + np.copysign(0.5, direction))).sum()
    return [float(projection), float(np.sqrt(np.square(numbers).sum())), len(numbers)]


def tolerance(summaries: list[list[float]]) -> float:
    """0.1% of how much the items differ from each other, or 5% for parts as large as a picture."""
    projections, norms, sizes = zip(*summaries, strict=True)
    return (0.05 if max(sizes) >= LARGE else 0.001) * statistics.pstdev(projections) + 5e-6 * max(
        norms
    )


def difference(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    """How the data behind two fingerprints differs, or None if it seems the same."""
    if saved["length"] != now["length"]:
        return f"{saved['length']} samples; now {now['length']}"
    unrepeatable = [
        name for side in (saved, now) for name, values in side["parts"].items() if values is None
    ]
    for name in sorted(saved["parts"].keys() | now["parts"].keys()):
        old = saved["parts"].get(name)
        new = now["parts"].get(name)
        # Random items may differ in which parts they have. Then compare only the common parts.
        in_all = old and new and len(old) == len(new) == min(ITEMS, now["length"])
        if old == new or (unrepeatable and not in_all):
            continue
        if (
            old
            and new
            and len(old) == len(new)
            and all(isinstance(value, list) for value in old + new)
        ):
            allowed = tolerance(old)
            if all(
                abs(a[0] - b[0]) <= allowed and a[2] == b[2] for a, b in zip(old, new, strict=True)
            ):
                continue
        return (
            "other sampling weights"
            if name == "weights"
            else f"sample{name.removeprefix('[0]')} differs"
        )
    return None
