"""Refuse what cannot fit, before memory is spent on it."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch

from .errors import UsageError


@functools.cache
def usable_memory() -> float:
    """The machine's bytes, or fewer if this process or its container has a cap."""
    caps = [float("inf")]
    with contextlib.suppress(ImportError):  # Windows has none of these.
        import resource

        caps += [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
        caps += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with contextlib.suppress(OSError, ValueError):
        caps.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(cap for cap in caps if cap > 0)


def require_memory(needed: float, what: str, fix: str) -> None:
    """Linux grants more than it has, and later kills the process with no message."""
    if needed > usable_memory():
        raise UsageError(
            f"{what} needs at least {needed / 1e9:,.1f} GB of memory, "
            f"but the limit here is {usable_memory() / 1e9:,.1f} GB. {fix}"
        )


def require_room_for(build: Callable[[], torch.nn.Module], fix: str) -> None:
    """Measure a model and its gradients on the meta device, where tensors take no memory."""
    with torch.device("meta"):
        weights = sum(parameter.nbytes for parameter in build().parameters())
    require_memory(2 * weights, "the model", fix)
