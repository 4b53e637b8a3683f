"""Load pretrained weights into a torchvision ResNet, all but its last layer's."""

import contextlib
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from ..runtime import UsageError
from ..runtime.files import lock


def load_pretrained(model: Any, name: str, source: str) -> None:
    """`source` is "imagenet", a name on Hugging Face's hub, or a file with a state_dict."""
    if source == "imagenet":
        weights = download(name)
    elif is_hub_name(source):
        weights = read(download_from_hub(source))
    else:
        weights = read(Path(source).expanduser())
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


def is_hub_name(source: str) -> bool:
    """Such as timm/resnet18.a1_in1k. A mistyped file's name should not reach the network."""
    path = Path(source)
    is_file_name = path.exists() or path.suffix in (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not is_file_name


def download_from_hub(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise UsageError(
            f"--weights {name} is no file. For a name on the hub: pip install huggingface_hub "
            "safetensors."
        ) from error
    try:
        return Path(hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # The hub's errors and its HTTP client's share no other class.
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"--weights {name} is no file, and the hub gave no model.safetensors for it ({cause}). "
            "Check the name."
        ) from error


def read(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"--weights {path} is not a file. Give one, a hub's name, or imagenet.")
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
