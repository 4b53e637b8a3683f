"""Recognise any Dataset again, from its length and a seeded sample of its items.

It misses a change that touches none of the sampled items, a very small change in numbers (see
`are_close`), and any change in a part of the items that comes out differently even when its random
numbers are seeded. What our own readers read also gets a checksum: see sources.py.
"""

import random
import zlib
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .loading import load_batches

ITEMS = 64
LARGE = 256  # From this size on, as in a picture, only some values of a part are kept.
KEPT_OF_LARGE = 32
# For each part of an item, such as "[0]['label']", a summary of it in each sampled item.
Parts = dict[str, list[Any]]


def fingerprint(dataset: Any, args: Namespace, weights: Any = None) -> dict[str, Any]:
    chosen = random.Random(0).sample(range(len(dataset)), min(ITEMS, len(dataset)))
    # In a worker if training uses any, because forking would share a file that a Dataset opens.
    loading = Namespace(seed=0, workers=min(1, args.workers), timeout=args.timeout)
    rows = torch.tensor(chosen * 2).split(1)
    items = list(load_batches(dataset, rows, torch.device("cpu"), loading, collate=summarise))
    first = by_part(items[: len(chosen)])
    second = by_part(items[len(chosen) :])
    parts = {name: values if values == second.get(name) else None for name, values in first.items()}
    if weights is not None:
        parts["weights"] = [summary(share.numpy()) for share in weights[chosen] / weights.mean()]
    return {"length": len(dataset), "samples": parts}


def of_checksum(length: int, checksum: int) -> dict[str, Any]:
    """For data that can be compared whole."""
    return {"length": length, "checksums": [checksum]}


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
    """A checksum of what is exact. What another machine may round otherwise keeps its values."""
    if isinstance(leaf, str):
        return zlib.crc32(leaf.encode())
    # Integers are compared exactly, except uint8 images, which JPEG decoders round differently.
    if leaf.dtype.kind in "biu" and not (leaf.dtype == np.uint8 and leaf.ndim > 1):
        return zlib.crc32(leaf.astype("<i8").tobytes())
    numbers = np.nan_to_num(leaf.real.astype(np.float64).ravel(), nan=0, posinf=0, neginf=0)
    size = len(numbers)
    if size >= LARGE:
        numbers = numbers[np.linspace(0, size - 1, KEPT_OF_LARGE, dtype=int)]
    return [size, numbers.tobytes().hex()]


def are_close(old: list[Any], new: list[Any]) -> bool:
    """Within 0.1% of how much the items differ from each other, or on average 5% if large."""
    if not all(isinstance(each, list) for each in old + new):
        return False
    sizes = [size for size, _ in old]
    if sizes != [size for size, _ in new]:
        return False
    before, after = (
        np.frombuffer(bytes.fromhex("".join(values for _, values in side))) for side in (old, new)
    )
    if max(sizes) >= LARGE:
        return bool(np.abs(after - before).mean() <= 0.05 * before.std())
    columns = sizes[0] if len(set(sizes)) == 1 else 1  # Each has its own scale.
    before = before.reshape(-1, columns)
    after = after.reshape(-1, columns)
    return np.allclose(after, before, rtol=5e-6, atol=0.001 * before.std(axis=0) + 1e-7)


def difference(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    """How the data behind two fingerprints differs, or None if it seems the same."""
    if saved["length"] != now["length"]:
        return f"{saved['length']} samples; now {now['length']}"
    if saved.get("checksums") and now.get("checksums") not in ([], None, saved["checksums"]):
        return "the content of its files differs"
    if "samples" not in saved:
        return None
    is_random = None in [*saved["samples"].values(), *now["samples"].values()]
    for name in sorted(saved["samples"].keys() | now["samples"].keys()):
        old = saved["samples"].get(name) or []
        new = now["samples"].get(name) or []
        # Random items may differ in which parts they have. Then compare only the common parts.
        in_all = len(old) == len(new) == min(ITEMS, now["length"])
        if old == new or (is_random and not in_all) or are_close(old, new):
            continue
        if name == "weights":
            return "other sampling weights"
        return f"sample{name.removeprefix('[0]')} differs"
    return None
