"""Now process.py."""

from .process import M_ARENA_MAX, M_MMAP_THRESHOLD, M_TRIM_THRESHOLD
from .process import set_allocator_to_keep_memory as keep_freed_memory

__all__ = ["M_ARENA_MAX", "M_MMAP_THRESHOLD", "M_TRIM_THRESHOLD", "keep_freed_memory"]
