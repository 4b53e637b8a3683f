"""Pick the label and the feature columns out of a user's table."""

import io
import itertools
from argparse import ArgumentTypeError, Namespace
from dataclasses import dataclass
from pathlib import Path

from delimited import LONGEST_CELL, Row, Rows, filled_width, find_layout, without_hint
from support.runtime import Parser, UsageError, note
from support.text import TextFile

LABEL_NAMES = ("label", "class", "category", "target")


def one_character(text: str) -> str:
    if len(text := {"tab": "\t", "\\t": "\t"}.get(text, text)) != 1 or text in '" \r\n':
        raise ArgumentTypeError(
            f"needs one character other than a quote or a space, or tab, not {text!r}"
        )
    return text


def add_format_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--no_header", action="store_true", help="the columns are called 1, 2, 3..."
    )
    parser.add_argument(
        "--delimiter", type=one_character, help="between cells (default: , ; | or tab)"
    )
    parser.add_argument(
        "--quotes", choices=["auto", "csv", "none"], default="auto", help="none keeps quotes"
    )
    parser.add_argument("--encoding", help="text encoding (default: UTF-8)")
    parser.add_argument(
        "--decimal", choices=".,", help="mark before a number's fraction (default: as shown)"
    )
    parser.add_argument(
        "--date_format", action="append", help="for dates that are not ISO: %%d/%%m/%%Y, say"
    )


def plain(name: str) -> str:
    return " ".join(name.split()).casefold()


@dataclass
class Table:
    path: Path
    names: list[str]  # An unnamed column, such as a data frame's index, is "".
    rows: Rows | list[Row]  # Empty if no header was found.
    delimiter: str = ","
    filled: int = 0  # How many columns there are, up to the last that has anything in it.
    # No header was found, and `names` are from the row that looked most like one.
    guessed: bool = False

    def listing(self) -> str:
        names = ", ".join(name[:40] for name in self.names if name)
        advice = (
            ". If that is no header, give --no_header, and name the columns by number"
            * self.guessed
        )
        return f"Its columns are: {names}{advice}"

    def place(self, name: str) -> int:
        if (found := self.names.count(plain(name))) != 1 or self.guessed:
            twice = f"has {found} columns called {name!r}: rename one"
            raise UsageError(
                f"{self.path} {twice if found > 1 else f'has no column {name!r}'}. "
                f"{self.listing()}."
            )
        return self.names.index(plain(name))

    def column(self, name: str) -> list[str]:
        place = self.place(name)
        return [row.cells[place] for row in self.rows]

    def label_name(self, given: str | None) -> str:
        found = [plain(given)] if given else [name for name in LABEL_NAMES if name in self.names]
        if len(found) != 1:
            problem = (
                f"has both {' and '.join(found)}"
                if found
                else f"has no column called {'/'.join(LABEL_NAMES)}"
            )
            raise UsageError(
                f"{self.path} {problem}. Name the label with --label. {self.listing()}."
            )
        return found[0]

    def feature_names(self, given: list[str] | None, label: str) -> list[str]:
        """Sorted, so that the order of a file's columns does not matter.

        `given` may hold comma lists.
        """
        names = [name for name in self.names if name and name != label]
        if given:
            listed = [[word] if plain(word) in self.names else word.split(",") for word in given]
            names = [plain(name) for words in listed for name in words if plain(name)]
        if label in names or not names:
            raise UsageError(
                f"--columns needs columns of {self.path} other than the label. {self.listing()}."
            )
        return sorted(set(names))


def looks_like_data(cells: list[str], name: str) -> bool:
    """Whether a `name` such as 3 is more likely a column's place.

    A data frame's header counts up: 0, 1, 2.
    """
    if not (name.isdecimal() and len(name) < 6 and int(name) <= len(cells)):
        return False
    numbers = [int(cell) if cell.isdecimal() and len(cell) < 6 else None for cell in cells]
    return not any(a is not None and b == a + 1 for a, b in itertools.pairwise(numbers)) or any(
        a is not None and b is not None and b != a + 1 for a, b in itertools.pairwise(numbers)
    )


def open_table(path: Path, args: Namespace, looked_for: list[str], narrowest: int = 2) -> Table:
    """The header is the first row, `narrowest` or more wide, that has one of the names
    `looked_for`.

    The rows stay in the file.
    """

    def is_header(cells: list[str]) -> bool:
        names = [plain(cell) for cell in cells if cell]
        found = [name for name in looked_for if plain(name) in names]
        return (
            len(names) >= narrowest
            and bool(found)
            and not (len(looked_for) == 1 and looks_like_data(cells, *found))
        )

    file = TextFile(path, args.encoding)
    top = io.StringIO()
    for line in itertools.takewhile(lambda _: top.tell() < 2 * LONGEST_CELL, file):
        top.write(line)
    text, hint = without_hint(top.getvalue())
    layout = find_layout(text, path, args.delimiter or hint, None if args.no_header else is_header)
    first = layout.first
    width = len(layout.first.cells) if args.no_header else filled_width(layout.first)
    names = [
        str(n + 1) if args.no_header else plain(cell) for n, cell in enumerate(first.cells[:width])
    ]
    if not (layout.recognised or args.no_header):
        # The caller will miss its column, and list these.
        return Table(path, names, [], guessed=True)
    if any(line.strip() for line in text.split("\n", first.line - 1)[:-1]):
        note(f"{path}: the table starts at line {first.line}, and the lines above it are not read.")
    if not (rows := Rows(file, path, layout, width, args.quotes, header=not args.no_header)):
        raise UsageError(f"{path} has a header and no rows. Give a table that has some.")
    for place in (place for place, name in enumerate(names) if not name):
        note(f"{path}: column {place + 1} has no name, and is not used.")
    if wider := sum(number for filled, number in rows.filled_widths.items() if filled > width):
        note(
            f"{path}: {wider} rows have cells after column {width}, which have no name and are "
            "not used."
        )
    return Table(path, names, rows, layout.delimiter, max(rows.filled_widths))
