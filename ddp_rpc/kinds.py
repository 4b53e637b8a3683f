"""Learn from the training rows what each column holds, and where its bins lie.

A kind is "text" or "category", or for numbers and dates a dict that also has their bins. run.json
keeps them.
"""

import re
from argparse import ArgumentTypeError
from collections import Counter
from datetime import datetime
from typing import Any

import numpy as np

from values import LIKE_A_DATE, Ambiguous, Spelling, is_missing, readings

KINDS = ("number", "date", "category", "text")
BINS = 16
MOST_VALUES = 256
FEWEST_REPEATS = 5
Kind = str | dict[str, Any]


def name_and_kind(text: str) -> str:
    if text.rpartition("=")[2] not in KINDS or "=" not in text:
        raise ArgumentTypeError(
            f"needs COLUMN=KIND, with a kind from {', '.join(KINDS)}, not {text!r}"
        )
    return text


def column_kind(cells: list[str]) -> str:
    """Text if cells tend to have several words, or many characters of a script without spaces."""
    filled = [cell for cell in cells[:: max(1, len(cells) // 1000)] if cell]
    wordy = sum(
        len(cell.split()) > 1 or (len(cell) > 5 and len(cell.encode()) > 2 * len(cell))
        for cell in filled
    )
    return "text" if wordy > len(filled) / 4 else "category"


def guess_kind(cells: list[str], dates: Spelling) -> str:
    """`dates` knows the forms that the user gave."""

    def is_date(cell: str) -> bool:
        try:
            return bool(dates.date(cell)) and not (cell.isdecimal() and not dates.date_formats)
        except Ambiguous:
            return bool(LIKE_A_DATE.fullmatch(cell))

    filled = [cell for cell in cells if not is_missing(cell)]
    some = filled[:: max(1, len(filled) // 1000)]
    for kind, test in (("date", is_date), ("number", lambda cell: readings(cell)[0])):
        fitting = [cell for cell in some if test(cell)]
        # One word for "unknown" may fill much of a column.
        others = len(set(some) - set(fitting))
        if fitting and (len(fitting) >= 0.8 * len(some) or others <= 2 < len(set(fitting))):
            return kind
    rarely_repeats = len(filled) >= 20 and len(set(filled)) > 0.8 * len(filled)
    # As text, a lone word gets character pieces.
    return "text" if rarely_repeats else column_kind(cells)


def looks_like_an_id(name: str, kind: str, cells: list[str], rows: int) -> bool:
    """`cells` are some of the column's `rows`. An id that repeats, as a user's, is a feature."""
    if kind == "date" or len(cells) < 20 or len(set(cells)) < 0.99 * len(cells):
        return False
    if re.search(r"(\b|_)(id|uuid|guid|key|index)$", name):
        return True
    if all(cell.isdecimal() for cell in cells):  # A counter leaves few gaps.
        numbers = [int(cell) for cell in cells]
        return max(numbers) - min(numbers) < 2 * rows
    return kind != "number" and all(re.fullmatch(r"\S*\d\S*", cell) for cell in cells)


def days(date: datetime) -> float:
    return (date - datetime.min).total_seconds() / 86400


def learn_kind(kind: str, cells: list[str], spelling: Spelling) -> Kind:
    if kind not in ("number", "date"):
        return kind
    if kind == "date":
        found = [(days(date), "") for cell in cells if (date := spelling.date(cell))]
    else:
        found = [(value, unit) for value, unit in map(spelling.number, cells) if value is not None]
    if not found:
        raise Ambiguous(f"no training row has a {kind} there. Check --kinds.")
    values, units = zip(*found, strict=True)
    # Edges are values that occur, so the bins are the same in any unit.
    edges = np.quantile(values, np.arange(BINS + 1) / BINS, method="lower").tolist()
    # A value such as a code, a round price or 0 can mean more than its size does.
    fewest = max(FEWEST_REPEATS, min(20, len(values) / 20))
    common = sorted(
        value
        for value, times in Counter(sorted(values)).most_common(MOST_VALUES)
        if times >= fewest
    )
    largest = max(map(abs, values)) or 1
    bulk = np.clip(sorted(values), *np.quantile(values, [0.01, 0.99])) / largest
    scale = {"mean": float(bulk.mean() * largest), "spread": float(bulk.std() * largest)}
    return {
        "kind": kind,
        "edges": edges,
        "common": common,
        "unit": Counter(units).most_common(1)[0][0],
    } | scale


def describe(kind: Kind) -> str:
    if isinstance(kind, str):
        return kind
    low, *_, high = kind["edges"]
    if kind["kind"] == "date":
        return "date ({} to {})".format(
            *(datetime.fromordinal(int(day) + 1).date() for day in (low, high))
        )
    return f"number ({low:g} to {high:g} {kind['unit']}".rstrip() + ")"
