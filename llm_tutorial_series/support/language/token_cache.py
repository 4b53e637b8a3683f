"""Tokenise files in parts, each cached under the name of its content.

Any number of processes may run this at once, in one job or in several. Each takes the parts that
no other has locked. A lock ends with its process, so a kill loses only the parts under way.
"""

import contextlib
import hashlib
import itertools
import json
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..runtime import UsageError, say
from ..saving import lock, write_atomically
from ..text import with_progress
from .corpus import BadLine, Corpus, Part
from .encoding import encode_documents, encode_examples, encode_text
from .stored_tokens import Block, checksum_of, lengths_of
from .tokenizing import Bytes

VERSION = 2  # Raise it when the same text would give other parts or tokens.


class CachedFile(NamedTuple):
    source: Path
    kind: str
    tokens: list[Block]
    spans: list[Block]  # Only examples have any rows here.


def name_of(*facts: Any) -> str:
    return hashlib.sha256(json.dumps([VERSION, *facts]).encode()).hexdigest()[:32]


def stamp_of(path: Path) -> list[int] | None:
    """An edit can restore a file's size and modification time, but not its change time."""
    if not path.is_file():  # A pipe, or nothing.
        return None
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def read_record(path: Path) -> Any:
    """None if it is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        name, content = json.loads(path.read_bytes())
        if name == name_of(content):
            return content
    return None


class TokenCache:
    def __init__(self, directory: Path, tokenizer: Bytes) -> None:
        self.directory = directory
        self.tokenizer = tokenizer
        with contextlib.suppress(OSError):  # It is reported if anything has to be written.
            directory.mkdir(parents=True, exist_ok=True)
        self.writable = directory.is_dir() and os.access(directory, os.W_OK)

    def write_record(self, path: Path, content: Any) -> None:
        if self.writable:
            write_atomically(path, json.dumps([name_of(content), content]).encode())

    @contextlib.contextmanager
    def claim(self, path: Path, wait: bool) -> Iterator[bool]:
        """Whether this process may now make `path`."""
        if not self.writable:
            yield True
            return
        lock_path = path.with_suffix(".lock")
        held = lock(lock_path, wait=False)
        if held is None and wait:
            line = f"Waiting for another rank or job, which is tokenising and holds {lock_path}."
            notice = threading.Timer(2, say, [line])  # A short wait is not worth a line.
            notice.start()
            held = lock(lock_path, wait=True)
            notice.cancel()
        with held or contextlib.nullcontext():
            yield held is not None

    def share(
        self, paths: list[Path], find: Callable[[int], Any], make: Callable[[int], Any]
    ) -> Any:
        """For each path's number, what `find` gives, or else what `make` does, here or elsewhere.

        Ranks begin at different places, and wait for a lock only when nothing else is left.
        """
        results: list[Any] = [None] * len(paths)
        first = len(paths) * int(os.environ.get("RANK", 0)) // int(os.environ.get("WORLD_SIZE", 1))
        order = [*range(first, len(paths)), *range(first)]
        for wait in (False, True):
            left = [number for number in order if results[number] is None]
            for number in with_progress(left, len(left), "the data", "part"):
                results[number] = find(number)
                if results[number] is None:
                    with self.claim(paths[number], wait) as ours:
                        if ours:
                            results[number] = find(number) or make(number)
        return results

    def scan(self, files: list[Corpus], stamps: list[Any]) -> list[tuple[str, list[Part]]]:
        """Each file's kind and parts. A file whose stamp is known is not read at all."""
        names = [
            name_of(str(file.path.resolve()), file.path.name, file.encoding, file.as_text, stamp)
            for file, stamp in zip(files, stamps, strict=True)
        ]
        paths = [self.directory / f"{name}.parts" for name in names]

        def make(number: int) -> Any:
            found = files[number].scan()
            if stamp_of(files[number].path) != stamps[number]:
                raise files[number].changed()
            if stamps[number]:
                self.write_record(paths[number], found)
            return found

        scans = self.share(paths, lambda number: read_record(paths[number]), make)
        return [(kind, [Part(*part) for part in parts]) for kind, parts in scans]

    def path_of(self, kind: str, part: Part) -> Path:
        name = name_of(self.tokenizer.identity, kind, part.before, part.digest, part.after)
        return self.directory / f"{name}.tokens"

    def write_part(self, path: Path, file: Corpus, kind: str, part: Part, content: str) -> Any:
        spans = np.zeros((0, 3), np.int64)
        if kind == "text":
            tokens = encode_text(self.tokenizer, content, part)
        elif kind == "documents":
            tokens = encode_documents(self.tokenizer, file.records(content, part, kind))
        else:
            tokens, spans = encode_examples(self.tokenizer, file.records(content, part, kind))
        write_atomically(path, tokens.tobytes() + spans.tobytes())
        record = summary(path, tokens, spans)
        self.write_record(path.with_suffix(".json"), record)  # Last: this makes the part count.
        return record

    def verify(self, path: Path) -> Any:
        """The record of a part that has been touched or copied since, if it is still whole."""
        record = read_record(path.with_suffix(".json"))
        if record and path.exists() and path.stat().st_size == record["stamp"][0]:
            tokens = np.fromfile(path, np.int32, record["tokens"])
            spans = np.fromfile(path, np.int64, offset=tokens.nbytes).reshape(-1, 3)
            now = summary(path, tokens, spans)
            if now["checksums"] == record["checksums"]:
                self.write_record(path.with_suffix(".json"), now)
                return now
        if path.with_suffix(".json").exists():
            say(f"note: {path} is damaged, so it is made again.")
        return None

    def tokenise(self, files: list[Corpus]) -> list[CachedFile]:
        stamps = [stamp_of(file.path) for file in files]
        scans = self.scan(files, stamps)
        work = [
            (file, kind, part)
            for file, (kind, parts) in zip(files, scans, strict=True)
            for part in parts
        ]
        paths = [self.path_of(kind, part) for _, kind, part in work]
        with OneOpenFile() as reader:

            def make(number: int) -> Any:
                file, kind, part = work[number]
                if record := self.verify(paths[number]):
                    return record
                if not self.writable:
                    raise UsageError(
                        f"cannot write to {self.directory}, which lacks tokens of {file.path}. "
                        "Choose another --cache_dir."
                    )
                if reader.file is None:
                    say(f"Tokenising into {self.directory}.")
                content = file.read(reader.text_of(file), part)
                try:
                    return self.write_part(paths[number], file, kind, part, content)
                except BadLine as error:  # The other parts are worth finishing.
                    return error

            records = self.share(paths, lambda number: trusted_record(paths[number]), make)
        for file, stamp in zip(files, stamps, strict=True):
            if stamp_of(file.path) != stamp:
                raise file.changed()
        for record in records:
            if isinstance(record, BadLine):
                raise record
        blocks = map(blocks_of, paths, records)
        cached = []
        for file, (kind, parts) in zip(files, scans, strict=True):
            own = list(itertools.islice(blocks, len(parts)))
            tokens = [tokens for tokens, _ in own]
            cached.append(CachedFile(file.path, kind, tokens, [spans for _, spans in own]))
        return cached


class OneOpenFile(contextlib.ExitStack):
    """Keeps a file open from one part to the next, so that gzip need not start again."""

    file: Corpus | None = None

    def text_of(self, file: Corpus) -> Any:
        if file is not self.file:
            self.close()
            self.file = file
            self.text = self.enter_context(file.open_text())
        return self.text


def summary(path: Path, tokens: np.ndarray, spans: np.ndarray) -> dict[str, Any]:
    status = path.stat()
    return {
        "tokens": len(tokens),
        "examples": len(spans),
        "checksums": [checksum_of(tokens), checksum_of(lengths_of(spans)), checksum_of(spans)],
        "stamp": [status.st_size, status.st_mtime_ns],
    }


def trusted_record(path: Path) -> Any:
    """The record of a part that has not been written to since it was checked."""
    record = read_record(path.with_suffix(".json"))
    stamp = stamp_of(path)
    return record if record and stamp and stamp[:2] == record["stamp"] else None


def blocks_of(path: Path, record: dict[str, Any]) -> tuple[Block, Block]:
    """A part's file has its tokens, and then its examples' spans."""
    tokens = Block(path, 0, record["tokens"], record["checksums"][0])
    spans = Block(path, 4 * tokens.rows, record["examples"], record["checksums"][1])
    return tokens, spans
