"""Draw the rows of each batch from several sources, in proportion to their weights."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from .sequences import Batch, Sequences, make_batch


class Mixture:
    """A row's source follows from its position alone, so no layout and no resume changes it."""

    def __init__(self, sources: list[Sequences], weights: list[float] | None = None) -> None:
        self.sources = sources
        exact = [Fraction(str(weight)) for weight in weights or [1] * len(sources)]
        self.shares = [weight / sum(exact) for weight in exact]
        self.tokens = sum(source.tokens for source in sources)
        self.device = sources[0].device
        self.args = sources[0].args

    def counts(self, position: int) -> list[int]:
        """How many of the first `position` rows each source gives."""
        counts = []
        shares_left = Fraction(1)
        for share in self.shares:  # Each takes its share of the rows that are left.
            counts.append(math.floor(position * share / shares_left))
            position -= counts[-1]
            shares_left -= share
        return counts

    def shuffled(self, position: int) -> Batch:
        """The batch that follows `position` sequences. That count is all that a resume needs."""
        before = self.counts(position)
        after = self.counts(position + self.args.global_batch_size)
        sources = []
        spans = []
        for source, start, stop in zip(self.sources, before, after, strict=True):
            if stop > start:
                sources += [source] * (stop - start)
                spans.append(source.shuffled_spans(range(start, stop)))
        return make_batch(sources, np.concatenate(spans))

    def in_order(self) -> Iterator[Batch]:
        """Every token of every source once."""
        return itertools.chain.from_iterable(source.in_order() for source in self.sources)
