"""Cut tokens into sequences, and give each rank its rows of every batch.

Memory does not grow with the data.
"""

import hashlib
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..runtime import UsageError, say
from .layouts import Layout

IGNORED = -100  # A target that does not count: padding, or a token of a prompt.
MOST_HELD_OUT_TOKENS = 1_000_000
MOST_HELD_OUT_EXAMPLES = 1000


class Batch(NamedTuple):
    # This rank's inputs and targets, in --accumulate parts.
    pieces: list[tuple[torch.Tensor, torch.Tensor]]
    tokens: int  # The targets that count, on all ranks together.
    shares: int  # The data-parallel size.
    device: torch.device

    @property
    def data_parallel_size(self) -> int:
        """How many ranks, or groups of ranks, have different rows."""
        return self.shares


def hash_of(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "big")


def shuffled_place(place: int, length: int, *key: int) -> int:
    """Permute range(length) without a table: repeat a Feistel cipher until it is in range."""
    side = 1 << (length.bit_length() + 1) // 2
    while True:
        left, right = divmod(place, side)
        for turn in range(4):
            left, right = right, (left + hash_of(*key, turn, right)) % side
        if (place := left * side + right) < length:
            return place


@dataclass
class Sequences:
    """The `part` of a file: a range of its tokens, or of its examples in a seeded order."""

    file: Any  # A StoredTokens.
    part: range
    layout: Layout
    device: torch.device
    args: Namespace
    tokens: int = 0  # The targets that count, in all of it.

    def __len__(self) -> int:
        return (
            len(self.part) if self.file.examples else -(-(len(self.part) - 1) // self.args.seq_len)
        )

    def examples(self, numbers: list[int]) -> np.ndarray:
        places = [
            shuffled_place(self.part[number], self.file.examples, self.args.seed)
            for number in numbers
        ]
        return np.array(self.file.spans()[places])

    def shuffled_spans(self, positions: range) -> np.ndarray:
        """Of the sequences at these positions in an endless stream of shuffled passes."""
        places = [divmod(position, len(self)) for position in positions]
        numbers = [
            shuffled_place(place, len(self), self.args.seed, epoch) for epoch, place in places
        ]
        if self.file.examples:
            return self.examples(numbers)
        # Each pass over the text is cut at other places. It wraps around, so no tail is dropped.
        shifts = np.array(
            [hash_of(self.args.seed, epoch) % self.args.seq_len for epoch, _ in places]
        )
        starts = self.part.start + np.array(numbers) * self.args.seq_len + shifts
        return starts[:, None] + [0, 1, self.args.seq_len + 1]

    def shuffled(self, position: int) -> Batch:
        """The batch that follows `position` sequences. That count is all that a resume needs."""
        positions = range(position, position + self.args.global_batch_size)
        return self.batch(self.shuffled_spans(positions))

    def in_order(self) -> Iterator[Batch]:
        """Every token once."""
        for first in range(0, len(self), self.args.global_batch_size):
            numbers = range(first, min(first + self.args.global_batch_size, len(self)))
            if self.file.examples:
                yield self.batch(self.examples(list(numbers)))
            else:
                starts = self.part.start + np.array(numbers) * self.args.seq_len
                yield self.batch(
                    (starts[:, None] + [0, 1, self.args.seq_len + 1]).clip(max=self.part.stop)
                )

    def batch(self, spans: np.ndarray) -> Batch:
        batch = make_batch([self] * len(spans), spans)
        return batch._replace(tokens=max(1, batch.tokens))  # Released lessons divide by it.

    def read(self, start: int, end: int) -> np.ndarray:
        places = np.arange(start, min(end, start + self.args.seq_len + 1))
        if not self.file.examples:  # Plain text wraps around at its end.
            places = (places - self.part.start) % len(self.part) + self.part.start
        return self.file.tokens()[places]


def make_batch(sources: list[Sequences], spans: np.ndarray) -> Batch:
    """Each row of the whole batch is a span of a source. Every rank's pieces have one shape.

    Where rows do not divide evenly, the rest count for nothing.
    """
    layout = sources[0].layout
    device = sources[0].device
    args = sources[0].args
    shape = (layout.rows(args) * args.accumulate, args.seq_len)
    inputs = np.zeros(shape, np.int64)
    targets = np.full(shape, IGNORED, np.int64)
    own = range(layout.data_parallel_rank(), len(spans), layout.data_parallel_size)
    for row, number in enumerate(own):
        start, first, end = spans[number]
        run = sources[number].read(start, end)
        inputs[row, : len(run) - 1] = run[:-1]
        targets[row, first - start - 1 : len(run) - 1] = run[first - start :]
    input_pieces = torch.from_numpy(inputs).to(device).chunk(args.accumulate)
    target_pieces = torch.from_numpy(targets).to(device).chunk(args.accumulate)
    pieces = list(zip(input_pieces, target_pieces, strict=True))
    tokens = int(counted_tokens(spans, args.seq_len).sum())
    return Batch(pieces, tokens, layout.data_parallel_size, device)


def counted_tokens(spans: np.ndarray, length: int) -> np.ndarray:
    return (np.minimum(spans[:, 2], spans[:, 0] + length + 1) - spans[:, 1]).clip(min=0)


def count_tokens(file: Any, name: object, length: int) -> int:
    """Count the tokens that have a loss, and say how many examples are cut."""
    if not file.examples:
        return file.length - 1
    tokens = cut = empty = 0
    for first in range(0, file.examples, 1 << 16):
        spans = file.spans()[first : first + (1 << 16)]
        counts = counted_tokens(spans, length)
        tokens += int(counts.sum())
        empty += int((counts == 0).sum())
        cut += int((spans[:, 2] - spans[:, 0] > length + 1).sum())
    if not tokens:
        raise UsageError(
            f"every prompt in {name} fills all {length} tokens of a sequence. Raise --seq_len."
        )
    nothing = f", and {empty:,} of them have no completion left" if empty else ""
    say(
        f"{cut:,} of the {file.examples:,} examples in {name} are cut to --seq_len "
        f"{length}{nothing}"
    )
    return tokens


def all_of(file: Any, name: object, layout: Layout, device: Any, args: Namespace) -> Sequences:
    part = range(file.examples or file.length)
    return Sequences(file, part, layout, device, args, count_tokens(file, name, args.seq_len))


def hold_out(train: Sequences, name: object) -> Sequences:
    """Take a tenth from `train`: the end of a text, or examples in a seeded order."""
    has_examples = train.file.examples > 0
    if len(train.part) < (2 if has_examples else 20):
        raise UsageError(
            f"{name} is too short to hold any of it out. Add to it, or give --test_data."
        )
    most = MOST_HELD_OUT_EXAMPLES if has_examples else MOST_HELD_OUT_TOKENS
    end = len(train.part) - max(1, min(most, len(train.part) // 10))
    if has_examples:
        test = replace(train, part=train.part[end:])
        spans = test.examples(list(range(len(test))))
        test.tokens = int(counted_tokens(spans, train.args.seq_len).sum())
    else:  # The first held-out token is predicted from the last training one.
        test = replace(train, part=train.part[end - 1 :])
        test.tokens = len(test.part) - 1
    train.part = train.part[:end]
    train.tokens -= test.tokens
    if not (train.tokens and test.tokens):
        raise UsageError(
            f"no {'held-out' if train.tokens else 'training'} token is left. Raise --seq_len."
        )
    return test


def describe_split(train: Sequences, test: Sequences, name: object, test_name: object) -> None:
    where = test_name or ("a seeded part of it" if train.file.examples else "its end")
    say(
        f"{train.tokens:,} tokens of {name}, read as {train.file.kind} "
        f"| holding out {test.tokens:,} of {where}"
    )
