"""Read a table's labels, and number its classes."""

import re
from array import array
from collections import Counter
from collections.abc import Collection
from typing import Any

from delimited import BadRow
from support.data import listed
from support.runtime import UsageError, note

MOST_CLASSES = 10_000
# A test label that training never saw. No prediction equals it, and cross_entropy ignores it.
UNSEEN = -100


def meaning(label: str) -> str:
    """Programs write one value as 1 or 1.0, and as True or TRUE."""
    if label.casefold() in ("true", "false"):
        return label.casefold()
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}", label)) else label


def read_labels(table: Any, name: str) -> tuple[list[str], array]:
    """The distinct spellings, and which of them each row has."""
    place = table.place(name)
    numbers = array("i")
    spellings: dict[str, int] = {}
    for row in table.rows:
        if not (label := " ".join(row.cells[place].split())):
            raise BadRow(
                table.path, row.line, f"the label ({name}) is empty. Fill it in, or remove the row."
            )
        numbers.append(spellings.setdefault(label, len(spellings)))
    return list(spellings), numbers


def require_classes(table: Any, name: str, spellings: list[str]) -> None:
    classes = set(map(meaning, spellings))
    rows = len(table.rows)
    where = f"the column {name!r} of {table.path}"
    if len(classes) == 1:
        raise UsageError(
            f"{where} has only one class, {min(classes)!r}. Check --label, or add rows."
        )
    if rows >= 20 and len(classes) > rows / 2:
        raise UsageError(
            f"{where} has {len(classes)} values in {rows} rows, so it looks like an id. "
            "Name a column of classes with --label."
        )
    if len(classes) > MOST_CLASSES:
        raise UsageError(
            f"{where} has {len(classes):,} classes, over the limit of {MOST_CLASSES:,}. Merge some."
        )
    if len({label.casefold() for label in classes}) < len(classes):
        note(f"{where} has labels that differ only in case. They count as different classes.")


def refuse_a_title(table: Any, spellings: list[str], numbers: array) -> None:
    """For a file that is said to have no header.

    A first label that no other row has is a title or a header.
    """
    lone = [number for number, times in Counter(numbers).items() if times == 1]
    if lone and lone == list(numbers[: len(lone)]) and len(numbers) >= 5 * len(spellings):
        raise BadRow(
            table.path,
            next(iter(table.rows)).line,
            f"no other row has the label {spellings[0]!r}, so this looks like a title or a "
            "header. Remove it, or leave out --no_header. If it is a row of the table, move it "
            "down.",
        )


def class_names(spellings: Collection[str], earlier: Collection[str]) -> list[str]:
    """One spelling for each meaning, or all those that an `earlier` part of this run kept apart."""
    kept = [label for label in spellings if label in earlier]
    others = {
        meaning(label): label
        for label in sorted(spellings, key=lambda s: (len(s), s), reverse=True)
    }
    return sorted(kept + [others[key] for key in others.keys() - set(map(meaning, kept))])


def class_numbers(spellings: list[str], classes: list[str]) -> list[int]:
    numbers = {meaning(name): n for n, name in enumerate(classes)} | {
        name: n for n, name in enumerate(classes)
    }
    return [numbers.get(label, numbers.get(meaning(label), UNSEEN)) for label in spellings]


def tell_of_unseen(unseen: Counter, rows: int, classes: list[str]) -> None:
    theirs = listed(map(repr, unseen), 5)
    ours = listed(map(repr, classes), 5)
    if unseen.total() == rows:
        raise UsageError(
            f"no held-out label is one that training has: they are {theirs}, against {ours}. "
            "Spell them alike."
        )
    if unseen:
        note(
            f"{unseen.total()} of {rows} held-out rows count as wrong, because training has no "
            f"{theirs}."
        )
