"""Read the cached parts of several files as one array of tokens, without mapping or loading it."""

import bisect
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..runtime import UsageError

PRIME = 2**64 - 59


class Block(NamedTuple):
    path: Path | None  # None for a single token, which is then its own checksum.
    offset: int  # In bytes.
    rows: int
    checksum: int


def checksum_of(numbers: np.ndarray) -> int:
    """The numbers as the digits of one, modulo a prime, so that checksums can be joined."""
    return int.from_bytes(numbers.astype(">u4").tobytes(), "big") % PRIME


def append_checksum(first: int, second: int, digits_of_second: int) -> int:
    return (first * pow(2**32, digits_of_second, PRIME) + second) % PRIME


def lengths_of(spans: np.ndarray) -> np.ndarray:
    """Of each prompt and completion. Unlike the spans, they do not depend on where parts end."""
    return np.diff(spans, axis=1)


def single_token(token: int) -> Block:
    return Block(None, 0, 1, token)


class Joined:
    """Blocks of rows on disk, which a slice or an array of places indexes as one array.

    Plain reads, because mapped ones are slow on network file systems.
    """

    def __init__(self, blocks: list[Block], row: Any, shifts: list[int] | None = None) -> None:
        self.blocks = blocks
        self.row = np.dtype(row)
        self.shifts = shifts or [0] * len(blocks)  # Added to each block's numbers.
        self.starts = [0, *itertools.accumulate(block.rows for block in blocks)]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, places: Any) -> np.ndarray:
        if isinstance(places, slice):
            return self.read(*places.indices(len(self))[:2])
        runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
        return np.concatenate([self.read(int(run[0]), int(run[-1]) + 1) for run in runs])

    def read(self, start: int, stop: int) -> np.ndarray:
        pieces = []
        while start < stop:
            number = bisect.bisect(self.starts, start) - 1
            rows = min(stop, self.starts[number + 1]) - start
            piece = self.read_block(self.blocks[number], start - self.starts[number], rows)
            pieces.append(piece + self.shifts[number])
            start += rows
        return np.concatenate(pieces)

    def read_block(self, block: Block, first: int, rows: int) -> np.ndarray:
        if block.path is None:
            return np.array([block.checksum], self.row)
        try:
            with open(block.path, "rb") as file:
                file.seek(block.offset + first * self.row.itemsize)
                return np.frombuffer(file.read(rows * self.row.itemsize), self.row, rows)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"cannot read the cached tokens in {block.path} ({error}). Run this again, which "
                "makes them anew."
            ) from error

    def checksum(self, digits_in_a_row: int) -> int:
        total = 0
        for block in self.blocks:
            total = append_checksum(total, block.checksum, block.rows * digits_in_a_row)
        return total


class StoredTokens:
    """Examples also have spans: the start, the start of the completion, and the end of each."""

    def __init__(self, kind: str, tokens: list[Block], spans: list[Block]) -> None:
        self.kind = kind
        self._tokens = Joined(tokens, np.int32)
        self._spans = Joined(spans, (np.int64, 3), shifts=self._tokens.starts)
        self.length = len(self._tokens)
        self.examples = len(self._spans)
        self.checksum = f"{self._tokens.checksum(1) ^ self._spans.checksum(2):016x}"

    def tokens(self) -> Any:
        return self._tokens

    def spans(self) -> Any:
        return self._spans
