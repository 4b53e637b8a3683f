"""Read named columns from a CSV file that has a header."""

import csv
import io
import zlib
from collections.abc import Sequence
from pathlib import Path

from ..runtime import UsageError, read_text
from .sources import remember


def read_columns(
    path: Path, wanted: Sequence[Sequence[str]], encoding: str | None
) -> list[tuple[str, ...]]:
    """A tuple of cells for each row.

    Each column is `wanted` under one of several names, in any case.
    """
    text = read_text(path, encoding).lstrip("\n")
    delimiter = max(",;\t|", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [name.strip().casefold() for name in next(reader, [])]
        places = [column(path, header, names) for names in wanted]
        rows = []
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not any(cells):
                continue
            if len(cells) <= max(places) or any(cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells, where the header has {len(header)}")
            if [cell.casefold() for cell in cells] == header:
                raise csv.Error("the header is repeated")
            if empty := [header[place] for place in places if not cells[place]]:
                raise csv.Error(f"the {empty[0]} is empty")
            rows.append(tuple(cells[place] for place in places))
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {reader.line_num}: {error}. Fix or remove that row."
        ) from error
    if not rows:
        raise UsageError(f"{path} has a header and no rows. Give a table that has some.")
    checksum = 0
    for row in rows:
        checksum = zlib.crc32(ascii(row).encode(), checksum)
    remember(path, checksum)
    return rows


def column(path: Path, header: list[str], names: Sequence[str]) -> int:
    found = [
        place for place, name in enumerate(header) if name in [each.casefold() for each in names]
    ]
    if len(found) != 1:
        raise UsageError(
            f"{path} has {len(found)} columns called {' or '.join(names)}, and needs one. Its "
            f"first line must be a header, and has: {', '.join(name[:30] for name in header)}. "
            "See --help to name a column."
        )
    return found[0]
