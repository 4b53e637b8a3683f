"""Turn --model (a preset, a directory or a name on the hub) into a shape, tokenizer and weights."""

import hashlib
import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from torch.distributed.tensor import DTensor, distribute_tensor

from ..runtime import UsageError, once_per_node
from .llama_config import INDEX, PRESETS, preset_config, read_json, shape_of
from .model_directory import require_another_source, require_room
from .tokenizing import Bytes, byte_files, read_tokenizer

COMPANIONS = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
]
COMPANIONS += [
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
]
COMPANIONS += ["LICENSE", "LICENSE.txt", "USE_POLICY.md"]
LAYER = r"(input|post_attention)_layernorm|self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj"


@dataclass
class Source:
    config: dict[str, Any]  # As in config.json.
    shape: dict[str, Any]
    tokenizer: Bytes = field(default_factory=Bytes)
    # Files that go with it to the export.
    companions: dict[str, bytes] = field(default_factory=byte_files)
    # Where each weight is. Empty for a new model.
    files: dict[str, Path] = field(default_factory=dict)

    @property
    def pretrained(self) -> bool:
        return bool(self.files)

    @property
    def longest(self) -> int:
        return self.config.get("max_position_embeddings") or 2048


def hub_name(name: str) -> str:
    return name if name.startswith("lm_head.") else f"model.{name}"


def locate(model: str, *patterns: str) -> Path:
    """The model's directory.

    From the hub, only its config and the files that match `patterns` are fetched.
    """
    if (path := Path(os.path.expanduser(model))).is_dir():
        return path
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) or path.parent.exists():
        raise UsageError(
            f"the model {model} is not a directory. Give one in Hugging Face's format, a name on "
            f"its hub such as OWNER/NAME, or for training one of {', '.join(PRESETS)}."
        )
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise UsageError(
            f"downloading {model} needs a package: pip install huggingface_hub."
        ) from error
    try:
        return Path(snapshot_download(model, allow_patterns=["config.json", *patterns]))
    except Exception as error:  # Each HTTP library has its own.
        raise UsageError(
            f"cannot download {model} ({type(error).__name__}). Check the name, the network and "
            "the room on the disk. For a gated model, set HF_TOKEN."
        ) from error


def read_shape(model: str) -> Source:
    config = preset_config(model) if model in PRESETS else read_json(locate(model) / "config.json")
    return Source(config, shape_of(config, f"the config of {model}"))


def fetch(model: str, weights: bool) -> Path:
    read_shape(model)  # A refusal should not cost a download first.
    return locate(model, *COMPANIONS, *([INDEX, "model*.safetensors"] if weights else []))


def read_model(model: str | Path, weights: bool = True) -> Source:
    directory = model if isinstance(model, Path) else fetch(model, weights)
    source = read_shape(str(directory.absolute()))
    source.tokenizer = read_tokenizer(directory, source.config)
    if (directory / "tokenizer.json").exists():
        source.companions = {
            n: (directory / n).read_bytes() for n in COMPANIONS if (directory / n).exists()
        }
    source.files = list_weights(directory, source.shape) if weights else {}
    return source


def open_model(args: Namespace) -> Source:
    """Call on every rank."""
    if args.model in PRESETS:
        source = read_shape(args.model)
    else:
        directory = once_per_node(lambda: fetch(args.model, not args.from_scratch), args.timeout)
        require_another_source(args.out, directory)
        source = read_model(directory, weights=not args.from_scratch)
    if args.seq_len > source.longest:
        raise UsageError(
            f"--seq_len {args.seq_len} is over the {source.longest:,} tokens that this model reads."
        )
    # Now, and not only at the export, when all the training is done.
    once_per_node(
        lambda: dist.get_rank() == 0 and require_room(args.out, source.companions), args.timeout
    )
    return source


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot read {path} ({error}). Copy or download it again.") from error


def list_weights(directory: Path, shape: dict[str, Any]) -> dict[str, Path]:
    if (directory / "model.safetensors").exists():
        names = {"model.safetensors"}
    elif (directory / INDEX).exists():
        weight_map = read_json(directory / INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise UsageError(f"{directory / INDEX} has no weight_map. Copy or download it again.")
        names = set(map(str, weight_map.values()))
    else:
        raise UsageError(
            f"{directory} has no model.safetensors. Save the weights so, or train --from_scratch."
        )
    files: dict[str, Path] = {}
    for path in (directory / name for name in sorted(names)):
        with opened(path) as file:
            files |= dict.fromkeys(file.keys(), path)
    if not files:
        raise UsageError(
            f"{directory} holds no weights. Copy or download it again, or train --from_scratch."
        )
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
    # For each weight anew, or the whole mapped file ends up in memory.
    with opened(files[name]) as file:
        weight = file.get_tensor(name)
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
        if isinstance(weight, DTensor):
            whole = distribute_tensor(
                whole, weight.device_mesh, weight.placements, src_data_rank=None
            )
        weight.copy_(whole)
