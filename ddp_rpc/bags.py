"""Hash the cells of each row to a bag of rows of the embedding table."""

import bisect
import functools
import io
import itertools
import re
import unicodedata
import zlib
from array import array
from collections import Counter
from typing import IO, Any

import numpy as np
import torch

from delimited import BadRow
from kinds import BINS, Kind, days
from support.runtime import note
from table import Table
from values import Ambiguous, Spelling, is_missing

# Runs of anything but ASCII punctuation and spaces. Unlike \w, this keeps the vowel marks of other
# scripts.
WORD = re.compile(r"[^\s!-/:-@\[-`{-~]+")
STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")
REPEATS_A_SPREAD = 16
# A repeated id learns faster. Numbers repeat theirs, so beside them categories must too.
REPEATS_OF_A_CATEGORY = 8


def hashed(column: str, kind: str, value: str) -> int:
    # Python's hash() of a string differs from process to process.
    return zlib.crc32(f"{column}\0{kind}\0{value}".encode())


@functools.lru_cache(maxsize=1 << 16)
def word_features(column: str, word: str) -> array:
    marked = f"<{word}>"
    pieces = [marked[i : i + n] for n in (3, 4, 5) for i in range(len(marked) - n + 1)]
    if not word.isascii():  # Where a character is a syllable or a word, three are too many.
        pieces += [*word, *(a + b for a, b in itertools.pairwise(word))]
    return array(
        "I", [hashed(column, "word", word), *(hashed(column, "piece", piece) for piece in pieces)]
    )


def cell_features(column: str, kind: str, cell: str) -> array:
    # Case, full-width letters and curly quotes come from the keyboard, not from the meaning.
    cell = unicodedata.normalize("NFKC", cell).casefold().translate(STRAIGHT_QUOTES)
    if kind == "category":
        return array("I", [hashed(column, "value", " ".join(cell.split()))])
    words = WORD.findall(cell)
    features = array(
        "I", [hashed(column, "pair", f"{a} {b}") for a, b in itertools.pairwise(["", *words, ""])]
    )
    for word in words:
        features += word_features(column, word)
    return features


def measure_features(
    column: str, kind: dict[str, Any], cell: str, spelling: Spelling
) -> tuple[array, bool]:
    """For a number or a date. Also whether the cell is odd: something else, or in another unit."""
    parts: dict[str, Any] = {}
    if is_missing(cell):
        value = None
        parts = {"missing": ""}
    elif kind["kind"] == "number":
        value, unit = spelling.number(cell)
        parts = {"unit": unit} if unit != kind["unit"] and value is not None else {}
    else:
        date = spelling.date(cell)
        value = days(date) if date else None
        if date and value:
            parts = dict(
                year=date.year,
                month=date.month,
                day=date.day,
                weekday=date.weekday(),
                hour=date.hour,
            )
    if value is None and not parts:
        return cell_features(column, "category", cell), True
    features = array("I")
    if value is not None:
        # A linear feature: one id, repeated in proportion to the value's distance from the mean.
        distance = (value - kind["mean"]) / kind["spread"] if kind["spread"] else 0
        times = round(REPEATS_A_SPREAD * min(abs(distance), 3))
        features = array("I", [hashed(column, "above" if distance > 0 else "below", "")]) * times
        # Quantile bins add non-linear features. Wide ones are learned from few rows, and narrow
        # ones add detail.
        narrowest = bisect.bisect_left(kind["edges"][1:-1], value)
        parts |= {f"of {bins}": narrowest * bins // BINS for bins in (2, 4, 8, 16)}
        if value in kind["common"]:
            parts["common"] = kind["common"].index(value)
    for part, which in parts.items():
        times = REPEATS_OF_A_CATEGORY if part in ("missing", "month", "weekday") else 1
        features.extend([hashed(column, part, str(which))] * times)
    return features, "unit" in parts


class Bags:
    """A bag of ids for each row of a table, end to end in `file`, or else in memory."""

    def __init__(
        self,
        table: Table,
        columns: dict[str, Kind],
        table_rows: int,
        spelling: Spelling | None = None,
        file: IO[bytes] | None = None,
    ) -> None:
        @functools.lru_cache(maxsize=1 << 14)
        def measured(name: str, cell: str) -> tuple[array, bool]:
            return measure_features(name, columns[name], cell, spelling or Spelling())  # type: ignore[arg-type]

        self.file = file or io.BytesIO()
        places = {name: table.place(name) for name in columns}
        starts = array("q", [self.file.tell() // 4])
        repeats = (
            1 if all(isinstance(kind, str) for kind in columns.values()) else REPEATS_OF_A_CATEGORY
        )
        odd: Counter[str] = Counter()
        examples: dict[str, str] = {}
        for row in table.rows:
            hashes = array("I")
            for name, kind in columns.items():
                cell = row.cells[places[name]]
                try:
                    if isinstance(kind, str):
                        more = cell_features(name, kind, cell)
                        is_odd = False
                    else:
                        more, is_odd = measured(name, cell)
                except Ambiguous as error:
                    raise BadRow(table.path, row.line, str(error)) from error
                hashes += more * repeats if kind == "category" else more
                if is_odd:
                    odd[name] += 1
                    examples.setdefault(name, f"{cell[:40]!r} in line {row.line}")
            self.file.write((np.frombuffer(hashes, np.uint32) % np.uint32(table_rows)).data)
            starts.append(starts[-1] + len(hashes))
        self.starts = np.frombuffer(starts, np.int64)
        for name, cells in odd.items():
            note(
                f"{table.path}: {cells} cells of {name!r} have another kind or unit, as has "
                f"{examples[name]}."
            )

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getstate__(self) -> dict[str, Any]:
        """A file on disk is not pickled: the receiver has its own handle on it."""
        return vars(self) if isinstance(self.file, io.BytesIO) else {"starts": self.starts}

    def read(self, start: int, stop: int) -> np.ndarray:
        self.file.seek(4 * start)
        return np.frombuffer(self.file.read(4 * (stop - start)), np.uint32)

    @property
    def ids(self) -> np.ndarray:
        return self.read(self.starts[0], self.starts[-1])

    def checksum(self, before: int) -> int:
        for start in range(self.starts[0], self.starts[-1], 1 << 20):
            before = zlib.crc32(
                self.read(start, min(start + (1 << 20), self.starts[-1])).data, before
            )
        return before

    def take(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids of these rows, and where each row's begin, with the end as a last entry."""
        bags = [self.read(self.starts[row], self.starts[row + 1]) for row in rows.tolist()]
        offsets = torch.tensor([0, *itertools.accumulate(map(len, bags))])
        return torch.from_numpy(np.concatenate(bags).astype(np.int64)), offsets
