"""For --device_rpc, where gradients cross RPC without a stop on the CPU."""

import os

import torch
import torch.distributed as dist

from support.runtime import UsageError, device_type


def server_device(name: str) -> torch.device:
    """A server joins no collective on its device, so it may share one with a trainer."""
    if (kind := device_type(name)) != "cuda":
        raise UsageError(
            f"--device_rpc needs a CUDA GPU, and the device here is {kind}. Leave it out."
        )
    return torch.device(kind, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())


def device_maps(
    store: dist.Store, rank: int, servers: int, device: torch.device
) -> dict[str, dict[str, str]]:
    """For each server, where a tensor from this trainer's device arrives.

    Answers take the way back.
    """
    if rank < servers:
        store.set(f"device of server{rank}", str(device))
        return {}
    return {
        f"server{i}": {str(device): store.get(f"device of server{i}").decode()}
        for i in range(servers)
    }
