"""Hash the cells of each row to a bag of rows of the embedding table."""

import functools
import itertools
import random
import re
import unicodedata
import zlib
from argparse import Namespace
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from support.errors import UsageError
from table import LABEL_NAMES, Table, read_table

# Runs of anything but ASCII punctuation and spaces. Unlike \w, this keeps the vowel marks of other scripts.
WORD = re.compile(r"[^\s!-/:-@\[-`{-~]+")
STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")
UNSEEN = -100  # A test label that training never saw. No prediction equals it, and cross_entropy ignores it.
HELD_OUT = 0.2


def hashed(column: str, kind: str, value: str) -> int:
    # Python's hash() of a string differs from process to process.
    return zlib.crc32(f"{column}\0{kind}\0{value}".encode())


@functools.lru_cache(maxsize=1 << 16)
def word_features(column: str, word: str) -> array:
    marked = f"<{word}>"
    pieces = [marked[i : i + n] for n in (3, 4, 5) for i in range(len(marked) - n + 1)]
    if not word.isascii():  # Where a character is a syllable or a word, three are too many.
        pieces += [*word, *(a + b for a, b in itertools.pairwise(word))]
    return array("I", [hashed(column, "word", word), *(hashed(column, "piece", piece) for piece in pieces)])


def cell_features(column: str, kind: str, cell: str) -> array:
    # Case, full-width letters and curly quotes come from the keyboard, not from the meaning.
    cell = unicodedata.normalize("NFKC", cell).casefold().translate(STRAIGHT_QUOTES)
    if kind == "category":
        return array("I", [hashed(column, "value", " ".join(cell.split()))])
    words = WORD.findall(cell)
    features = array("I", [hashed(column, "pair", f"{a} {b}") for a, b in itertools.pairwise(["", *words, ""])])
    for word in words:
        features += word_features(column, word)
    return features


def column_kind(cells: list[str]) -> str:
    """Text if cells tend to have several words, or many characters of a script without spaces."""
    filled = [cell for cell in cells[:: max(1, len(cells) // 1000)] if cell]
    wordy = sum(
        len(cell.split()) > 1 or (len(cell) > 5 and len(cell.encode()) > 2 * len(cell)) for cell in filled
    )
    return "text" if wordy > len(filled) / 4 else "category"


class Bags:
    """A bag of ids for each row of a table, end to end in one tensor."""

    def __init__(self, table: Table, columns: dict[str, str], table_rows: int) -> None:
        hashes, starts = array("I"), array("q", [0])
        for cells in zip(*(table.column(name) for name in columns), strict=True):
            for (name, kind), cell in zip(columns.items(), cells, strict=True):
                hashes += cell_features(name, kind, cell)
            starts.append(len(hashes))
        self.ids, self.starts = np.frombuffer(hashes, np.uint32), np.frombuffer(starts, np.int64)
        self.ids %= table_rows

    def __len__(self) -> int:
        return len(self.starts) - 1

    def take(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids of these rows, and where each row's begin, with the end as a last entry."""
        bags = [self.ids[self.starts[row] : self.starts[row + 1]] for row in rows.tolist()]
        offsets = torch.tensor([0, *itertools.accumulate(map(len, bags))])
        return torch.from_numpy(np.concatenate(bags).astype(np.int64)), offsets


@dataclass
class Split:
    bags: Bags
    rows: torch.Tensor  # Which of the bags belong to it.
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, samples: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return *self.bags.take(self.rows[samples]), self.labels[samples]


def load_splits(args: Namespace) -> tuple[list[Split], dict[str, Any]]:
    """The training and the held-out rows, and the facts for run.json."""
    table = read_table(args.data, args, [args.label] if args.label else list(LABEL_NAMES))
    label = table.label_name(args.label)
    labels = table.labels(label)
    table.require_classes(label)
    columns = {name: column_kind(table.column(name)) for name in table.feature_names(args.columns, label)}
    bags, rows = Bags(table, columns, args.table_rows), list(range(len(labels)))

    if args.test_data:
        other = read_table(args.test_data, args, [label])
        test_labels, test_bags = other.labels(label), Bags(other, columns, args.table_rows)
        test_rows = list(range(len(test_labels)))
    else:  # Shuffled first, because tables are often sorted by class.
        random.Random(args.seed).shuffle(rows)
        held_out = max(1, round(HELD_OUT * len(rows)))
        test_labels, test_bags, test_rows, rows = labels, bags, rows[:held_out], rows[held_out:]

    classes = sorted({labels[row] for row in rows})
    if len(classes) < 2:
        raise UsageError(f"{args.data} has only one class left once a fifth is held out. Add rows.")
    numbers = {name: number for number, name in enumerate(classes)}
    train = Split(bags, torch.tensor(rows), torch.tensor([numbers[labels[row]] for row in rows]))
    test_numbers = [numbers.get(test_labels[row], UNSEEN) for row in test_rows]
    test = Split(test_bags, torch.tensor(test_rows), torch.tensor(test_numbers))

    checksum = zlib.crc32(
        bags.ids.data, zlib.crc32(train.labels.numpy().data, zlib.crc32(repr(classes).encode()))
    )
    summary = f"{len(train)} rows in {len(classes)} classes, crc {checksum:08x}"
    return [train, test], dict(data=summary, layout=table.names, label=label, columns=columns, classes=classes)
