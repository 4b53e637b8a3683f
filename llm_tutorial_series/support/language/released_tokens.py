"""How an earlier release tokenised, to recognise its snapshots' data. Skip it when reading."""

import functools
import hashlib
import itertools
import json
import zlib
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..runtime import UsageError, once_per_node, say
from ..saving import checksum, lock, replacing, write_atomically
from ..text import TextFile, with_progress
from .layouts import Layout
from .llama_config import PRESETS, read_json
from .model_source import COMPANIONS, locate
from .sequences import Sequences, all_of, hold_out
from .stored_tokens import append_checksum, checksum_of, lengths_of
from .tokenizer_settings import optional_json
from .tokenizing import Bytes, Pretrained

PIECE = 1 << 16
RECORDS_AT_ONCE = 64
KINDS = {"documents": ("text",), "examples": ("prompt", "completion")}
FIX = 'Give each line an object with "text", or each one with "prompt" and "completion".'


class ReleasedTokenizer(Pretrained):
    def configure(self, directory: Path) -> dict[str, Any]:
        return optional_json(directory / "tokenizer_config.json")

    def encode_prompts(self, texts: list[str]) -> list[list[int]]:
        return [tokens or [self.end] for tokens in self.encode(texts, as_start=True)]


class Corpus(TextFile):
    largest = 1 << 40


class TokenFile(NamedTuple):
    """A cached file of tokens. Examples also have an index: start, start of completion, end."""

    path: Path
    kind: str  # "text", "documents" or "examples".
    length: int
    examples: int
    checksum: str

    # Mapped anew for each use, so that the pages that were read do not pile up in the process.
    def tokens(self) -> np.ndarray:
        return np.memmap(self.path, np.int32, "r")

    def spans(self) -> np.ndarray:
        return np.memmap(self.path.with_suffix(".index"), np.int64, "r").reshape(-1, 3)


def record_of(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def kind_of(file: Corpus) -> str:
    if (line := next((line for line in file.pieces(16 * PIECE) if line.strip()), None)) is None:
        raise UsageError(f"{file.path} is empty. Give a file that has text.")
    first = record_of(line.strip().partition("\n")[0])
    if not (
        isinstance(first, dict)
        or {".jsonl", ".ndjson", ".json"} & set(Path(file.path.name.lower()).suffixes)
    ):
        return "text"
    first = record_of(next(line for line in file if line.strip()))
    return (
        "examples"
        if isinstance(first, dict) and {"prompt", "completion"} & first.keys()
        else "documents"
    )


def records(file: Corpus, keys: tuple[str, ...]) -> Iterator[list[str]]:
    for number, line in enumerate(with_progress(file, file.lines, file.path.name, "line"), 1):
        if not line.strip():
            continue
        if not isinstance(record := record_of(line), dict):
            raise UsageError(
                f"{file.path}, line {number}: this is not a JSON object on one line. {FIX}"
            )
        if lacking := [key for key in keys if not isinstance(record.get(key), str)]:
            raise UsageError(
                f'{file.path}, line {number}: "{lacking[0]}" is missing, or is not a string. {FIX}'
            )
        if "text" in keys and "completion" in record:
            raise UsageError(f"{file.path}, line {number}: the first line had no completion. {FIX}")
        try:
            "".join(texts := [record[key] for key in keys]).encode()
        except UnicodeError as error:
            raise UsageError(
                f"{file.path}, line {number}: it has an unpaired Unicode surrogate. Remove it."
            ) from error
        yield texts


def encoded(file: Corpus, kind: str, tokenizer: Bytes) -> Iterator[tuple[list[int], list[int]]]:
    """Runs of tokens: those that are only read, then those that are also predicted."""
    if kind != "examples":
        yield tokenizer.encode_prompts([""])[0], []
    if kind == "text":
        for piece in with_progress(
            file.pieces(PIECE), file.size // PIECE + 1, file.path.name, "piece"
        ):
            yield [], tokenizer.encode([piece])[0]
        return
    found = records(file, KINDS[kind])
    start = tokenizer.encode([""], as_start=True)[0]
    lead: list[int] = []  # Start tokens. The first document's were yielded above.
    while some := list(itertools.islice(found, RECORDS_AT_ONCE)):
        # Tokenise each prompt separately from its completion, as it will be at inference.
        prompts = (
            tokenizer.encode_prompts([texts[0] for texts in some]) if kind == "examples" else None
        )
        for number, tokens in enumerate(tokenizer.encode([texts[-1] for texts in some])):
            yield (prompts[number] if prompts else lead), [*tokens, tokenizer.end]
            lead = start


def write_tokens(file: Corpus, tokenizer: Bytes, path: Path) -> TokenFile:
    kind = kind_of(file)
    length = 0
    examples = 0
    crc = 0
    with replacing(path) as tokens, replacing(path.with_suffix(".index")) as index:
        for read, predicted in encoded(file, kind, tokenizer):
            tokens.write(run := np.array(read + predicted, np.int32).tobytes())
            crc = zlib.crc32(run, crc)
            start = length
            length += len(run) // 4
            if kind == "examples":
                index.write(
                    span := np.array([start, start + len(read), length], np.int64).tobytes()
                )
                crc = zlib.crc32(span, crc)
                examples += 1
    return TokenFile(path, kind, length, examples, f"{crc:08x}")


def cache_name(file: Corpus, encoding: str | None, tokenizer: Bytes) -> str:
    digest = hashlib.sha256(f"1 {tokenizer.name} {encoding}".encode())
    digest.update("".join(file.path.suffixes).encode(errors="replace"))
    for chunk in file.chunks():  # Not its size and time, which an edit can leave as they were.
        digest.update(chunk)
    return f"{digest.hexdigest()[:32]}.tokens"


def last_change(source: Path) -> int | None:
    """None for a pipe, which has been read into memory."""
    return source.stat().st_ctime_ns if source.is_file() else None


def tokenise(source: Path, encoding: str | None, tokenizer: Bytes, directory: Path) -> TokenFile:
    file = Corpus(source, encoding)
    changed = last_change(source)
    path = directory / cache_name(file, encoding, tokenizer)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with lock(path.with_suffix(".lock"), wait=True):  # type: ignore[union-attr]
            if found := cached(path):
                return found
            if path.with_suffix(".crc").exists():
                say(f"note: {path} is damaged, so it is made again.")
                path.with_suffix(".crc").unlink()
            say(f"Tokenising {source} into {path}.")
            try:
                found = write_tokens(file, tokenizer, path)
            finally:  # A change is also the true cause of any error in reading.
                if (
                    last_change(source) != changed
                    or cache_name(file, encoding, tokenizer) != path.name
                ):
                    path.unlink(missing_ok=True)
                    raise UsageError(
                        f"{source} changed while it was tokenised. Run this again when it is "
                        "complete."
                    )
            write_atomically(path.with_suffix(".json"), json.dumps(found[1:]).encode())
            # Last: this makes the cache count.
            write_atomically(path.with_suffix(".crc"), checksums(path))
            return found
    except OSError as error:
        raise UsageError(
            f"cannot write to {directory}: {error.strerror}. Choose another --cache_dir."
        ) from error


def checksums(path: Path) -> bytes:
    return b"".join(checksum(path.with_suffix(suffix)) for suffix in (".tokens", ".index", ".json"))


def cached(path: Path) -> TokenFile | None:
    try:
        if path.with_suffix(".crc").read_bytes() != checksums(path):
            return None
    except FileNotFoundError:
        return None
    return TokenFile(path, *json.loads(path.with_suffix(".json").read_bytes()))


def split_text(
    tokenizer: Bytes, layout: Layout, device: torch.device, args: Namespace
) -> tuple[Sequences, Sequences]:
    def read(path: Path) -> Sequences:
        cache = args.cache_dir or args.out / "tokens"
        file = once_per_node(lambda: tokenise(path, args.encoding, tokenizer, cache), args.timeout)
        return all_of(file, path, layout, device, args)

    train = read(args.data)
    return train, read(args.test_data) if args.test_data else hold_out(train, args.data)


def released_fact(text: Sequences) -> str:
    return f"{text.tokens} tokens, crc {text.file.checksum}"


def todays_fact(text: Sequences) -> str:
    """What today's lessons would record, if they had made these tokens."""

    def checksum_in_pieces(array: np.ndarray, digits: Any) -> int:
        total = 0
        for start in range(0, len(array), 1 << 20):
            piece = digits(array[start : start + (1 << 20)])
            total = append_checksum(total, checksum_of(piece), piece.size)
        return total

    total = checksum_in_pieces(text.file.tokens(), np.asarray)
    if text.file.examples:
        total ^= checksum_in_pieces(text.file.spans(), lengths_of)
    return f"{text.tokens} tokens, checksum {total:016x}"


def upgrade_facts(saved: dict[str, Any], now: dict[str, Any], args: Namespace) -> list[str]:
    """Call on every rank. If a released snapshot is of today's text, give it today's facts.

    It recorded only its tokens, so the text is tokenised in the old way to find out. Returns notes.
    """
    is_released = ", crc " in saved.get("data", "") and ", crc " not in now.get("data", "")
    if not is_released:
        return []
    tokenizer = Bytes()
    if args.model not in PRESETS and now["tokenizer"] != tokenizer.name:
        directory = once_per_node(lambda: locate(args.model, *COMPANIONS), args.timeout)
        tokenizer = ReleasedTokenizer(directory, read_json(directory / "config.json"))
    if saved["tokenizer"] == tokenizer.name:
        saved["tokenizer"] = now["tokenizer"]
    say("This snapshot is from an earlier version. Checking its data as that version read it.")
    try:
        if list in (type(args.data), type(args.test_data)):
            return []
        train, test = split_text(tokenizer, Layout(1), torch.device("cpu"), args)
    except UsageError:  # That version could not have read this data.
        return []
    notes = []
    for name, text in (("data", train), ("held_out", test)):
        if saved[name] == released_fact(text):
            saved[name] = now[name]
            if once_per_node(functools.partial(todays_fact, text), args.timeout) != now[name]:
                which = "training" if name == "data" else "held-out"
                notes.append(f"the {which} text is the same, but this version corrects its tokens.")
    return notes
