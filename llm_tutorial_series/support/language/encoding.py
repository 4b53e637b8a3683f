"""Tokenise a part of a file a few windows at a time, to the tokens that the whole text has."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..text import tidied
from .corpus import CONTEXT, Part
from .tokenizing import Bytes, Window

WINDOW = 1 << 15
# A tokenizer takes about 100 bytes for each character that it is given at once.
CHARACTERS_AT_ONCE = 1 << 20


def split(passage: Window) -> Iterator[Window]:
    whole = "".join(passage)
    end = len(passage.before) + len(passage.text)
    for start in range(len(passage.before), end, WINDOW):
        stop = min(start + WINDOW, end)
        before = whole[max(0, start - CONTEXT) : start]
        yield Window(before, whole[start:stop], whole[stop : stop + CONTEXT])


def encode_passages(tokenizer: Bytes, passages: Iterable[Window]) -> list[np.ndarray]:
    found: list[list[np.ndarray]] = []  # For each passage, the tokens of its windows.
    waiting: list[tuple[int, Window]] = []
    characters = 0

    def encode_waiting() -> None:
        encoded = tokenizer.encode_windows([window for _, window in waiting])
        for (number, _), tokens in zip(waiting, encoded, strict=True):
            found[number].append(tokens)
        waiting.clear()

    for number, passage in enumerate(passages):
        found.append([])
        for window in split(passage):
            waiting.append((number, window))
            characters += len(window.text)
            if characters >= CHARACTERS_AT_ONCE:
                encode_waiting()
                characters = 0
    encode_waiting()
    return [join(*pieces) for pieces in found]


def join(*pieces: np.ndarray | list[int]) -> np.ndarray:
    return np.concatenate([np.asarray(piece, np.int32) for piece in ([], *pieces)])


def missing_end(tokenizer: Bytes, tokens: np.ndarray) -> list[int]:
    """The end token, unless the text was written with one."""
    return [] if len(tokens) and int(tokens[-1]) in tokenizer.stops else [tokenizer.end]


def encode_text(tokenizer: Bytes, content: str, part: Part) -> np.ndarray:
    passage = Window(tidied(part.before), tidied(content), tidied(part.after))
    (tokens,) = encode_passages(tokenizer, [passage])
    return tokens if part.before else join(tokenizer.missing_start(tokens), tokens)


def encode_documents(tokenizer: Bytes, records: list[list[str]]) -> np.ndarray:
    pieces: list[np.ndarray | list[int]] = []
    for tokens in encode_passages(tokenizer, (Window("", text, "") for (text,) in records)):
        pieces += [tokenizer.missing_start(tokens), tokens, missing_end(tokenizer, tokens)]
    return join(*pieces)


def encode_examples(tokenizer: Bytes, records: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and for each example its start, the start of its completion, and its end.

    A prompt and its completion are one text. A token that covers some of both is learned.
    """
    passages = []
    for prompt, completion in records:
        passages += [Window("", prompt, completion), Window(prompt, completion, "")]
    encoded = encode_passages(tokenizer, passages)
    pieces = []
    spans = []
    start = 0
    for read, learned in zip(encoded[::2], encoded[1::2], strict=True):
        tokens = join(read, learned)
        lead = tokenizer.missing_start(tokens)
        if not lead and not tokenizer.start and not len(read):
            lead = [tokenizer.end]  # The first prediction needs an input.
        pieces.append(join(lead, tokens, missing_end(tokenizer, learned)))
        first_learned = max(len(lead) + len(read), len(tokenizer.start))
        spans.append([start, start + first_learned, start + len(pieces[-1])])
        start += len(pieces[-1])
    return join(*pieces), np.array(spans, np.int64).reshape(-1, 3)
