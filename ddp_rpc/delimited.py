"""Split a CSV or TSV file into rows: find its delimiter, its header and how it uses quotes."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from support.errors import UsageError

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


def split(text: str, path: Path, delimiter: str, quotes: bool, strict: bool = True) -> Iterator[Row]:
    """The rows that are not blank, with the spaces around their cells removed."""
    csv.field_size_limit(LONGEST_CELL)
    reader = csv.reader(
        io.StringIO(text),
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
                f"a cell is over the limit of {LONGEST_CELL:,} characters. Shorten it, or close its quote."
            )
        else:
            problem = (
                'a quote is not closed at the end of its cell. Write "" inside quotes, or use --quotes none.'
            )
        raise BadRow(path, line, problem) from error


def filled_width(row: Row) -> int:
    return max(i for i, cell in enumerate(row.cells) if cell) + 1


def fits(row: Row, width: int) -> bool:
    return len(row.cells) >= width and not any(row.cells[width:])


def judge(text: str, path: Path, delimiter: str, is_header: Callable[[list[str]], bool] | None) -> Layout:
    layouts: list[Layout] = []
    start = text[: 2 * LONGEST_CELL]
    for quotes in (True, False):
        rows: list[Row] = []
        try:
            for row in itertools.islice(split(start, path, delimiter, quotes, strict=False), ROWS_TO_JUDGE_BY):
                rows.append(row)
        except BadRow:
            if not rows and not quotes and not layouts:
                raise
        if not rows:
            continue
        usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
        top = rows[: MOST_TITLE_ROWS + 1] if is_header else rows[:1]
        named = [row for row in top if is_header and is_header(row.cells)]
        first = (named or [row for row in top if filled_width(row) == usual] or top)[0]
        width = filled_width(first) if is_header else len(first.cells)
        below = [fits(row, width) for row in rows if row.line >= first.line]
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
            f"{path} splits evenly on {best.delimiter!r} and {others[0].delimiter!r}. Give --delimiter."
        )
    return best


def without_hint(text: str) -> tuple[str, str | None]:
    """Excel's first line `sep=;` names the delimiter."""
    hint = re.match(r'"?sep=(.)"?\n', text)
    return ("\n" + text[hint.end() :], hint[1]) if hint else (text, None)


def read_rows(text: str, path: Path, layout: Layout, width: int, quotes: str) -> list[Row]:
    """The layout's first row and all below it, each `width` cells wide."""
    above = re.match(rf"(?:.*\n){{{layout.first.line - 1}}}", text)
    assert above is not None
    text = "\n" * (layout.first.line - 1) + text[above.end() :]

    def read(with_quotes: bool) -> list[Row]:
        rows = []
        for row in split(text, path, layout.delimiter, with_quotes):
            if not fits(row, width):
                problem = f"{len(row.cells)} cells, where the table has {width} columns."
                raise BadRow(
                    path, row.line, f"{problem} Mend the row, or quote cells that hold {layout.delimiter!r}."
                )
            rows.append(row)
        return rows

    if quotes != "auto" or layout.delimiter != "\t" or '"' not in text:
        return read(quotes != "none")
    # Spreadsheets quote the cells of a TSV. Most other programs never do, and a quote is then just text.
    readings, failures = [], []
    for with_quotes in (True, False):
        try:
            readings.append(read(with_quotes))
        except BadRow as failure:
            failures.append(failure)
    if not readings:
        raise max(failures, key=lambda failure: failure.line)
    if len(readings[0]) != len(readings[-1]):
        line = next(row.line for row in readings[0] if any("\n" in cell for cell in row.cells))
        raise BadRow(
            path, line, "a quote here may be text, or may join lines. Say --quotes none or --quotes csv."
        )
    return readings[0]
