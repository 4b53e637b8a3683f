"""Find out what a data file holds, and cut it into parts that can be read one by one."""

import hashlib
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime import UsageError
from ..text import LONGEST_LINE, ByteFile, TextFile, tidied

LARGEST = 1 << 40
PART_SIZES = (1 << 18, 1 << 23)  # The least and most characters that a part aims at.
CONTEXT = 512  # Characters on each side of a cut that are tokenised with it.
KINDS = {"documents": ("text",), "examples": ("prompt", "completion")}
CHAT_KEYS = ("messages", "conversations", "prompt")
FIX = 'Give each line an object with "text", or each one with "prompt" and "completion".'
COLUMN_HEADINGS = r'("?\w*"?[,;\t])*"?(prompt|text)"?([,;\t]"?\w+"?)*'
JSON_ARRAY = r'\[\s*(\{\s*"|"[^"]*"\s*[,\]])'


class BadLine(UsageError):
    """It spoils only its own part."""


class Part(NamedTuple):
    position: int  # As `tell` gives it.
    characters: int
    first_line: int
    digest: str
    # For plain text, the neighbours' ends. They are also empty at the ends of the file.
    before: str
    after: str


def not_for_this_series(where: object, what: str, or_else: str = "") -> UsageError:
    return UsageError(
        f"{where} holds {what}, and this series reads only plain text and JSON lines with "
        f'"text", or "prompt" and "completion". Convert it, or use llm_finetune.{or_else}'
    )


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def parse(line: str) -> Any:
    try:
        return json.loads(line.strip("\ufeff\x1a \n"))
    except (ValueError, RecursionError):
        return None


class Corpus(ByteFile):
    """Unlike a TextFile, it is not read through when it is opened."""

    largest = LARGEST

    def __init__(self, path: Path, encoding: str | None, as_text: bool) -> None:
        super().__init__(path)
        self.encoding = encoding
        self.as_text = as_text

    def changed(self) -> UsageError:
        return UsageError(
            f"{self.path} changed while it was tokenised. Run this again when it is complete."
        )

    @contextmanager
    def open_text(self) -> Iterator[io.TextIOWrapper]:
        with self.open_bytes() as file:
            start = file.read(8)
            file.seek(0)
            if start.startswith((b"PAR1\x15", b"ARROW1\0")) or self.path.suffix == ".arrow":
                raise not_for_this_series(self.path, "a Parquet or Arrow table")
            yield io.TextIOWrapper(file, self.encoding or "utf-8")

    def scan(self) -> tuple[str, list[Part]]:
        """The kind of file, and its parts, from one reading."""
        size = self.path.stat().st_size if self.path.is_file() else 0
        self.refuse_if_too_large(size)
        part_size = min(max(1 << (size // 128).bit_length(), PART_SIZES[0]), PART_SIZES[1])
        try:
            with self.open_text() as text:
                kind = self.kind_of(text)
                text.seek(0)
                return kind, self.cut(text, kind, part_size) if kind != "empty" else []
        except (UnicodeError, LookupError):
            CheckedText(self.path, self.encoding, self._piped)  # It raises, with cause and place.
            raise self.changed() from None

    def refuse_if_too_large(self, size: int) -> None:
        if size > self.largest:
            raise UsageError(f"{self.path} holds more than 1 TiB of text. Split it into files.")

    def kind_of(self, text: io.TextIOWrapper) -> str:
        """One of "text", "documents", "examples" and "empty"."""
        start = ""
        while not start and (piece := text.read(4096)):
            start = piece.lstrip("\ufeff").lstrip()
        start += text.read(4096)
        if "\0" in start or start.startswith("%PDF-"):
            raise UnicodeError
        if not start:
            return "empty"
        if self.as_text:
            return "text"
        first_line = start.partition("\n")[0]
        suffixes = set(Path(self.path.name.lower()).suffixes)
        or_else = " To train on it as prose, give --as_text."
        headings = re.fullmatch(COLUMN_HEADINGS, first_line.replace(", ", ","), re.IGNORECASE)
        if suffixes & {".csv", ".tsv"} or (headings and not first_line.isalpha()):
            raise not_for_this_series(self.path, "a CSV or TSV table", or_else)
        if re.match(JSON_ARRAY, start):
            raise not_for_this_series(self.path, "a JSON array", or_else)
        if not (re.match(r'\{\s*"', start) or suffixes & {".jsonl", ".ndjson", ".json"}):
            return "text"
        first = parse(first_line if "\n" in start else start + text.readline(LONGEST_LINE))
        keys = first.keys() if isinstance(first, dict) else ()
        is_example = "completion" in keys or ("prompt" in keys and "text" not in keys)
        return "examples" if is_example else "documents"

    def cut(self, text: io.TextIOWrapper, kind: str, part_size: int) -> list[Part]:
        parts: list[Part] = []
        position = text.tell()
        line = 1
        characters = 0
        before = ""
        while content := self.next_part(text, kind, part_size):
            if "\0" in content:
                raise UnicodeError
            characters += len(content)
            self.refuse_if_too_large(characters)
            if kind == "text" and parts:
                parts[-1] = parts[-1]._replace(after=content[:CONTEXT])
            parts.append(Part(position, len(content), line, digest_of(content), before, ""))
            if kind == "text":
                before = content[-CONTEXT:]
            position = text.tell()
            line += content.count("\n")
        return parts

    def next_part(self, text: io.TextIOWrapper, kind: str, part_size: int) -> str:
        """It ends at a line that is chosen by its content, so an edit leaves other parts alone."""
        longest = part_size if kind == "text" else LONGEST_LINE
        pieces = [text.read(part_size)]
        extra = 0
        while extra < part_size and (line := text.readline(longest)):
            if len(line) == LONGEST_LINE:
                raise UsageError(
                    f"{self.path} has a line over {LONGEST_LINE:,} characters long. Break it up."
                )
            pieces.append(line)
            extra += len(line)
            is_whole_line = len(pieces) > 2
            if is_whole_line and zlib.crc32(line.encode()) % (part_size // 8) < len(line):
                break
        return "".join(pieces)

    def read(self, text: io.TextIOWrapper, part: Part) -> str:
        try:
            if text.tell() != part.position:  # Even a small step back makes gzip start again.
                text.seek(part.position)
            content = text.read(part.characters)
        except (UnicodeError, OSError) as error:  # It could be decoded when it was scanned.
            raise self.changed() from error
        if digest_of(content) != part.digest:
            raise self.changed()
        return content

    def records(self, content: str, part: Part, kind: str) -> list[list[str]]:
        """The texts of each JSON line."""
        lines = enumerate(content.split("\n"), part.first_line)
        try:
            return [
                texts_of(parse(line), KINDS[kind], f"{self.path}, line {number}")
                for number, line in lines
                if line.strip("\ufeff\x1a").strip()
            ]
        except UsageError as error:
            raise BadLine(str(error)) from error


class CheckedText(TextFile):
    """Making one reads the whole file, and explains whatever keeps it from being text."""

    largest = LARGEST

    def __init__(self, path: Path, encoding: str | None, piped: bytes | None) -> None:
        self.content = piped
        super().__init__(path, encoding)

    def open_bytes(self) -> Any:
        self._piped = self.content  # A pipe cannot be read again.
        return super().open_bytes()


def texts_of(record: Any, keys: tuple[str, ...], where: str) -> list[str]:
    if not isinstance(record, dict):
        raise UsageError(f"{where}: this is not a JSON object on one line. {FIX}")
    if lacking := [key for key in keys if not isinstance(record.get(key), str)]:
        if any(isinstance(record.get(key), list) for key in CHAT_KEYS):
            raise not_for_this_series(where, "a conversation")
        raise UsageError(f'{where}: "{lacking[0]}" is missing, or is not a string. {FIX}')
    if "text" in keys and "completion" in record:
        raise UsageError(f"{where}: the first line had no completion. {FIX}")
    texts = [tidied(record[key]) for key in keys]
    try:
        "".join(texts).encode()
    except UnicodeError as error:
        raise UsageError(f"{where}: it has an unpaired Unicode surrogate. Remove it.") from error
    return texts
