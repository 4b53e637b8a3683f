"""Write files so that a kill or a full disk leaves the old version whole, and read them with care."""

import contextlib
import errno
import io
import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from .errors import UsageError


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with open(temporary, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise cannot_write(path, error) from error
    # The rename survives a power cut only once the directory is synced. Not every file system can.
    with contextlib.suppress(OSError):
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def cannot_write(path: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write {path}: {error.strerror}. Make room there, or choose another --out.")


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    return value


def on_cpu(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().cpu(), value)


def save_tensors(path: Path, value: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(on_cpu(value), buffer)
    write_atomically(path, buffer.getbuffer())


def load_tensors(path: Path, fix: str) -> Any:
    try:
        # torch.load skips the archive's checksums, and would accept weights with flipped bits.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is None:
                return torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. {fix}") from error
    except MemoryError:
        raise
    except Exception:  # Damage can surface as nearly any exception.
        pass
    raise UsageError(f"{path} is damaged, or was not written by these examples. {fix}")


def lock(path: Path, wait: bool) -> IO[bytes] | None:
    """Lock a file until it is closed or the process ends, however it ends. None if another process has it."""
    file = open(path, "ab")  # noqa: SIM115 (the caller holds the lock by keeping it open)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike flock, this works over NFS and is not inherited by loader workers.
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            return None
        print(f"note: cannot lock {path} ({error.strerror}), so keep other jobs out of it.", file=sys.stderr)
    return file
