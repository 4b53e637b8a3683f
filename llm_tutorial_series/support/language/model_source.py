"""Turn --model (a preset, a directory or a name on the hub) into a shape, tokenizer and weights."""

import os
import re
from argparse import Namespace
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..runtime import UsageError, note, once_per_node, say
from .architecture import Architecture, Counts
from .llama_config import EDITED, INDEX, PRESETS, family_of, preset_config, read_json, shape_of
from .model_directory import require_another_source, require_room
from .probes import fingerprint, same_fingerprint, unused_weights
from .tokenizing import Bytes, byte_files, read_tokenizer
from .weight_files import check_tensors, list_tensors, some_names

# Patterns of the files that go with a model to its export.
COMPANIONS = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
    "LICENSE",
    "LICENSE.txt",
    "USE_POLICY.md",
]
WEIGHTS = [INDEX, "model*.safetensors"]


@dataclass
class Source:
    config: dict[str, Any]  # As in config.json.
    shape: dict[str, Any]
    tokenizer: Bytes = field(default_factory=Bytes)
    companions: dict[str, bytes] = field(default_factory=byte_files)
    # Where each weight is. Empty for a new model.
    files: dict[str, Path] = field(default_factory=dict)
    architecture: Any = None

    @property
    def pretrained(self) -> bool:
        return bool(self.files)

    @property
    def longest(self) -> int:
        return self.config.get("max_position_embeddings") or 2048

    @cached_property
    def counts(self) -> Counts:
        return self.architecture.count(self.shape)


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


def read_config(model: str, architecture: Architecture) -> Source:
    """Without its tokenizer and its weights."""
    if model in PRESETS:
        config = preset_config(model, architecture.families)
    else:
        config = read_json(locate(model) / "config.json")
    shape = shape_of(config, f"the config of {model}", architecture)
    return Source(config, shape, architecture=architecture)


def open_config(args: Namespace, architecture: Architecture) -> Source:
    """Call on every rank. It is enough to check a layout, before anything large is downloaded."""
    model = args.model
    if model not in PRESETS:
        directory = once_per_node(lambda: locate(args.model), args.timeout)
        require_another_source(args.out, directory)
        model = str(directory.absolute())
    source = read_config(model, architecture)
    if args.seq_len > source.longest:
        raise UsageError(
            f"--seq_len {args.seq_len} is over the {source.longest:,} tokens that this model reads."
        )
    return source


def add_tokenizer(source: Source, directory: Path) -> None:
    source.tokenizer = read_tokenizer(directory, source.config)
    if (directory / "tokenizer.json").exists():
        paths = [path for pattern in COMPANIONS for path in directory.glob(pattern)]
        source.companions = {p.relative_to(directory).as_posix(): p.read_bytes() for p in paths}


def find_weights(source: Source, directory: Path, edited: bool) -> dict[str, Path]:
    """Only an edited model may have weights that its files lack."""
    files = list_tensors(directory)
    check_tensors(files, source.architecture.outline(source.shape), may_lack=edited)
    return files


def is_edited_since(source: Source, ours: list[float]) -> bool:
    """Whether the model computes something other than the code that wrote the config."""
    stock = source.architecture.fingerprints.get(family_of(source.config))
    return not same_fingerprint(ours, source.config.get("fingerprint", stock))


def describe_in_config(source: Source, ours: list[float]) -> None:
    """Make the config, which the export gets, true of what the model computes."""
    architecture = source.architecture
    config = source.config
    family = family_of(config)
    config |= {key: value for key, value in architecture.settings.items() if value}
    config.pop("fingerprint", None)
    config["model_type"] = family
    if not same_fingerprint(ours, architecture.fingerprints.get(family)):
        config["model_type"] = EDITED + family
        config["architectures"] = ["EditedForCausalLM"]
        config["fingerprint"] = ours
        say(
            f"note: {architecture.file} does not compute the stock {family}. The export will have "
            f"the model_type {config['model_type']}, which generate.py reads and transformers "
            f"does not. Its fingerprint is {ours}."
        )


def fetch_model(source: Source, args: Namespace) -> None:
    """Call on every rank. Adds the tokenizer and the weights' files, downloaded if need be."""
    ours = once_per_node(lambda: fingerprint(source.architecture, source.shape), args.timeout)
    if args.model not in PRESETS:
        patterns = COMPANIONS if args.from_scratch else COMPANIONS + WEIGHTS
        directory = once_per_node(lambda: locate(args.model, *patterns), args.timeout)
        add_tokenizer(source, directory)
        if not args.from_scratch:
            edited = is_edited_since(source, ours)
            source.files = once_per_node(
                lambda: find_weights(source, directory, edited), args.timeout
            )
    describe_in_config(source, ours)
    if "fingerprint" in source.config:
        find = partial(unused_weights, source.architecture, source.shape)
        if unused := once_per_node(find, args.timeout):
            say(f"note: the loss does not depend on {some_names(unused)}, which will not learn.")
    require_room_for_export(source, args)


def require_room_for_export(source: Source, args: Namespace) -> None:
    """Now, and not only at the export, when all the training is done."""
    once_per_node(
        lambda: dist.get_rank() == 0 and require_room(args.out, source.companions), args.timeout
    )


def read_model(model: str | Path, architecture: Architecture, *others: Architecture) -> Source:
    """In one process, to use a model as it is. One of `others` is taken if it has its family."""
    name = str(model.absolute()) if isinstance(model, Path) else model
    config = read_json(locate(name) / "config.json")  # A preset has no weights to read.
    architecture = next(
        (each for each in others if family_of(config) in each.families), architecture
    )
    file = architecture.file
    source = read_config(name, architecture)
    directory = locate(name, *COMPANIONS, *WEIGHTS)
    edited = is_edited_since(source, fingerprint(architecture, source.shape))
    if edited and "fingerprint" in source.config:
        raise UsageError(
            f"{model} was trained with an edited {file}, and this one computes something else. "
            f"Use generate.py beside the {file} that trained it."
        )
    if edited:
        note(f"{file} has been edited, and does not compute the stock model that is in {model}.")
    add_tokenizer(source, directory)
    source.files = find_weights(source, directory, edited)
    return source
