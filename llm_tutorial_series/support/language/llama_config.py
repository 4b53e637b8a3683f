"""The presets, and Hugging Face's config.json as the fields of a model's Config."""

import json
from pathlib import Path
from typing import Any

from ..runtime import UsageError
from .architecture import Architecture

INDEX = "model.safetensors.index.json"
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
PRESETS = {
    "tiny": (128, 384, 4, 8, 4),
    "100m": (768, 2304, 14, 12, 4),
    "1b": (2048, 8192, 16, 32, 8),
    "8b": (4096, 14336, 36, 32, 8),
}
# The only values that can be read, where a config has the key at all.
READABLE = {"quantization_config": None, "auto_map": None, "partial_rotary_factor": 1}
EDITED = "edited_"  # Begins the model_type of an export from an edited llama.py.
LLAMA_3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
MOST_LAYERS = 1000


def preset_config(name: str, families: dict[str, dict[str, Any]] | None = None) -> dict[str, Any]:
    """Of the first of an architecture's families."""
    family, implied = next(iter(families.items())) if families else ("llama", {})
    config = {"architectures": [f"{family.title()}ForCausalLM"], "model_type": family} | implied
    config |= {"vocab_size": 256, "tie_word_embeddings": False}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 10_000.0}
    config |= {"max_position_embeddings": 131_072, "bos_token_id": 0, "eos_token_id": 0}
    return config | dict(zip(SIZES, PRESETS[name], strict=True))


def read_json(path: Path) -> dict[str, Any]:
    try:
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {error.strerror}. Give a model in Hugging Face's format."
        ) from error
    except ValueError:
        pass
    raise UsageError(f"{path} is not a JSON object. Copy or download it again.")


def family_of(config: dict[str, Any]) -> str:
    return str(config.get("model_type")).removeprefix(EDITED)


def shape_of(config: dict[str, Any], where: object, architecture: Architecture) -> dict[str, Any]:
    """Missing keys get the values that transformers gives them."""

    def refuse(key: str, value: Any, wanted: Any) -> UsageError:
        return UsageError(
            f"{where} has {key} {json.dumps(value)[:80]}, but {architecture.file} supports only "
            f"{wanted}."
        )

    def number(key: str, value: Any, kind: Any = int) -> Any:
        if not isinstance(value, kind) or not 0 < value < 2**40:
            raise refuse(key, value, "a number above 0")
        return value

    if family_of(config) not in architecture.families:
        raise refuse("model_type", config.get("model_type"), ", ".join(architecture.families))
    config = architecture.families[family_of(config)] | config
    if config.get("use_sliding_window") is False:
        config["sliding_window"] = None
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise refuse("rope_scaling", rope, "an object")
    for key, wanted in (READABLE | architecture.settings).items():
        if (value := (config | rope).get(key)) not in (None, wanted):
            raise refuse(key, value, json.dumps(wanted))
    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "llama3"):
        raise refuse("rope_type", kind, '"default" or "llama3"')

    shape = {key: number(key, config.get(key)) for key in ("vocab_size", *SIZES[:-1])}
    heads = shape["num_attention_heads"]
    for key, usual in (("num_key_value_heads", heads), ("head_dim", shape["hidden_size"] // heads)):
        shape[key] = number(key, config.get(key) or usual)
    if heads % shape["num_key_value_heads"]:
        raise refuse(
            "num_key_value_heads", shape["num_key_value_heads"], f"a divisor of its {heads} heads"
        )
    if shape["head_dim"] % 2:
        raise refuse("head_dim", shape["head_dim"], "an even one")
    if shape["num_hidden_layers"] > MOST_LAYERS:
        raise refuse("num_hidden_layers", shape["num_hidden_layers"], f"up to {MOST_LAYERS}")
    scaling = (
        {key: number(key, rope.get(key), int | float) for key in LLAMA_3}
        if kind == "llama3"
        else None
    )
    shape |= {
        "tie_word_embeddings": bool(config.get("tie_word_embeddings")),
        "rms_norm_eps": number("rms_norm_eps", config.get("rms_norm_eps", 1e-6), int | float),
        "rope_theta": number(
            "rope_theta", (config | rope).get("rope_theta", 10_000.0), int | float
        ),
        "rope_scaling": scaling,
    }
    shape = {key: config[key] for key in architecture.config_fields if key in config} | shape
    try:
        architecture.config(**shape)
    except ValueError as error:  # From the config's own checks.
        raise UsageError(f"in {where}, {error}.") from error
    return shape
