"""Choose one writer for each distinct --out, whether or not the nodes share a disk."""

import contextlib
import os
import uuid
from pathlib import Path

import torch.distributed as dist

from .collectives import gather
from .errors import UsageError


def elect_writer(out: Path, timeout: float) -> bool:
    """True on the lowest rank among those that see the same directory. Every rank must call it.

    Paths prove nothing: one path can be two disks, and two paths one. So the first process of each
    node leaves a mark, and looks for the marks of the nodes before it.
    """
    mark = f".node-{uuid.uuid4().hex}" if os.environ["LOCAL_RANK"] == "0" else None
    try:
        if mark:
            try:
                out.mkdir(parents=True, exist_ok=True)
                (out / mark).touch()
            except OSError as error:
                raise UsageError(f"cannot write to {out}: {error.strerror}. Choose another --out.") from error
        earlier = gather(mark, timeout)[: dist.get_rank()]
        writer = mark is not None and not any(other and (out / other).exists() for other in earlier)
        gather(None, timeout)  # No mark may go before everyone has looked.
        return writer
    finally:
        if mark:
            with contextlib.suppress(OSError):
                (out / mark).unlink()
