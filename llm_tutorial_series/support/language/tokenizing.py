"""Turn text into tokens and back: a byte for each, or by a model's tokenizer.json."""

import bisect
import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..runtime import UsageError, say
from .llama_config import read_json
from .tokenizer_settings import apply_settings, optional_json, saved_settings

# A tokenizer of bytes for transformers: it has no characters, so each falls back to its bytes.
BYTE_FILES: dict[str, Any] = {
    "tokenizer.json": {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "ByteFallback"},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)},
            "merges": [],
        },
    },
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<0x00>"},
}
MOST_UNNAMED_TOKENS = 1024
INSTALL = 'pip install "tokenizers<1".'


class Window(NamedTuple):
    """A piece of a longer text. What is around it decides how its ends are tokenised."""

    before: str
    text: str
    after: str


class Bytes:
    """The zero byte, which no text has, ends a document."""

    name = "bytes"
    size = 256
    end = 0
    stops = {0}
    start: list[int] = []  # The tokens that begin a text.
    identity = "bytes"  # Changes with anything that changes the tokens.

    def encode(self, texts: list[str], as_start: bool = False) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def encode_windows(self, windows: list[Window]) -> list[np.ndarray]:
        return [np.frombuffer(window.text.encode(), np.uint8) for window in windows]

    def missing_start(self, tokens: Any) -> list[int]:
        """The start tokens, unless the text was written with them."""
        return [] if list(tokens[: len(self.start)]) == self.start else self.start

    def encode_prompts(self, texts: list[str]) -> list[list[int]]:
        """With any start token, and never empty: the first prediction needs an input."""
        try:
            "".join(texts).encode()
        except UnicodeError as error:
            raise UsageError("the prompt is not valid text. Give it in UTF-8.") from error
        started = [self.missing_start(tokens) + tokens for tokens in self.encode(texts)]
        return [tokens or [self.end] for tokens in started]

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).replace(b"\0", b"").decode(errors="replace")


class Pretrained(Bytes):
    def __init__(self, directory: Path, config: dict[str, Any]) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise UsageError(f"this model's tokenizer needs a package: {INSTALL}") from error
        if not metadata.version("tokenizers").startswith("0."):
            raise UsageError(
                f"tokenizers has another interface from version 1.0 on. Go back: {INSTALL}"
            )
        path = directory / "tokenizer.json"
        try:
            self.inner = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # It raises nothing narrower.
            raise UsageError(f"cannot read {path}: {error}. Copy or download it again.") from error
        self.inner.no_truncation()  # A file may ask for these, and text would vanish in silence.
        self.inner.no_padding()
        settings = self.configure(directory)
        self.size = max(self.inner.get_vocab().values()) + 1
        if self.size > config["vocab_size"]:
            raise UsageError(
                f"{path} has {self.size} tokens, and the model {config['vocab_size']}. Use its own."
            )

        generation = optional_json(directory / "generation_config.json")
        stops = generation.get("eos_token_id", config.get("eos_token_id"))
        word = settings.get("eos_token") or ""
        named = self.inner.token_to_id(word["content"] if isinstance(word, dict) else word)
        ends: list[Any] = [
            n
            for n in (named, *(stops if isinstance(stops, list) else [stops]))
            if n in range(self.size)
        ]
        if not ends:
            raise UsageError(
                f"{directory} names no token that ends a text. Set eos_token_id in config.json."
            )
        self.end = ends[0]
        self.stops = set(ends)
        self.name = f"{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}, ending with {self.end}"
        # Some tokenizers also add an end token, which does not belong after a prompt.
        sample = self.inner.encode("a")
        text_begins = sample.sequence_ids.index(0) if 0 in sample.sequence_ids else 1
        self.start = sample.ids[:text_begins]
        digest = hashlib.sha256(self.inner.to_str().encode()).hexdigest()
        self.identity = f"{digest} {self.end} {sorted(self.stops)}"

    def configure(self, directory: Path) -> dict[str, Any]:
        """Apply what the files beside tokenizer.json add to it, and return their settings."""
        settings = saved_settings(directory)
        apply_settings(self.inner, settings, directory)
        return settings

    def encode_windows(self, windows: list[Window]) -> list[np.ndarray]:
        """For each, the tokens that end in its `text`."""
        # A short prompt and its completion are two windows of one text.
        wholes = list(dict.fromkeys(map("".join, windows)))
        batch = self.inner.encode_batch(wholes, add_special_tokens=False)
        encodings = dict(zip(wholes, batch, strict=True))
        return [tokens_ending_in(window, encodings["".join(window)]) for window in windows]

    def encode(self, texts: list[str], as_start: bool = False) -> list[list[int]]:
        return [each.ids for each in self.inner.encode_batch(texts, add_special_tokens=as_start)]

    def decode(self, tokens: list[int]) -> str:
        return self.inner.decode(tokens)


def tokens_ending_in(window: Window, encoding: Any) -> np.ndarray:
    def tokens_before(characters: int) -> int:
        places = range(len(encoding))
        return bisect.bisect(places, characters, key=lambda n: encoding.token_to_chars(n)[1])

    first = tokens_before(len(window.before)) if window.before else 0
    stop = tokens_before(len(window.before) + len(window.text)) if window.after else None
    return np.array(encoding.ids[first:stop], np.int32)


def read_tokenizer(directory: Path, config: dict[str, Any]) -> Bytes:
    if (path := directory / "tokenizer.json").exists():
        ours = read_json(path) == BYTE_FILES[path.name] and config["vocab_size"] >= Bytes.size
        return Bytes() if ours else Pretrained(directory, config)
    if (
        not Bytes.size <= config["vocab_size"] <= MOST_UNNAMED_TOKENS
        or (directory / "tokenizer.model").exists()
    ):
        raise UsageError(
            f"{path} is missing. Save the model's fast tokenizer there, with save_pretrained."
        )
    say(f"note: {directory} has no tokenizer.json, so its tokens are taken to be bytes.")
    return Bytes()


def byte_files() -> dict[str, bytes]:
    return {name: json.dumps(content).encode() for name, content in BYTE_FILES.items()}
