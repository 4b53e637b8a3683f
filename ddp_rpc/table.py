"""Pick the label and the feature columns out of a user's table."""

from argparse import ArgumentTypeError, Namespace
from dataclasses import dataclass
from pathlib import Path

from delimited import BadRow, Row, filled_width, find_layout, read_rows, without_hint
from support.cli import Parser
from support.errors import UsageError
from support.text_files import note, read_text

LABEL_NAMES = ("label", "class", "category", "target")
MOST_CLASSES = 10_000


def one_character(text: str) -> str:
    if len(text := {"tab": "\t", "\\t": "\t"}.get(text, text)) != 1 or text in '" \r\n':
        raise ArgumentTypeError(f"needs one character other than a quote or a space, or tab, not {text!r}")
    return text


def add_format_arguments(parser: Parser) -> None:
    parser.add_argument("--no_header", action="store_true", help="the columns are called 1, 2, 3...")
    parser.add_argument("--delimiter", type=one_character, help="(default: whichever of , ; | and tab fits)")
    parser.add_argument("--quotes", choices=["auto", "csv", "none"], default="auto", help="none: they are text")
    parser.add_argument("--encoding", help="without a byte-order mark (default: UTF-8, else Windows-1252)")


def plain(name: str) -> str:
    return " ".join(name.split()).casefold()


@dataclass
class Table:
    path: Path
    names: list[str]  # An unnamed column, such as a data frame's index, is "".
    rows: list[Row]

    def listing(self) -> str:
        return "Its columns are: " + ", ".join(name[:40] for name in self.names if name)

    def column(self, name: str) -> list[str]:
        if (found := self.names.count(plain(name))) != 1:
            problem = f"has {found} columns called {name!r}: rename one" if found else f"has no column {name!r}"
            raise UsageError(f"{self.path} {problem}. {self.listing()}.")
        index = self.names.index(plain(name))
        return [row.cells[index] for row in self.rows]

    def label_name(self, given: str | None) -> str:
        found = [plain(given)] if given else [name for name in LABEL_NAMES if name in self.names]
        if len(found) != 1:
            problem = (
                f"has both {' and '.join(found)}" if found else f"has no column called {'/'.join(LABEL_NAMES)}"
            )
            raise UsageError(f"{self.path} {problem}. Name the label with --label. {self.listing()}.")
        return found[0]

    def feature_names(self, given: list[str] | None, label: str) -> list[str]:
        """Sorted, so that the order of a file's columns does not matter. `given` may hold comma lists."""
        names = [name for name in self.names if name and name != label]
        if given:
            listed = [[word] if plain(word) in self.names else word.split(",") for word in given]
            names = [plain(name) for words in listed for name in words if plain(name)]
        if label in names or not names:
            raise UsageError(f"--columns needs columns of {self.path} other than the label. {self.listing()}.")
        return sorted(set(names))

    def labels(self, name: str) -> list[str]:
        labels = [" ".join(label.split()) for label in self.column(name)]
        for row, label in zip(self.rows, labels, strict=True):
            if not label:
                raise BadRow(
                    self.path, row.line, f"the label ({name}) is empty. Fill it in, or remove the row."
                )
        return labels

    def require_classes(self, name: str) -> None:
        classes, where = set(self.labels(name)), f"the column {name!r} of {self.path}"
        if len(classes) == 1:
            raise UsageError(f"{where} has only one class, {min(classes)!r}. Check --label, or add rows.")
        if len(self.rows) >= 20 and len(classes) > len(self.rows) / 2:
            raise UsageError(
                f"{where} has {len(classes)} values in {len(self.rows)} rows, so it looks like an id. "
                "Name a column of classes with --label."
            )
        if len(classes) > MOST_CLASSES:
            raise UsageError(
                f"{where} has {len(classes):,} classes, over the limit of {MOST_CLASSES:,}. Merge some."
            )
        if len({label.casefold() for label in classes}) < len(classes):
            note(f"{where} has labels that differ only in case. They count as different classes.")


def read_table(path: Path, args: Namespace, looked_for: list[str], narrowest: int = 2) -> Table:
    """The header is the first row, `narrowest` or more wide, that has one of the names `looked_for`."""

    def is_header(cells: list[str]) -> bool:
        names = [plain(cell) for cell in cells if cell]
        return len(names) >= narrowest and any(plain(name) in names for name in looked_for)

    text, hint = without_hint(read_text(path, args.encoding, or_windows=True))
    layout = find_layout(text, path, args.delimiter or hint, None if args.no_header else is_header)
    if args.no_header:
        names = [str(number + 1) for number in range(len(layout.first.cells))]
        return Table(path, names, read_rows(text, path, layout, len(names), args.quotes))

    names = [plain(cell) for cell in layout.first.cells[: filled_width(layout.first)]]
    if not layout.recognised:
        return Table(path, names, [])  # The caller will miss its column, and list these.
    if any(line.strip() for line in text.split("\n", layout.first.line - 1)[:-1]):
        note(f"{path}: line {layout.first.line} is the header, and the lines above it are not read.")
    header, *rows = read_rows(text, path, layout, len(names), args.quotes)
    if not rows:
        raise UsageError(f"{path} has a header and no rows. Give a table that has some.")
    if "" in names and any(row.cells[names.index("")] for row in rows):
        note(f"{path}: column {names.index('') + 1} has no name, and is not used.")
    for row in rows:
        if len(names) > 1 and row.cells == header.cells:
            raise BadRow(path, row.line, "the header is repeated here. Remove this line.")
    return Table(path, names, rows)
