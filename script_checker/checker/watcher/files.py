"""Record what the script writes, and stop it before it changes a file that is the user's.

Python reports its own file operations to an audit hook. Those made in C or by another program are
not reported, so the two usual ones, torch.save and safetensors, are wrapped.
"""

import contextlib
import hashlib
import importlib
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import journal
from .wrapping import wrap

CHECKPOINT_NAME = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|metadata)(\W|_|$)")

checkpoint_writes = itertools.count(1)
unwatched: list[Path] = []  # The checker's own files, and downloads, which the user wants kept.


def real(path: Any) -> Path:
    return Path(os.path.realpath(os.fsdecode(path)))


def is_watched(path: Path) -> bool:
    return not any(path.is_relative_to(other) for other in unwatched)


def marker(path: Path) -> Path:
    """A link that says that this trial made `path`, outside the scratch directory."""
    return Path(journal.settings.scratch, "made", hashlib.sha1(os.fsencode(path)).hexdigest())


def protect(path: Path, verb: str) -> None:
    """Stop if `path` was there before the trial. Otherwise note that it is the trial's own."""
    if path.is_relative_to(journal.settings.scratch):
        return
    if path.is_socket() or path.is_fifo():
        return
    exists = os.path.lexists(path)  # First, because another rank marks a path before making it.
    if any(marker(part).is_symlink() for part in (path, *path.parents)):
        return
    if exists:
        advice = "Move it away, or point the script at {out}"
        journal.halt("refused", reason=f"it would {verb} {path}, which is yours. {advice}")
    with contextlib.suppress(FileExistsError):
        marker(path).symlink_to(path)


def protect_entry(name: Any, verb: str) -> Path:
    """For a name that is removed or replaced: the entry, what it links to, and all below it."""
    name = os.path.abspath(os.fsdecode(name))
    entry = real(os.path.dirname(name)) / os.path.basename(name)
    if is_watched(entry):
        protect(entry, verb)
        for path in (entry, *entry.rglob("*")):
            if path.is_symlink() and path.exists():
                protect(real(path), verb)
    return entry


def writing(name: Any, truncates: bool, is_checkpoint: bool = False) -> None:
    path = real(name)
    if not is_watched(path) or (path.exists() and not path.is_file()):
        return
    protect(path, "overwrite" if truncates else "change")
    is_checkpoint = is_checkpoint or bool(CHECKPOINT_NAME.search(path.name))
    number = next(checkpoint_writes) if is_checkpoint else None
    has_content = path.exists() and path.stat().st_size > 0
    journal.record(
        "write",
        path=str(path),
        truncates=truncates,
        overwrites=truncates and has_content,
        checkpoint=number,
        by_library=journal.called_by_library(),
    )
    if journal.settings.kill_in_write == [journal.rank, number]:
        unwatched.append(path)
        path.write_bytes(b"")  # What a kill leaves just after the file was opened.
        journal.halt("kill now")


def opening(name: Any, flags: int) -> None:
    if isinstance(name, int):
        return
    if flags & (os.O_WRONLY | os.O_RDWR):
        if not (flags & os.O_EXCL and os.path.lexists(name)):  # That fails by itself.
            writing(name, truncates=bool(flags & os.O_TRUNC))
    elif CHECKPOINT_NAME.search(os.path.basename(os.fsdecode(name))) and os.path.isfile(name):
        journal.record("read", path=str(real(name)))


def audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        opening(args[0], args[2])
    elif event == "os.truncate" and not isinstance(args[0], int):
        writing(args[0], truncates=True)
    elif event == "os.mkdir" and not os.path.lexists(args[0]):
        if not any(other.is_relative_to(real(args[0])) for other in unwatched):  # Such as ~/.cache.
            protect_entry(args[0], "make")
    elif event in ("os.link", "os.symlink") and not os.path.lexists(args[1]):
        protect_entry(args[1], "make")
    elif event == "os.rename" and os.path.lexists(args[0]):
        source = protect_entry(args[0], "move")
        target = protect_entry(args[1], "overwrite")
        is_checkpoint = bool(CHECKPOINT_NAME.search(target.name))
        journal.record("rename", source=str(source), path=str(target), checkpoint=is_checkpoint)
    elif event in ("os.remove", "os.rmdir", "shutil.rmtree"):
        # rmtree is checked as a whole. It then removes names relative to an open directory.
        is_relative = len(args) > 1 and args[1] not in (None, -1)
        if not is_relative and os.path.lexists(args[0]):
            journal.record("remove", path=str(protect_entry(args[0], "delete")))


def torch_save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(f, str | os.PathLike):
        writing(f, truncates=True, is_checkpoint=True)
    elif isinstance(name := getattr(f, "name", None), str):
        writing(name, truncates=False, is_checkpoint=True)  # It is open already.
    original(obj, f, *args, **kwargs)


def torch_load(original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(f, str | os.PathLike) and os.path.isfile(f):
        journal.record("read", path=str(real(f)))
    return original(f, *args, **kwargs)


def save_file(
    original: Callable[..., None], tensors: Any, filename: Any, *args: Any, **kw: Any
) -> None:
    writing(filename, truncates=True, is_checkpoint=True)
    original(tensors, filename, *args, **kw)


def download_caches() -> list[Path]:
    """Not TORCH_HOME or HF_HOME as a whole, because people keep their own files there too."""
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    hugging_face = os.environ.get("HF_HOME", f"{cache}/huggingface")
    paths = [f"{hugging_face}/{name}" for name in ("hub", "datasets", "xet", "modules")]
    paths.append(os.environ.get("TORCH_HOME", f"{cache}/torch") + "/hub")
    paths += [
        os.environ[name] for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE") if name in os.environ
    ]
    project = Path(journal.settings.script).parent
    return [real(path) for path in paths if not project.is_relative_to(real(path))]


def install() -> None:
    scratch = Path(journal.settings.scratch)
    unwatched.extend(scratch / name for name in ("private", "made", "reference"))
    unwatched.extend(download_caches())
    wrap(torch, "save", torch_save)
    wrap(torch, "load", torch_load)
    if importlib.util.find_spec("safetensors") and importlib.util.find_spec("numpy"):
        wrap(importlib.import_module("safetensors.torch"), "save_file", save_file)
    sys.addaudithook(audit)
