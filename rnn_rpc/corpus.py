"""Turn text files into a vocabulary and compact tensors of word numbers."""

import functools
import itertools
import random
import re
import unicodedata
import zlib
from argparse import Namespace
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from support.reporting import earlier_facts
from support.runtime import UsageError
from support.text import read_text

END_OF_LINE, UNKNOWN = "<eos>", "<unk>"  # Always words 0 and 1.
PADDING = -100  # The target that cross_entropy ignores.
FEWEST_WORDS = 100
# Scripts that put no spaces between words are taken a character at a time.
UNSPACED = (
    "CJK",
    "HIRAGANA",
    "KATAKANA",
    "HALFWIDTH KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
)


def already_split(text: str) -> bool:
    """Whether commas and full stops mostly stand apart from the word before them."""
    start = text[:1_000_000]
    return len(re.findall(r" [,.](?!\S)", start)) > len(re.findall(r"\S[,.](?!\S)|[，。।]", start))


@functools.lru_cache(maxsize=1 << 16)
def separate(chunk: str) -> tuple[str, ...]:
    """Part words from punctuation.

    A regular expression's \\w would cut Hindi or Arabic words at each vowel.
    """
    if chunk in (END_OF_LINE, UNKNOWN):
        return (chunk,)
    words: list[str] = []
    in_word = False
    for i, character in enumerate(chunk):
        is_mark = unicodedata.category(character) in ("Mn", "Mc", "Me", "Cf")
        is_letter = character.isalnum() and not unicodedata.name(character, "").startswith(UNSPACED)
        is_link = in_word and character in "'’-" and chunk[i + 1 : i + 2].isalnum()
        if words and (is_mark or is_link or (is_letter and in_word)):
            words[-1] += character
        else:
            words.append(character)
            in_word = is_letter
    return tuple(words)


def split_words(line: str, tokenize: str) -> list[str]:
    return (
        line.split()
        if tokenize == "spaces"
        else [word for chunk in line.split() for word in separate(chunk)]
    )


def join_words(words: list[str]) -> str:
    """With spaces, except between the characters and punctuation of a script that has none."""

    def unspaced(character: str) -> bool:
        wide = unicodedata.east_asian_width(character) in "WF" and not character.isalnum()
        return wide or unicodedata.name(character, "").startswith(UNSPACED)

    pairs = itertools.pairwise(words)
    return "".join(
        words[:1] + [b if unspaced(a[-1]) and unspaced(b[0]) else f" {b}" for a, b in pairs]
    )


def number_words(text: str, tokenize: str, numbers: dict[str, int]) -> torch.Tensor:
    """Four bytes a word. New words are added to `numbers`."""
    tokens = array("i")
    for line in re.finditer(".+", text):
        if words := split_words(line[0], tokenize):
            tokens.extend(numbers.setdefault(word, len(numbers)) for word in (*words, END_OF_LINE))
    return (
        torch.frombuffer(tokens, dtype=torch.int32) if tokens else torch.zeros(0, dtype=torch.int32)
    )


@dataclass
class Corpus:
    train: torch.Tensor
    test: torch.Tensor
    vocabulary: list[str]
    tokenize: str

    @property
    def facts(self) -> dict[str, Any]:
        checksum = zlib.crc32(
            self.train.numpy().data, zlib.crc32(" ".join(self.vocabulary).encode())
        )
        summary = f"{len(self.train)} tokens of {len(self.vocabulary)} words, crc {checksum:08x}"
        held_out = [len(self.test), zlib.crc32(self.test.numpy().data)]
        return {
            "data": summary,
            "held_out": held_out,
            "tokenize": self.tokenize,
            "vocabulary": self.vocabulary,
        }

    def unigram_perplexity(self) -> float:
        """What word frequencies alone achieve on the held-out text: the score to beat."""
        counts = torch.bincount(self.train, minlength=len(self.vocabulary)).clamp(min=1).double()
        return (counts / counts.sum()).log()[self.test].mean().neg().exp().item()


def load_corpus(args: Namespace) -> Corpus:
    def require(tokens: torch.Tensor, fewest: int, path: Path) -> torch.Tensor:
        if len(tokens) < fewest:
            raise UsageError(
                f"{path} has {len(tokens)} tokens, and at least {fewest} are needed. Give more "
                "text."
            )
        return tokens

    text = read_text(args.data, args.encoding)
    numbers = {END_OF_LINE: 0, UNKNOWN: 1}
    tokenize = (
        args.tokenize if args.tokenize != "auto" else "spaces" if already_split(text) else "words"
    )
    train = require(number_words(text, tokenize, numbers), FEWEST_WORDS, args.data)
    if args.test_data:
        test = require(
            number_words(read_text(args.test_data, args.encoding), tokenize, numbers),
            1,
            args.test_data,
        )
    else:  # A tenth of the text, in ten unbroken pieces.
        pieces = train.tensor_split(100)
        held_out = random.Random(args.seed).sample(range(100), 10)
        test = torch.cat([piece for i, piece in enumerate(pieces) if i in held_out])
        train = torch.cat([piece for i, piece in enumerate(pieces) if i not in held_out])
    if len(train) < args.batch_size:
        raise UsageError(
            f"--batch_size {args.batch_size} is more than the {len(train)} training tokens. Lower "
            "it."
        )

    counts = torch.bincount(train, minlength=len(numbers)).tolist()
    kept = sorted((n for n in range(2, len(numbers)) if counts[n]), key=lambda n: -counts[n])
    if len(kept) <= args.vocab_size - 2 and not counts[1]:
        # With every word known, the model would never learn how likely an unknown one is.
        kept = [n for n in kept if counts[n] > 1]
    if not kept:
        raise UsageError(
            f"no word occurs twice in {args.data}. Give more text, or another --tokenize."
        )
    kept = [0, 1, *kept[: args.vocab_size - 2]]
    # The weights know those words, by those numbers.
    if earlier := earlier_facts(args).get("vocabulary"):
        kept = [numbers.setdefault(word, len(numbers)) for word in earlier]
    renumber = torch.ones(len(numbers), dtype=torch.int32)
    words = list(numbers)
    renumber[kept] = torch.arange(len(kept), dtype=torch.int32)
    return Corpus(renumber[train], renumber[test], [words[n] for n in kept], tokenize)


def windows(
    tokens: torch.Tensor, streams: int, length: int
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Cut the text into parallel streams, and those into (inputs, targets) of shape (length,
    streams).

    Every token is a target exactly once: the first follows an end of line, and the last stream is
    padded.
    """
    padding = -len(tokens) % streams

    def cut(line: torch.Tensor, filler: int) -> Iterator[torch.Tensor]:
        return iter(
            torch.cat([line, line.new_full([padding], filler)]).view(streams, -1).t().split(length)
        )

    inputs = torch.cat([tokens.new_zeros(1), tokens[:-1]])
    return list(zip(cut(inputs, 0), cut(tokens, PADDING), strict=True))
