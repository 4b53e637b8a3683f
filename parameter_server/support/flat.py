"""Many tensors as one, because each tensor in an RPC message has a cost of its own."""

from collections.abc import Sequence

import torch


@torch.no_grad()
def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A new CPU tensor. Unlike parameters_to_vector, this takes channels_last tensors."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors]).cpu()


@torch.no_grad()
def unflatten(flat: torch.Tensor, into: Sequence[torch.Tensor]) -> None:
    pieces = flat.to(into[0].device).split([tensor.numel() for tensor in into])
    for tensor, piece in zip(into, pieces, strict=True):
        tensor.copy_(piece.view(tensor.shape))
