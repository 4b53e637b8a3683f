"""Load pretrained weights into a torchvision ResNet, all but its last layer's."""

import contextlib
import pickle
from pathlib import Path
from typing import Any

import torch

from ..runtime import UsageError
from ..runtime.files import lock


def load_pretrained(model: Any, name: str, source: str) -> None:
    """`source` is "imagenet", or a state_dict in a file of PyTorch's or in a .safetensors file."""
    weights = download(name) if source == "imagenet" else read(Path(source).expanduser())
    if not isinstance(weights, dict):
        raise UsageError(f"{source} holds no state_dict. Save model.state_dict() of a {name}.")
    try:
        # The last layer is for other classes, and keeps the weights that it has.
        model.load_state_dict(weights | model.fc.state_dict(prefix="fc."))
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise UsageError(
            f"{source} is not a {name} with torchvision's names ({cause}). Check --model."
        ) from error


def download(name: str) -> Any:
    from torchvision import models

    directory = Path(torch.hub.get_dir())
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # The first process to get the lock downloads. The others then find the file in place.
        with lock(directory / f"{name}.lock", wait=True) or contextlib.nullcontext():
            return models.get_model_weights(name).DEFAULT.get_state_dict(check_hash=True)
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"cannot download {name}'s weights ({error}). Give --weights a file."
        ) from error


def read(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"--weights {path} is not a file. Give one, or imagenet.")
    if path.suffix == ".safetensors":
        try:
            from safetensors import SafetensorError
            from safetensors.torch import load_file
        except ImportError as error:
            raise UsageError(
                f"{path} needs the safetensors package: pip install safetensors."
            ) from error
        try:
            return load_file(path)
        except (OSError, SafetensorError) as error:
            raise UsageError(f"cannot read {path} ({error}). Download it again.") from error
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, LookupError, RuntimeError, pickle.UnpicklingError) as error:
        raise UsageError(
            f"{path} is damaged, or holds more than tensors. Give a saved state_dict."
        ) from error
