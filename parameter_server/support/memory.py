"""Keep the C library from handing memory back to the system after every step."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """PyTorch caches no CPU memory, so by default glibc faults each step's activations in anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # The most that glibc allows.
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
