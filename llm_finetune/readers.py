"""Read a file's rows one at a time, with every value as it is written.

No types are inferred, so no row affects another. Nothing is cached.
"""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import pyarrow
from formats import Columns
from job import say

from support.runtime import UsageError
from values import DECODER, MOST_CHARACTERS, MOST_TURNS, TOO_LONG, texts_in

Reader = Callable[[IO[bytes], Columns], Iterator[Any]]

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"
MOST_LINES_ABOVE_HEADER = 20
NOT_SPACE = re.compile(r"\S")
# The start of a file such as {"version": 2, "data": [{...}, {...}]}, up to its list of rows.
WRAPPER = re.compile(
    r'\{\s*("[^"]*"\s*:\s*("[^"]*"|[\w.+-]+)\s*,\s*)*'
    r'"(?P<key>data|rows|examples|records|instances|items|train)"\s*:\s*(?=\[\s*\{)'
)


def decoded(file: IO[bytes], newline: str | None = None) -> IO[str]:
    return io.TextIOWrapper(file, "utf-8-sig", newline=newline)


def lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MOST_CHARACTERS + 1):
        if len(line) > MOST_CHARACTERS:
            raise UsageError(TOO_LONG)
        yield line


def text_rows(file: IO[bytes], _columns: Columns) -> Iterator[Any]:
    for line in lines(decoded(file)):
        yield {"text": line.removesuffix("\n")}


class JsonText:
    """Takes values from the start of a file, and holds little more of it than one value."""

    def __init__(self, file: IO[str]) -> None:
        self.file = file
        self.text = ""
        self.start = 0

    def read_more(self) -> bool:
        self.text = self.text[self.start :]
        self.start = 0
        if len(self.text) > MOST_CHARACTERS:
            raise UsageError(TOO_LONG)
        more = self.file.read(max(len(self.text), 2**16))
        self.text += more
        return bool(more)

    def next_character(self) -> str:
        """Past any spaces. It is empty at the end of the file."""
        while not (found := NOT_SPACE.search(self.text, self.start)):
            self.start = len(self.text)
            if not self.read_more():
                return ""
        self.start = found.start()
        return found[0]

    def skip(self, character: str) -> bool:
        is_next = self.next_character() == character
        if is_next:
            self.start += 1
        return is_next

    def value(self) -> Any:
        self.next_character()
        while True:
            try:
                value, self.start = DECODER.raw_decode(self.text, self.start)
                return value
            except json.JSONDecodeError as error:
                # An error in the last line may only mean that the rest has not been read.
                if "\n" in self.text[error.pos :] or not self.read_more():
                    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
                    raise UsageError(f"it is not JSON near {near!r} ({error.msg})") from None

    def items(self) -> Iterator[Any]:
        """Of the list that comes next."""
        self.skip("[")
        while not self.skip("]"):
            yield self.value()
            self.skip(",")


def json_lines_rows(file: IO[bytes], columns: Columns) -> Iterator[Any]:
    return values_as_rows(JsonText(decoded(file)), columns)


def values_as_rows(text: JsonText, columns: Columns) -> Iterator[Any]:
    """One value after another. A list holds rows, unless it holds turns."""
    while character := text.next_character():
        if character != "[":
            yield text.value()
            continue
        items = text.items()
        for item in items:
            if columns.is_turn(item):
                yield [item, *itertools.islice(items, MOST_TURNS)]
            else:
                yield item


def json_document_rows(file: IO[bytes], columns: Columns) -> Iterator[Any]:
    """A .json file may also be one object that wraps the list of rows."""
    text = JsonText(decoded(file))
    text.next_character()
    wrapper = WRAPPER.match(text.text, text.start)
    if not wrapper or wrapper["key"] in columns.renamed.values():
        yield from values_as_rows(text, columns)
        return
    text.start = wrapper.end()
    yield from text.items()
    while text.skip(","):
        key = text.value()
        text.skip(":")
        if isinstance(text.value(), list):
            raise UsageError(f"{key!r} is a second list. Give each list of rows its own file")
    if not text.skip("}") or text.next_character():
        raise UsageError(f"more follows the rows in {wrapper['key']!r}. Name JSON lines .jsonl")


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def find_header(first_lines: list[str], columns: Columns) -> tuple[int, str]:
    """The line and the separator that give the most known columns, or else the most columns.

    A title above the header has fewer cells than it, so a row of data is never taken for it.
    """
    candidates = {}
    for separator in SEPARATORS:
        widest = 0
        for number, line in enumerate(first_lines):
            names = filled(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            if len(names) > widest or len(names) == widest == 1:
                _, used = columns.match(tuple(names))
                candidates[number, separator] = (len(used), len(names), -number)
            widest = max(widest, len(names))
    return max(candidates, key=candidates.__getitem__, default=(0, ","))


def csv_rows(file: IO[bytes], columns: Columns) -> Iterator[Any]:
    """Every cell stays text. Otherwise 007 would become 7, and "None" an empty cell."""
    csv.field_size_limit(MOST_CHARACTERS)
    rest = lines(decoded(file, newline=""))
    first_lines = list(itertools.islice(rest, MOST_LINES_ABOVE_HEADER + 1))
    if not first_lines:
        return
    start, separator = find_header(first_lines, columns)
    if title := "".join(first_lines[:start]).strip(SEPARATORS + " \r\n"):
        say(f"note: {title!r:.60} is above the header, and is not read.")
    header_line = first_lines[start]
    if separator not in header_line:  # With one column, a comma is part of the text.
        separator = NO_SEPARATOR
    table = csv.reader(
        itertools.chain(first_lines[start:], rest),
        delimiter=separator,
        skipinitialspace=f"{separator} " in header_line,
        strict=True,
    )
    header = next(table)
    names = [name.strip() or f"(column {number})" for number, name in enumerate(header, 1)]
    _, used = columns.match(tuple(names))
    for name in used.values():
        if names.count(name) > 1:
            raise UsageError(f"two columns are named {name!r}. Rename one")
    for cells in table:
        if filled(cells[len(header) :]):
            raise UsageError(
                f"line {start + table.line_num} has {len(cells)} cells, and the header has "
                f"{len(header)}. Put quotes around a cell that holds {separator!r}"
            )
        if filled(cells) and (cells != header or len(header) == 1):  # Joined files repeat it.
            yield dict(itertools.zip_longest(names, cells[: len(names)]))


def from_table(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as nulls. Its dates become text."""
    if isinstance(value, dict):
        return {key: from_table(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [from_table(item) for item in value]
    if isinstance(value, Decimal):
        return DECODER.decode(str(value))
    return value.isoformat() if hasattr(value, "isoformat") else value


def parquet_rows(file: IO[bytes], columns: Columns) -> Iterator[Any]:
    import datasets
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    _, used = columns.match(tuple(table.schema_arrow.names))
    # `datasets` writes an object of no fixed shape as JSON text, and notes that in the schema.
    features = datasets.Features.from_arrow_schema(table.schema_arrow)
    features = datasets.Features({name: features[name] for name in used.values()})
    for batch in table.iter_batches(batch_size=64, use_threads=False):
        for row in batch.to_pylist():
            row = {name: from_table(value) for name, value in row.items()}
            yield row | features.decode_example({name: row[name] for name in features})


def unzipped(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    names = [name for name in names if not name.endswith("/")]
    if len(names) != 1:
        raise UsageError(f"it holds {len(names)} files. Unpack it, and name the directory")
    return archive.open(names[0])


READERS: dict[str, Reader] = {
    ".json": json_document_rows,
    ".jsonl": json_lines_rows,
    ".ndjson": json_lines_rows,
    ".csv": csv_rows,
    ".tsv": csv_rows,
    ".parquet": parquet_rows,
    ".txt": text_rows,
}
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pyarrow.CompressedInputStream(file, "zstd"),
    ".zip": unzipped,
}
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def reader_for(path: Path) -> Reader | None:
    suffixes = [suffix for suffix in map(str.lower, path.suffixes) if suffix not in DECOMPRESSORS]
    return READERS.get(suffixes[-1]) if suffixes else None


def opened(file: Path | str) -> IO[bytes]:
    if isinstance(file, Path):
        return file.open("rb")
    from huggingface_hub import HfFileSystem

    return HfFileSystem().open(file, "rb")


def rows_of(file: Path | str, columns: Columns) -> Iterator[tuple[str, Any]]:
    """Each row, with its place in words."""
    reader = reader_for(Path(file))
    if reader is None:
        raise UsageError(f"cannot read {file}: its name should end in one of {', '.join(READERS)}.")
    decompressed = DECOMPRESSORS.get(Path(file).suffix.lower(), contextlib.nullcontext)
    count = 0
    try:
        with opened(file) as stored, decompressed(stored) as content:
            for row in reader(content, columns):
                if sum(map(len, texts_in(row))) > MOST_CHARACTERS:
                    raise UsageError(TOO_LONG)
                count += 1
                yield f"row {count} of {file}", row
    except UnicodeDecodeError as error:
        raise UsageError(f"cannot read {file}: {error}. Save it as UTF-8.") from None
    except (UsageError, ValueError, RecursionError, csv.Error, *DAMAGE) as error:
        raise UsageError(f"cannot read row {count + 1} of {file}: {error}.") from None
    if count == 0:
        raise UsageError(f"cannot read {file}: it has no rows.")
