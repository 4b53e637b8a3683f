"""Write files so that a kill or a full disk leaves the old version whole, and check them."""

import contextlib
import errno
import itertools
import json
import os
import pickle
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import torch

from .errors import UsageError
from .printing import note, say
from .tensors import map_tensors, on_cpu

CHECKSUMS = ".checksums"  # A directory in --out.


class Damaged(UsageError):
    """The file fails its own checksums."""


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole.

    What was there may be kept under another name.
    """
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_as and path.exists():
            add_name(path, keep_as)
        os.replace(temporary, path)
    except (OSError, RuntimeError) as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        # torch.save reports a failed write as a RuntimeError of its own.
        if isinstance(cause := error if isinstance(error, OSError) else error.__context__, OSError):
            raise cannot_write(path, cause) from error
        raise
    # The rename survives a power cut only once the directory is synced. Not every file system can.
    with contextlib.suppress(OSError):
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def record_of(path: Path) -> Path:
    return path.parent / CHECKSUMS / path.name


@contextlib.contextmanager
def replacing_result(path: Path) -> Iterator[IO[bytes]]:
    """As `replacing`, but a file that is not as we left it is kept under another name."""
    record = record_of(path)
    with replacing(path) as file:
        yield file
        file.flush()
        new = checksum(Path(file.name))
        old = checksum(path) if path.exists() else new
        ours = record.read_bytes() if record.exists() else b""
        if old != new and old not in ours:
            names = (path.with_stem(f"{path.stem}.earlier-{n}") for n in itertools.count(1))
            kept = next(name for name in names if not os.path.lexists(name))
            add_name(path, kept)
            say(f"note: this run did not leave {path} as it is. It is kept as {kept}.")
            old = new
        record.parent.mkdir(exist_ok=True)
        write_atomically(record, old + new)  # Both, because a kill may come before the rename.


def add_name(path: Path, name: Path) -> None:
    """Hard-link or copy `path` to `name`. After a rename, a kill could leave nothing at `path`."""
    temporary = name.with_name(f".{name.name}.tmp")
    temporary.unlink(missing_ok=True)
    try:
        os.link(path, temporary)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(path, temporary)
    os.replace(temporary, name)
    # A rename does nothing if both were names of one file already.
    temporary.unlink(missing_ok=True)


def checksum(path: Path) -> bytes:
    total = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            total = zlib.crc32(chunk, total)
    return f"{total:08x}\n".encode()


def is_json_with(path: Path, keys: Iterable[str]) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and all(key in content for key in keys)


def not_ours(path: Path) -> UsageError:
    return UsageError(
        f"{path} is in the way of this run's results, and is not a file as these examples wrote "
        "it. Move it away, or choose another --out."
    )


def cannot_write(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"cannot write {path}: {error.strerror}. Make room there, or choose another --out."
    )


def save_tensors(path: Path, value: dict[str, Any], keep_as: Path | None = None) -> None:
    with replacing(path, keep_as) as file:
        torch.save(on_cpu(value), file)


def save_weights(path: Path, weights: dict[str, Any]) -> None:
    with replacing_result(path) as file:
        torch.save(map_tensors(torch.Tensor.contiguous, on_cpu(weights)), file)


def is_whole_archive(file: IO[bytes]) -> bool:
    """torch.load skips the archive's checksums, and would accept weights with flipped bits."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except MemoryError:
        raise
    except Exception as error:  # Damage can surface as nearly any exception, and as EINVAL.
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        return False


def load_tensors(path: Path, fix: str, mapped: bool = False) -> Any:
    """If `mapped`, the tensors stay in the file until they are read."""
    try:
        with open(path, "rb") as file:
            if not is_whole_archive(file):
                raise Damaged(f"{path} is damaged, or was not written by these examples. {fix}")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except (FileNotFoundError, IsADirectoryError) as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. {fix}") from error
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Fix that first.") from error
    except pickle.UnpicklingError as error:
        raise UsageError(f"{path} was not written by these examples. {fix}") from error


def claim(out: Path) -> IO[bytes]:
    """Keep other jobs out of a directory, for as long as the file that is returned stays open."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        held = lock(out / ".lock", wait=False)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UsageError(
            f"cannot write to {out}: {error.strerror}. Choose another --out."
        ) from error
    if held is None:
        raise UsageError(f"another job is writing to {out}. Wait for it, or choose another --out.")
    return held


def lock(path: Path, wait: bool) -> IO[bytes] | None:
    """Lock a file until it is closed or the process ends, however it ends.

    None if another process has it.
    """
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
        note(f"cannot lock {path} ({error.strerror}), so keep other jobs out of it.")
    return file
