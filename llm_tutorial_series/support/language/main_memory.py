"""How much main memory a process may use."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from ..runtime import UsageError


@functools.cache
def usable_memory() -> float:
    """The machine's bytes, or fewer if this process or its cgroup has a cap."""
    caps = [float("inf")]
    with contextlib.suppress(ImportError):  # Windows has none of these.
        import resource

        caps += [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
        caps += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in cgroup_limit_files():
        with contextlib.suppress(OSError, ValueError):
            caps.append(int(path.read_text()))
    return min(cap for cap in caps if cap > 0)


def cgroup_limit_files(root: Path = Path("/")) -> Iterator[Path]:
    """Of this process's cgroup, where Slurm sets a job's cap, and of all those above it."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):
                if not controllers:  # Version 2.
                    yield root / "sys/fs/cgroup" / group / "memory.max"
                elif "memory" in controllers.split(","):
                    yield root / "sys/fs/cgroup/memory" / group / "memory.limit_in_bytes"


def require_memory(needed: float, what: str, fix: str) -> None:
    """Linux grants more than it has, and later kills the process with no message."""
    if needed > usable_memory():
        raise UsageError(
            f"{what} needs at least {needed / 1e9:,.1f} GB of memory, "
            f"but the limit here is {usable_memory() / 1e9:,.1f} GB. {fix}"
        )


def set_allocator_to_return_memory() -> None:
    """Otherwise glibc keeps a large model's gathered weights, which undoes the gain of sharding."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 128 << 10)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, 128 << 10)  # M_TRIM_THRESHOLD
