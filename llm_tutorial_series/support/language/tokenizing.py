"""Turn text into tokens and back: a byte for each, or by a model's tokenizer.json."""

import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import Any

from ..runtime import UsageError, say
from .llama_config import read_json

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


class Bytes:
    """The zero byte, which no text has, ends a document."""

    name = "bytes"
    size = 256
    end = 0
    stops = {0}

    def encode(self, texts: list[str], as_start: bool = False) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def encode_prompts(self, texts: list[str]) -> list[list[int]]:
        """With any start token, and never empty: the first prediction needs an input."""
        try:
            "".join(texts).encode()
        except UnicodeError as error:
            raise UsageError("the prompt is not valid text. Give it in UTF-8.") from error
        return [tokens or [self.end] for tokens in self.encode(texts, as_start=True)]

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
        self.size = max(self.inner.get_vocab().values()) + 1
        if self.size > config["vocab_size"]:
            raise UsageError(
                f"{path} has {self.size} tokens, and the model {config['vocab_size']}. Use its own."
            )

        def optional(name: str) -> dict[str, Any]:
            return read_json(directory / name) if (directory / name).exists() else {}

        stops = optional("generation_config.json").get("eos_token_id", config.get("eos_token_id"))
        word = optional("tokenizer_config.json").get("eos_token") or ""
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

    def encode(self, texts: list[str], as_start: bool = False) -> list[list[int]]:
        return [each.ids for each in self.inner.encode_batch(texts, add_special_tokens=as_start)]

    def decode(self, tokens: list[int]) -> str:
        return self.inner.decode(tokens)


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
