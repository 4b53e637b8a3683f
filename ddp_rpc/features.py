"""Turn a user's tables into training and held-out bags of ids, and say what was read."""

import itertools
import random
import zlib
from argparse import Namespace
from array import array
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from bags import Bags
from kinds import Kind, column_kind, describe, guess_kind, learn_kind, looks_like_an_id
from labels import (
    UNSEEN,
    class_names,
    class_numbers,
    read_labels,
    refuse_a_title,
    require_classes,
    tell_of_unseen,
)
from scores import guessing_line
from support.data import listed, say_classes
from support.reporting import read_run
from support.runtime import UsageError, say
from support.saving import read_snapshot
from table import LABEL_NAMES, Table, open_table, plain
from values import Ambiguous, Spelling, is_missing

HELD_OUT = 0.2
MOST_CELLS_SAMPLED = 300_000


@dataclass
class Split:
    bags: Bags
    rows: torch.Tensor  # Which of the bags belong to it.
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, samples: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return *self.bags.take(self.rows[samples]), self.labels[samples]


def earlier_run(args: Namespace) -> dict[str, Any]:
    """The facts of the run that this one resumes. Its weights fit only the features that it had."""
    snapshot = Path(args.out, "snapshot.pt")
    if not snapshot.exists():
        return {}
    if snapshot.with_name("run.json").exists():
        return read_run(snapshot.parent)
    try:
        return {"without_numbers": "kinds" not in read_snapshot(snapshot)["SETTINGS"]}
    except (UsageError, RuntimeError):  # The resume will say what is wrong with it.
        return {}


def sample(
    table: Table, names: list[str], rows: Container[int]
) -> tuple[dict[str, list[str]], set[str]]:
    """The start of each cell of these rows, by column, and the columns that are always empty."""
    places = {name: table.place(name) for name in names}
    empty = set(names)
    cells: dict[str, list[str]] = {name: [] for name in names}
    for number, row in enumerate(table.rows):
        empty = {name for name in empty if not row.cells[places[name]]}
        if number in rows:
            for name in names:
                cells[name].append(row.cells[places[name]][:100])
    return cells, empty


def spelling_of(table: Table, columns: dict[str, Any], args: Namespace) -> Spelling:
    numbers = [name for name, kind in columns.items() if kind == "number" or "unit" in kind]
    places = list(map(table.place, numbers))
    rows = itertools.islice(table.rows, 20_000 // (len(numbers) + 1) + 100)
    return Spelling.of(
        (row.cells[place] for row in rows for place in places), table.delimiter, args
    )


def learn_columns(table: Table, names: list[str], rows: array, args: Namespace) -> dict[str, Kind]:
    """`rows` are the training rows. A column that has nothing in it is left out."""
    given = {plain(name): kind for name, _, kind in (w.rpartition("=") for w in args.kinds or [])}
    if unknown := given.keys() - names:
        raise UsageError(
            f"--kinds names {min(unknown)!r}, which is no column to learn from. {table.listing()}."
        )
    stride = max(1, len(rows) // min(50_000, max(1000, MOST_CELLS_SAMPLED // len(names))))
    cells, empty = sample(table, names, set(rows[::stride]))
    dates = Spelling.of([], table.delimiter, args)
    kinds = {
        name: given.get(name) or guess_kind(cells[name], dates)
        for name in names
        if name not in empty
    }
    if not kinds:
        raise UsageError(
            f"{table.path} has nothing beside its labels. Give it columns to learn from."
        )
    spelling = spelling_of(table, kinds, args)
    columns = {}
    for name, kind in kinds.items():
        try:
            filled = [cell for cell in cells[name] if not is_missing(cell)]
            columns[name] = learn_kind(kind, filled, spelling)
            if name not in given and looks_like_an_id(name, kind, filled, len(table.rows)):
                say(
                    f"note: the column {name!r} looks like an id, which says nothing about a new "
                    "row, and gives the label away if the table is sorted by it. Name the other "
                    "columns with --columns."
                )
        except Ambiguous as error:
            raise UsageError(f"{table.path}, column {name!r}: {error}") from error
    return columns


def load_splits(
    args: Namespace, earlier: dict[str, Any] | None = None, file: IO[bytes] | None = None
) -> tuple[list[Split], dict[str, Any]]:
    """The training and the held-out rows, and the facts for run.json.

    Their ids go to `file`, if given.
    """
    earlier = earlier_run(args) if earlier is None else earlier
    table = open_table(args.data, args, [args.label] if args.label else list(LABEL_NAMES))
    label = table.label_name(args.label)
    spellings, labels = read_labels(table, label)
    if args.no_header and not earlier:
        refuse_a_title(table, spellings, labels)
    require_classes(table, label, spellings)
    names = table.feature_names(args.columns, label)
    for name in names:
        table.place(name)

    rows = array("i", range(len(labels)))
    if args.test_data:
        other = open_table(args.test_data, args, [label])
        test_spellings, test_labels = read_labels(other, label)
        test_rows = array("i", range(len(test_labels)))
    else:  # Shuffled first, because tables are often sorted by class.
        random.Random(args.seed).shuffle(rows)
        held_out = max(1, round(HELD_OUT * len(rows)))
        test_spellings = spellings
        test_labels = labels
        test_rows = rows[:held_out]
        rows = rows[held_out:]

    apart = spellings if earlier.get("without_numbers") else earlier.get("classes", [])
    classes = class_names(
        [spellings[number] for number in {labels[row] for row in rows}], set(apart)
    )
    if len(classes) < 2:
        raise UsageError(f"{args.data} has only one class left once a fifth is held out. Add rows.")
    test_numbers = class_numbers(test_spellings, classes)
    unseen = Counter(
        test_spellings[test_labels[r]] for r in test_rows if test_numbers[test_labels[r]] == UNSEEN
    )
    tell_of_unseen(unseen, len(test_rows), classes)

    columns = earlier.get("columns", {})
    if earlier.get("without_numbers"):  # The first release knew only text and categories.
        columns = {name: column_kind(table.column(name)) for name in names}
    elif not columns or not columns.keys() <= set(names) <= {*columns, *earlier.get("empty", [])}:
        columns = learn_columns(table, names, rows, args)
    bags = test_bags = Bags(
        table, columns, args.table_rows, spelling_of(table, columns, args), file
    )
    if args.test_data:
        test_bags = Bags(other, columns, args.table_rows, spelling_of(other, columns, args), file)

    def split(bags: Bags, rows: array, labels: array, numbers: list[int]) -> Split:
        return Split(
            bags,
            torch.from_numpy(np.array(rows)),
            torch.from_numpy(np.take(numbers, np.take(labels, rows))),
        )

    train = split(bags, rows, labels, class_numbers(spellings, classes))
    test = split(test_bags, test_rows, test_labels, test_numbers)
    empty = [name for name in names if name not in columns]
    say(
        f"{len(train)} rows of {args.data} | holding out {len(test)} of "
        f"{args.test_data or 'them, seeded'}"
    )
    kinds = (f"{name}: {describe(columns[name])}" for name in table.names if name in columns)
    say(f"label: {label} | {listed(kinds)}")
    unused = [name for name in table.names if name and name != label and name not in columns]
    if unused:
        say("left out: " + listed(f"{name} (empty)" if name in empty else name for name in unused))
    say_classes(classes, train.labels, test.labels)
    say(guessing_line(classes, train.labels, test.labels))

    checksum = bags.checksum(
        zlib.crc32(train.labels.numpy().data, zlib.crc32(repr(classes).encode()))
    )
    summary = f"{len(train)} rows in {len(classes)} classes, crc {checksum:08x}"
    layout = [
        name for place, name in enumerate(table.names) if place < table.filled or name not in empty
    ]
    facts = dict(
        data=summary, layout=layout, label=label, columns=columns, empty=empty, classes=classes
    )
    return [train, test], facts
