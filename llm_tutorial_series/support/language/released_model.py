"""How programs of an earlier release open a model. Only old_names.py uses this: skip it.

Their llama.py has no tables and initialises nothing, so this module knows that Llama.
"""

import hashlib
import math
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from ..runtime import UsageError, once_per_node
from . import llama_config, memory_plan
from .architecture import Architecture, Counts, hub_name
from .first_values import own_slice
from .layouts import Layout
from .llama_config import INDEX as INDEX
from .llama_config import PRESETS, READABLE
from .model_source import (
    COMPANIONS,
    WEIGHTS,
    Source,
    add_tokenizer,
    locate,
    open_config,
    read_config,
    require_room_for_export,
)
from .released_tokens import ReleasedTokenizer
from .weight_files import list_tensors, read_slice

LAYER = r"(input|post_attention)_layernorm|self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj"
REQUIRED = READABLE | {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "sliding_window": None,
}


def layer_weights(shape: dict[str, Any]) -> int:
    heads = shape["num_attention_heads"] + shape["num_key_value_heads"]
    return shape["hidden_size"] * (
        2 * heads * shape["head_dim"] + 3 * shape["intermediate_size"] + 2
    )


def all_weights(shape: dict[str, Any]) -> int:
    ends = shape["vocab_size"] * (1 if shape["tie_word_embeddings"] else 2) + 1
    return shape["num_hidden_layers"] * layer_weights(shape) + ends * shape["hidden_size"]


class ReleasedLlama(Architecture):
    file = "llama.py"

    def __init__(self) -> None:
        super().__init__(None, dict, {"llama": {}}, REQUIRED, {})

    @property
    def config_fields(self) -> list[str]:
        return []

    def count(self, shape: dict[str, Any]) -> Counts:
        return Counts(layer_weights(shape), all_weights(shape), all_weights(shape))


def shape_of(config: dict[str, Any], where: object) -> dict[str, Any]:
    return llama_config.shape_of(config, where, ReleasedLlama())


def stage_bytes(
    shape: dict[str, Any], layout: Layout, stage: int, args: Namespace
) -> dict[str, float]:
    source = Source({}, shape, architecture=ReleasedLlama())
    return memory_plan.stage_bytes(source, layout, stage, args)


def fit_in_memory(
    shape: dict[str, Any], layout: Layout, device: torch.device, args: Namespace
) -> None:
    source = Source({}, shape, architecture=ReleasedLlama())
    memory_plan.fit_in_memory(source, layout, device, args)


def print_memory_plan(layout: Layout, args: Namespace) -> None:
    memory_plan.print_memory_plan(layout, ReleasedLlama(), args)


def read_shape(model: str) -> Source:
    return read_config(model, ReleasedLlama())


def fetch(model: str, weights: bool) -> Path:
    read_shape(model)  # A refusal should not cost a download first.
    return locate(model, *COMPANIONS, *(WEIGHTS if weights else []))


def read_model(model: str | Path, weights: bool = True) -> Source:
    directory = model if isinstance(model, Path) else fetch(model, weights)
    source = read_shape(str(directory.absolute()))
    add_tokenizer(source, directory)
    if source.tokenizer.name != "bytes":
        source.tokenizer = ReleasedTokenizer(directory, source.config)
    source.files = list_weights(directory, source.shape) if weights else {}
    return source


def open_model(args: Namespace) -> Source:
    source = open_config(args, ReleasedLlama())
    if args.model not in PRESETS:
        directory = once_per_node(lambda: fetch(args.model, not args.from_scratch), args.timeout)
        source = read_model(directory, weights=not args.from_scratch)
    require_room_for_export(source, args)
    return source


def list_weights(directory: Path, shape: dict[str, Any]) -> dict[str, Path]:
    files = list_tensors(directory)
    for name in files:  # Old files also hold RoPE's frequencies, which follow from the config.
        layer = re.fullmatch(rf"model\.layers\.(\d+)\.(({LAYER})\.weight|.*\.inv_freq)", name)
        outside = name in ("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight")
        if not (outside or (layer and int(layer[1]) < shape["num_hidden_layers"])):
            raise UsageError(
                f"{files[name]} has {name}, which the Llama of its config.json would not use."
            )
    twice = shape["tie_word_embeddings"] and "lm_head.weight" in files
    if twice and not read_weight(files, "lm_head.weight").equal(
        read_weight(files, "model.embed_tokens.weight")
    ):
        raise UsageError(
            f"{directory} has an lm_head of its own. Set tie_word_embeddings to false there."
        )
    return files


def read_weight(files: dict[str, Path], name: str, size: torch.Size | None = None) -> torch.Tensor:
    if name not in files:
        raise UsageError(
            f"the files in {min(files.values()).parent} lack {name}. Check its config.json."
        )
    weight = read_slice(files, name)
    if not weight.is_floating_point() or (size and weight.shape != size):
        raise UsageError(
            f"{name} in {files[name]} is {weight.dtype} {list(weight.shape)}, where config.json "
            f"calls for floats{f' {list(size)}' if size else ''}. Give an unquantized model, with "
            "its own config."
        )
    return weight.float()


def random_weight(name: str, size: torch.Size, layers: int, seed: int) -> torch.Tensor:
    """Seeded by its name, so that every rank of every layout draws the same numbers."""
    if len(size) == 1:
        return torch.ones(size)
    number = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7], "big")
    # What each layer adds to the residual stream starts smaller, so that their sum does not grow
    # with the depth.
    spread = 0.02 / math.sqrt(
        2 * layers if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    )
    return torch.empty(size).normal_(0, spread, generator=torch.Generator().manual_seed(number))


@torch.no_grad()
def fill_weights(weights: dict[str, Any], source: Source, seed: int) -> None:
    """One whole weight at a time, of which this rank keeps its slice."""
    for name, weight in weights.items():
        if source.pretrained:
            whole = read_weight(source.files, hub_name(name), weight.shape)
        else:
            whole = random_weight(name, weight.shape, source.shape["num_hidden_layers"], seed)
        local, slices = own_slice(weight)
        local.copy_(whole[slices])
