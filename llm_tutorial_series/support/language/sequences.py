"""Cut tokens into sequences, and give each rank its rows of every batch.

Memory does not grow with the data.
"""

import hashlib
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..runtime import UsageError, once_per_node, say
from .layouts import Layout
from .token_files import TokenFile, tokenise
from .tokenizing import Bytes

IGNORED = -100  # A target that does not count: padding, or a token of a prompt.
MOST_HELD_OUT_TOKENS = 1_000_000
MOST_HELD_OUT_EXAMPLES = 1000


class Batch(NamedTuple):
    # This rank's inputs and targets, in --accumulate parts.
    pieces: list[tuple[torch.Tensor, torch.Tensor]]
    tokens: int  # The targets that count, on all ranks together.
    shares: int  # The data-parallel size, under the name that it was released with.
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

    file: TokenFile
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

    def shuffled(self, position: int) -> Batch:
        """The batch that follows `position` sequences. That count is all that a resume needs."""
        places = [
            divmod(n, len(self)) for n in range(position, position + self.args.global_batch_size)
        ]
        numbers = [
            shuffled_place(place, len(self), self.args.seed, epoch) for epoch, place in places
        ]
        if self.file.examples:
            return self.batch(self.examples(numbers))
        # Each pass over the text is cut at other places. It wraps around, so no tail is dropped.
        shifts = np.array(
            [hash_of(self.args.seed, epoch) % self.args.seq_len for epoch, _ in places]
        )
        starts = self.part.start + np.array(numbers) * self.args.seq_len + shifts
        return self.batch(starts[:, None] + [0, 1, self.args.seq_len + 1])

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
        """Every rank's pieces have one shape.

        Where rows do not divide evenly, the rest count for nothing.
        """
        layout = self.layout
        length = self.args.seq_len
        stored = self.file.tokens()
        shape = (layout.rows(self.args) * self.args.accumulate, length)
        inputs = np.zeros(shape, np.int64)
        targets = np.full(shape, IGNORED, np.int64)
        own = spans[layout.data_parallel_rank() :: layout.data_parallel_size]
        for row, (start, first, end) in enumerate(own):
            places = np.arange(start, min(end, start + length + 1))
            if not self.file.examples:  # Plain text wraps around at its end.
                places = (places - self.part.start) % len(self.part) + self.part.start
            run = stored[places]
            inputs[row, : len(run) - 1] = run[:-1]
            targets[row, first - start - 1 : len(run) - 1] = run[first - start :]
        input_pieces = torch.from_numpy(inputs).to(self.device).chunk(self.args.accumulate)
        target_pieces = torch.from_numpy(targets).to(self.device).chunk(self.args.accumulate)
        pieces = list(zip(input_pieces, target_pieces, strict=True))
        tokens = max(1, int(counted_tokens(spans, length).sum()))
        return Batch(pieces, tokens, layout.data_parallel_size, self.device)


def counted_tokens(spans: np.ndarray, length: int) -> np.ndarray:
    return (np.minimum(spans[:, 2], spans[:, 0] + length + 1) - spans[:, 1]).clip(min=0)


def count_tokens(file: TokenFile, name: object, length: int) -> int:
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


def load_text(
    tokenizer: Bytes, layout: Layout, device: torch.device, args: Namespace
) -> tuple[Sequences, Sequences, dict[str, Any]]:
    """Call on every rank. The training and held-out sequences, and the facts that identify them."""

    def read(path: Any) -> Sequences:
        cache = args.cache_dir or args.out / "tokens"
        file = once_per_node(lambda: tokenise(path, args.encoding, tokenizer, cache), args.timeout)
        return Sequences(
            file,
            range(file.examples or file.length),
            layout,
            device,
            args,
            count_tokens(file, path, args.seq_len),
        )

    train = read(args.data)
    if args.test_data:
        test = read(args.test_data)
    else:
        most = MOST_HELD_OUT_EXAMPLES if train.file.examples else MOST_HELD_OUT_TOKENS
        if len(train.part) < (2 if train.file.examples else 20):
            raise UsageError(
                f"{args.data} is too short to hold any of it out. Add to it, or give --test_data."
            )
        end = len(train.part) - max(1, min(most, len(train.part) // 10))
        # The first held-out token is predicted from the last training one.
        test = Sequences(
            train.file, train.part[end - (not train.file.examples) :], layout, device, args
        )
        test.tokens = len(test.part) - 1
        if train.file.examples:
            test.tokens = int(
                counted_tokens(test.examples(list(range(len(test)))), args.seq_len).sum()
            )
        train.part = train.part[:end]
        train.tokens -= test.tokens
    if not (train.tokens and test.tokens):
        raise UsageError(
            f"no {'held-out' if train.tokens else 'training'} token is left. Raise --seq_len."
        )
    where = args.test_data or ("a seeded part of it" if train.file.examples else "its end")
    say(
        f"{train.tokens:,} tokens of {args.data}, read as {train.file.kind} "
        f"| holding out {test.tokens:,} of {where}"
    )
    facts = {
        n: f"{s.tokens} tokens, crc {s.file.checksum}"
        for n, s in (("data", train), ("held_out", test))
    }
    return train, test, facts | {"tokenizer": tokenizer.name}
