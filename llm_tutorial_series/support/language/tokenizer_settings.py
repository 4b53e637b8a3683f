"""tokenizer.json is not the whole tokenizer. Add what transformers takes from the other files."""

from pathlib import Path
from typing import Any

from ..runtime import UsageError
from .llama_config import read_json

TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def saved_settings(directory: Path) -> dict[str, Any]:
    """tokenizer_config.json. Before it listed the added tokens, two other files did."""
    settings = optional_json(directory / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= optional_json(directory / "special_tokens_map.json")
        numbers = optional_json(directory / "added_tokens.json")
        settings["added_tokens_decoder"] = {n: {"content": text} for text, n in numbers.items()}
    return settings


def special_tokens(settings: dict[str, Any]) -> list[dict[str, Any]]:
    found = [value for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        found += more.values() if isinstance(more, dict) else more
    tokens = [{"content": each} if isinstance(each, str) else each for each in found]
    return [{"special": True} | token for token in tokens if isinstance(token, dict)]


def apply_settings(tokenizer: Any, settings: dict[str, Any], directory: Path) -> None:
    import tokenizers

    # For this class, transformers replaces the file's rule of a space before every piece of text.
    is_llama_2 = settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama_2 and tokenizer.normalizer and tokenizer.normalizer.normalize_str("a") == "▁a":
        scheme = "always" if settings.get("legacy") else "first"
        if settings.get("add_prefix_space") is False:
            scheme = "never"
        tokenizer.normalizer = tokenizers.normalizers.Sequence([])
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", scheme, split=False)

    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}

    def add(token: dict[str, Any]) -> None:
        if token["content"] not in known:
            known.add(token["content"])
            options = {name: token[name] for name in TOKEN_OPTIONS if name in token}
            tokenizer.add_tokens([tokenizers.AddedToken(token["content"], **options)])

    numbered = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
    for number in sorted(numbered):
        add(numbered[number])
        text = numbered[number]["content"]
        if tokenizer.token_to_id(text) != number:
            raise UsageError(
                f"the files of the tokenizer in {directory} give {text} the numbers {number} and "
                f"{tokenizer.token_to_id(text)}. Save it again, with save_pretrained."
            )
    for token in special_tokens(settings):
        add(token)
