"""Choose the device that a process computes on."""

import torch
import torch.distributed as dist

from .errors import UsageError
from .printing import say
from .process import set_batch_scheduler, set_thread_count

CPU = torch.device("cpu")


def accelerator() -> str | None:
    # Without check_available this names what the wheel was built for, even on a machine that has none.
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found else None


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
    found = accelerator()
    if name == "cpu" or (name == "auto" and found is None):
        return "cpu"
    if name not in ("auto", found):
        usable = f"{found} or cpu" if found else "cpu"
        raise UsageError(f"--device {name} is not a type of device on this machine. Use --device {usable}.")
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


def local_device(name: str, local_rank: int, processes: int, flag: str = "--nproc-per-node") -> torch.device:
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
    backend, world_size = (dist.get_backend(), dist.get_world_size()) if dist.is_initialized() else ("none", 1)
    say(f"device {device} | backend {backend} | world size {world_size} | global batch {global_batch}")


def share_cores(processes: int) -> None:
    """For scripts from an earlier release. Now part of `tune_process_for_cpu`."""
    set_thread_count(processes)
    if accelerator() is None:
        set_batch_scheduler()
