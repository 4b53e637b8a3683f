"""Find a pretrained model's tensors in its safetensors files, and read slices of them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..runtime import UsageError, say
from .architecture import hub_name
from .llama_config import INDEX, read_json


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot read {path} ({error}). Copy or download it again.") from error


def list_tensors(directory: Path) -> dict[str, Path]:
    """The file that has each."""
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
    return files


def read_slice(files: dict[str, Path], name: str, slices: Any = ...) -> torch.Tensor:
    # For each tensor anew, or the whole mapped file ends up in memory.
    with opened(files[name]) as file:
        return file.get_slice(name)[slices] if slices else file.get_tensor(name)


def check_tensors(files: dict[str, Path], model: torch.nn.Module, may_lack: bool) -> None:
    """The model must use every tensor in the files. If `may_lack`, it may have more."""
    directory = min(files.values()).parent
    code = f"{type(model).__module__}.py"
    wanted = {hub_name(name): tensor for name, tensor in model.state_dict().items()}
    for name in files:
        if name in wanted:
            check_tensor(files, name, wanted[name])
        elif name == "lm_head.weight":
            if not read_slice(files, name).equal(read_slice(files, "model.embed_tokens.weight")):
                raise UsageError(
                    f"{directory} has an lm_head of its own. Set tie_word_embeddings to false "
                    "there."
                )
        elif not name.endswith(".inv_freq"):  # Old files hold these, which follow from the config.
            raise UsageError(
                f"{files[name]} has {name}, which {code} would not use with that config.json."
            )
    if lacking := [name for name in wanted if name not in files]:
        if not may_lack:
            raise UsageError(f"the files in {directory} lack {lacking[0]}. Check its config.json.")
        say(f"note: {directory} lacks {some_names(lacking)}, which start as {code} says.")


def check_tensor(files: dict[str, Path], name: str, wanted: torch.Tensor) -> None:
    with opened(files[name]) as file:
        stored = file.get_slice(name)
        size = stored.get_shape()
        dtype = (stored[:0] if size else file.get_tensor(name)).dtype
    if dtype.is_floating_point != wanted.is_floating_point() or size != list(wanted.shape):
        raise UsageError(
            f"{name} in {files[name]} is {dtype} {size}, where config.json calls for "
            f"{wanted.dtype} {list(wanted.shape)}. Give an unquantized model, with its own config."
        )


def some_names(names: list[str]) -> str:
    """With one name for all the layers that have it."""
    patterns = (re.sub(r"layers\.\d+", "layers.*", name) for name in names)
    return ", ".join(dict.fromkeys(patterns))
