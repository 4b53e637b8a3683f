"""Which of a node's devices, or cores, belong to this process."""

import glob
import os
import socket
from typing import Any

import torch

from support.runtime import CPU, UsageError, device_type, network_id


def has_nvidia_gpu() -> bool:
    """By the driver's own lists, which work even if CUDA does not, or PyTorch lacks it."""
    if os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return bool(torch.cuda.device_count() or glob.glob("/dev/nvidia[0-9]*"))


def own_devices(name: str, local_rank: int, processes: int) -> list[torch.device]:
    """An equal run of the node's devices: all of them, one, or anything between."""
    found = (torch.accelerator.current_accelerator(check_available=True) or CPU).type
    # Training may fall back to the CPU, but this check must not. The exception is MPS, which has no
    # distributed backend.
    if name != "cpu" and found == "cpu" and has_nvidia_gpu():
        raise UsageError(
            f"this machine has a GPU, but PyTorch {torch.__version__} cannot use it. Install a "
            "driver and a PyTorch that match, or use --device cpu."
        )
    kind = device_type(found if name == "auto" and found != "mps" else name)
    if kind == "cpu":
        return [CPU]
    devices = torch.accelerator.device_count()
    if devices % processes:
        problem = (
            "more processes than devices"
            if processes > devices
            else "they cannot be shared equally"
        )
        counts = " or ".join(str(n) for n in range(1, devices + 1) if devices % n == 0)
        raise UsageError(
            f"{processes} processes on this node, but it has {devices} {kind} devices: {problem}. "
            f"Use --nproc-per-node {counts}, or --device cpu."
        )
    each = devices // processes
    return [
        torch.device(kind, index) for index in range(local_rank * each, (local_rank + 1) * each)
    ]


def take_cores(local_rank: int, processes: int) -> list[int]:
    """Keep this process to its run of the cores. With too few to go round, neighbours share one."""
    can_pin = hasattr(os, "sched_setaffinity")
    cores = sorted(os.sched_getaffinity(0)) if can_pin else list(range(os.cpu_count() or 1))
    first, end = (len(cores) * rank // processes for rank in (local_rank, local_rank + 1))
    cores = cores[first : max(end, first + 1)]
    if can_pin:
        os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    return cores


def hardware_ids(devices: list[torch.device]) -> list[str]:
    """Equal for the same physical device, whatever index each process knows it by."""
    ids = []
    for device in devices:
        if device.type != "cpu":
            uuid = getattr(
                torch.get_device_module(device).get_device_properties(device.index), "uuid", None
            )
            ids.append(str(uuid or (network_id(), device)))
    return ids


def describe(
    rank: int, local_rank: int, devices: list[torch.device], cores: list[int], backend: str
) -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "rank": rank,
        "local_rank": local_rank,
        "devices": [str(device) for device in devices],
        "cores": cores,
        "backend": backend,
        "torch": str(torch.__version__),
        "hardware_ids": hardware_ids(devices),
    }
