"""Choose the devices of trainers and servers, and put a server's model on one or two."""

import os
from collections.abc import Sequence

import torch
from torch import nn

from ..runtime import CPU, UsageError, device_type, say


def server_devices(name: str, wanted: int | None) -> list[torch.device]:
    """The devices for --device and --num_gpus. By default, one accelerator if there is one."""
    kind = device_type(name)
    present = 0 if kind == "cpu" else torch.accelerator.device_count()
    wanted = min(1, present) if wanted is None else wanted
    if wanted > present:
        shortage = f"--num_gpus is {wanted}, but --device {name} has {present} accelerators here"
        if name != "auto":
            raise UsageError(f"{shortage}. Use --num_gpus {present}.")
        say(f"Using {present or 'the CPU'}, because {shortage}.")
    return [torch.device(kind, index) for index in range(min(wanted, present))] or [CPU]


def to_own_device(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.to(next(layer.parameters()).device) for tensor in inputs)


def spread(model: nn.Module, devices: list[torch.device]) -> nn.Module:
    """Give each device a run of the model's layers, which must be applied one after another."""
    if len(devices) == 1:
        return model.to(devices[0])
    layers = [layer for layer in model.children() if list(layer.parameters())]
    for i, layer in enumerate(layers):
        layer.to(devices[i * len(devices) // len(layers)])
        layer.register_forward_pre_hook(to_own_device)
    return model


def role_device(name: str, ranks: Sequence[int]) -> torch.device:
    """One device for each of `ranks`, counted within its node. Other ranks get the CPU."""
    rank = int(os.environ["RANK"])
    kind = device_type(name)
    first = rank - int(os.environ["LOCAL_RANK"])
    neighbours = [
        r for r in range(first, first + int(os.environ["LOCAL_WORLD_SIZE"])) if r in ranks
    ]
    if kind == "cpu" or rank not in neighbours:
        return CPU
    if (devices := torch.accelerator.device_count()) >= len(neighbours):
        return torch.device(kind, neighbours.index(rank))
    shortage = (
        f"{len(neighbours)} processes on this node need a device, but it has {devices} {kind} "
        "devices"
    )
    if name != "auto":
        raise UsageError(f"{shortage}. Start fewer on each node, or use --device cpu.")
    if rank == neighbours[0]:
        print(f"Using the CPU, because {shortage}.", flush=True)
    return CPU
