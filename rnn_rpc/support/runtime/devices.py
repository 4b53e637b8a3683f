"""Choose the device that a process computes on."""

import functools
import glob
import os
import sys
import warnings

import torch
import torch.distributed as dist

from .errors import UsageError
from .printing import say

CPU = torch.device("cpu")


@functools.cache
def look_for_accelerator() -> tuple[str | None, str | None]:
    """The type of the usable accelerator, or else why one that is present cannot be used."""
    # For a bad driver, PyTorch only warns, and once.
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        # Without check_available this names what the wheel was built for, even on a machine that
        # has none.
        if found := torch.accelerator.current_accelerator(check_available=True):
            return found.type, None
        said = [
            " ".join(str(complaint.message).split(" (Triggered")[0].split())
            for complaint in complaints
        ]
        # From the driver's own list, which works even if CUDA does not.
        listed = torch.cuda.device_count()
    # An XPU build warns "device count is zero" on a machine without one, which is not a fault.
    if reasons := [reason for reason in said if "device count is zero" not in reason]:
        return (
            None,
            f"PyTorch {torch.__version__} cannot use this machine's accelerator ({reasons[0]})",
        )
    if listed:
        return (
            None,
            f"this machine has {listed} GPUs, but PyTorch {torch.__version__} cannot start CUDA",
        )
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not (hidden or torch.backends.cuda.is_built()) and glob.glob("/dev/nvidia[0-9]*"):
        return (
            None,
            f"this machine has an NVIDIA GPU, but PyTorch {torch.__version__} was built without "
            "CUDA",
        )
    return None, None


def accelerator() -> str | None:
    return look_for_accelerator()[0]


def require_no_unusable_accelerator() -> None:
    if trouble := look_for_accelerator()[1]:
        raise UsageError(
            f"{trouble}. Install a driver and a PyTorch that match, or use --device cpu."
        )


def missing_backend(kind: str) -> str | None:
    """Why processes on this type of device cannot communicate, or None if they can."""
    try:
        backend = dist.get_default_backend_for_device(kind)
    except ValueError:
        return f"PyTorch has no distributed backend for {kind}"
    # That was a table look-up: it also names backends that are not built, and gloo for MPS.
    if not dist.is_backend_available(backend):
        return f"{backend}, the backend for {kind}, is not built into this PyTorch"
    if kind not in dist.Backend.backend_capability.get(backend, [kind]):
        return f"{backend}, the backend for {kind}, cannot send {kind} tensors"
    return None


def device_type(name: str, distributed: bool = True) -> str:
    """Turn the value of --device into a type of device that will work."""
    if name == "cpu":
        return "cpu"
    found, trouble = look_for_accelerator()
    if name == "auto" and found is None:
        if trouble and os.environ.get("LOCAL_RANK", "0") == "0":  # Each node has its own driver.
            print(f"Using the CPU, because {trouble}.", file=sys.stderr, flush=True)
        return "cpu"
    require_no_unusable_accelerator()
    if name not in ("auto", found):
        usable = f"{found} or cpu" if found else "cpu"
        raise UsageError(
            f"--device {name} is not a type of device on this machine. Use --device {usable}."
        )
    assert found is not None
    if distributed and (reason := missing_backend(found)):
        if name != "auto":
            raise UsageError(f"{reason}. Use --device cpu, or a PyTorch build with that backend.")
        say(f"Using the CPU, because {reason}.")
        return "cpu"
    return found


def single_device(name: str) -> torch.device:
    """The device of a script that runs as one process."""
    kind = device_type(name, distributed=False)
    return CPU if kind == "cpu" else torch.device(kind, 0)


def local_device(
    name: str, local_rank: int, processes: int, flag: str = "--nproc-per-node"
) -> torch.device:
    """The device of one of this node's `processes`, whose number the user set with `flag`."""
    kind = device_type(name)
    if kind == "cpu":
        return CPU
    devices = torch.accelerator.device_count()
    if processes > devices:
        raise UsageError(
            f"{processes} processes on this node, but it has {devices} {kind} devices. "
            f"Use {flag} {devices}, or --device cpu."
        )
    return torch.device(kind, local_rank)


def default_processes(name: str = "auto") -> int:
    """One process a device, or two on the CPU."""
    found = accelerator()
    usable = found is not None and name in ("auto", found) and not missing_backend(found)
    return torch.accelerator.device_count() if usable else 2


def announce(device: torch.device | str, global_batch: int) -> None:
    """Print the job's first line."""
    backend, world_size = (
        (dist.get_backend(), dist.get_world_size()) if dist.is_initialized() else ("none", 1)
    )
    say(
        f"device {device} | backend {backend} | world size {world_size} | global batch "
        f"{global_batch}"
    )
