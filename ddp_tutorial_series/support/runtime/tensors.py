"""Handle many tensors at once: as one flat tensor, or inside nested dicts, lists and tuples."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


@torch.no_grad()
def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One CPU tensor, to send as one message. parameters_to_vector refuses channels_last."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors]).cpu()


@torch.no_grad()
def unflatten(flat: torch.Tensor, into: Sequence[torch.Tensor]) -> None:
    pieces = flat.to(into[0].device).split([tensor.numel() for tensor in into])
    for tensor, piece in zip(into, pieces, strict=True):
        tensor.copy_(piece.view(tensor.shape))


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    return value


def on_cpu(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().cpu(), value)
