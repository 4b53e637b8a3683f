"""Send Python values between the ranks' CPUs, without waiting for any device."""

import weakref
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from .errors import UsageError
from .files import map_tensors

_cpu_groups: weakref.WeakValueDictionary[str, dist.ProcessGroup] = weakref.WeakValueDictionary()


def gloo_group(timeout: float) -> dist.ProcessGroup:
    # A new group inherits the device that the job's is bound to, and must name a backend for it.
    bound = dist.group.WORLD and dist.group.WORLD.bound_device_id
    unknown = bound and bound.type not in dist.Backend.backend_capability["gloo"]
    backend = f"cpu:gloo,{bound.type}:gloo" if bound and unknown else "gloo"
    return cast(dist.ProcessGroup, dist.new_group(backend=backend, timeout=timedelta(seconds=timeout)))


def cpu_group(timeout: float) -> dist.ProcessGroup:
    """All ranks over gloo. Every rank must make the first call."""
    if (group := _cpu_groups.get("world")) is None:
        group = _cpu_groups["world"] = gloo_group(timeout)
    return group


def gather(value: Any, timeout: float) -> list[Any]:
    """Every rank's `value`, in rank order."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=cpu_group(timeout))
    return values


def require_same(settings: dict[str, Any], timeout: float) -> None:
    """Ranks that disagree on the data or the batch would hang, or quietly train something else."""
    everyone = gather(settings, timeout)
    for rank, theirs in enumerate(everyone):
        for name, value in everyone[0].items():
            if theirs.get(name) != value:
                raise UsageError(
                    f"rank 0 has {name} {value}, but rank {rank} has {theirs.get(name)}. "
                    "Give every process the same data and flags."
                )


def broadcast(snapshot: Any, source: int, group: dist.ProcessGroup) -> dict[str, Any]:
    """An outline first, then each tensor. Pickled whole, a snapshot would take four times its size to send."""
    sending = dist.get_rank() == source
    outline = [map_tensors(lambda tensor: tensor.to("meta"), snapshot) if sending else None]
    dist.broadcast_object_list(outline, source, group)

    def fill(tensor: torch.Tensor) -> torch.Tensor:
        # empty_like keeps channels_last, which a fused optimizer needs its state to share with the weights.
        tensor = tensor if sending else torch.empty_like(tensor, device="cpu")
        dist.broadcast(plain := tensor.contiguous(), source, group)
        return tensor.copy_(plain)

    return map_tensors(fill, snapshot if sending else outline[0])
