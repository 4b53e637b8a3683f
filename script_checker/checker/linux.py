"""The system calls that Python's `os` lacks. Their numbers are the same on x86-64 and on Arm."""

import ctypes
import os
import struct
import sys
from pathlib import Path

CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
AT_FDCWD = -100
AT_RECURSIVE = 0x8000
MOUNT_ATTR_RDONLY = 1
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
SYS_MOUNT_SETATTR = 442
SYS_LANDLOCK_CREATE_RULESET = 444
SYS_LANDLOCK_ADD_RULE = 445
SYS_LANDLOCK_RESTRICT_SELF = 446


def call(function: str, *arguments: int | bytes | None) -> int:
    """Call a function of the C library, and raise its error."""
    if sys.platform != "linux":
        raise OSError("this is not Linux")
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]
    result = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def switch_on(option: int) -> None:
    call("prctl", option, 1, 0, 0, 0)


def bind(source: Path, target: Path, flags: int = 0) -> None:
    call("mount", bytes(source), bytes(target), None, MS_BIND | flags, None)


def bind_read_only(source: Path, target: Path) -> None:
    """With all the mounts below it."""
    bind(source, target, MS_REC)
    change = struct.pack("4Q", MOUNT_ATTR_RDONLY, 0, 0, 0)
    call("syscall", SYS_MOUNT_SETATTR, AT_FDCWD, bytes(target), AT_RECURSIVE, change, len(change))
