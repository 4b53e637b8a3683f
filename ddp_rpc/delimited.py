"""Split a CSV or TSV file into rows: find its delimiter, its header and how it uses quotes."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from support.runtime import UsageError
from support.text import with_progress

DELIMITERS = ",\t;|"
LONGEST_CELL = 1_000_000
MOST_TITLE_ROWS = 10
ROWS_TO_JUDGE_BY = 200


class Row(NamedTuple):
    line: int
    cells: list[str]


class Layout(NamedTuple):
    delimiter: str
    first: Row  # The header, or the first row of a file that has none.
    recognised: bool  # Whether that row has the columns that were looked for.
    evenness: float  # The share of rows that are as wide as it is.


class BadRow(UsageError):
    def __init__(self, path: Path, line: int, problem: str) -> None:
        super().__init__(f"{path}, line {line}: {problem}")
        self.line = line


def split(
    text: Iterable[str], path: Path, delimiter: str, quotes: bool, strict: bool = True
) -> Iterator[Row]:
    """The rows that are not blank, with the spaces around their cells removed."""
    csv.field_size_limit(LONGEST_CELL)
    reader = csv.reader(
        io.StringIO(text) if isinstance(text, str) else text,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        strict=strict,
        skipinitialspace=True,
    )
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            problem = (
                f"a cell is over the limit of {LONGEST_CELL:,} characters. Shorten it, or close "
                "its quote."
            )
        else:
            problem = (
                "a quote is not closed at the end of its cell. "
                'Write "" inside quotes, or use --quotes none.'
            )
        raise BadRow(path, line, problem) from error


def filled_width(row: Row) -> int:
    return max(i for i, cell in enumerate(row.cells) if cell) + 1


def fits(row: Row, width: int, padded: int = 0) -> bool:
    """`padded` is the width with the unnamed columns that follow the named ones."""
    return len(row.cells) >= width and (len(row.cells) == padded or not any(row.cells[width:]))


def judge(
    text: str, path: Path, delimiter: str, is_header: Callable[[list[str]], bool] | None
) -> Layout:
    layouts: list[Layout] = []
    start = text[: 2 * LONGEST_CELL]
    for quotes in (True, False):
        rows: list[Row] = []
        try:
            for row in itertools.islice(
                split(start, path, delimiter, quotes, strict=False), ROWS_TO_JUDGE_BY
            ):
                rows.append(row)
        except BadRow:
            if not rows and not quotes and not layouts:
                raise
        if not rows:
            continue
        usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
        top = rows[: MOST_TITLE_ROWS + 1]
        if not is_header:  # Only a lone cell can then be told from a row of the table.
            top = [next((row for row in top if len(row.cells) > 1 and usual > 1), top[0])]
        named = [row for row in top if is_header and is_header(row.cells)]
        first = (named or [row for row in top if filled_width(row) == usual] or top)[0]
        width = filled_width(first) if is_header else len(first.cells)
        below = [fits(row, width, len(first.cells)) for row in rows if row.line >= first.line]
        evenness = sum(below) / len(below) if named or width > 1 else 0
        layouts.append(Layout(delimiter, first, bool(named), evenness))
    if not layouts:
        raise UsageError(f"{path} is empty. Give a table that has rows.")
    return max(layouts, key=lambda layout: layout[2:])


def find_layout(
    text: str, path: Path, given: str | None, is_header: Callable[[list[str]], bool] | None
) -> Layout:
    """`is_header` recognises the header row, and is None for a file without one."""
    layouts = [judge(text, path, delimiter, is_header) for delimiter in given or DELIMITERS]
    best, *others = sorted(layouts, key=lambda layout: layout[2:], reverse=True)
    if not is_header and best.evenness == 1 and others and others[0].evenness == 1:
        raise UsageError(
            f"{path} splits evenly on {best.delimiter!r} and {others[0].delimiter!r}. Give "
            "--delimiter."
        )
    return best


def without_hint(text: str) -> tuple[str, str | None]:
    """Excel's first line `sep=;` names the delimiter."""
    hint = re.match(r'"?sep=(.)"?\n', text)
    return ("\n" + text[hint.end() :], hint[1]) if hint else (text, None)


class Rows:
    """The rows from the layout's first on, each at least `width` cells wide, read anew for each
    loop over them.

    Making this checks them all. With `header`, the first is left out.
    """

    def __init__(
        self,
        lines: Iterable[str],
        path: Path,
        layout: Layout,
        width: int,
        quotes: str,
        header: bool = False,
    ) -> None:
        self.lines = lines
        self.path = path
        self.layout = layout
        self.width = width
        self.header = header
        # Spreadsheets quote the cells of a TSV. Most other programs never do, and a quote is then
        # just text.
        unsure = (
            quotes == "auto" and layout.delimiter == "\t" and any('"' in line for line in lines)
        )
        readings = {}
        failures = []
        for self.quotes in (True, False) if unsure else (quotes != "none",):
            try:
                readings[self.quotes] = Counter(map(filled_width, self))
            except BadRow as failure:
                failures.append(failure)
        if not readings:
            raise max(failures, key=lambda failure: failure.line)
        self.quotes = max(readings)
        self.filled_widths = readings[max(readings)]
        if len(self) != readings[min(readings)].total():
            line = next(row.line for row in self if any("\n" in cell for cell in row.cells))
            raise BadRow(
                path,
                line,
                "a quote here may be text, or may join lines. Say --quotes none or --quotes csv.",
            )

    def __len__(self) -> int:
        return self.filled_widths.total()

    def __iter__(self) -> Iterator[Row]:
        first = self.layout.first
        delimiter = self.layout.delimiter
        lines = with_progress(self.lines, getattr(self.lines, "lines", 0), self.path.name, "line")
        below = (line if number >= first.line else "\n" for number, line in enumerate(lines, 1))
        rows = split(below, self.path, delimiter, self.quotes)
        header = next(rows).cells if self.header else []
        for row in rows:
            if not fits(row, self.width, len(header)):
                problem = f"{len(row.cells)} cells, where the table has {self.width} columns."
                raise BadRow(
                    self.path,
                    row.line,
                    f"{problem} Mend the row, or quote cells that hold {delimiter!r}.",
                )
            if self.width > 1 and row.cells == header:
                raise BadRow(self.path, row.line, "the header is repeated here. Remove this line.")
            yield row
