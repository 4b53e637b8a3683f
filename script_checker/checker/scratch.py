"""The directory that gets all that trials write, and how the kernel keeps them to it."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import keeper, landlock, view
from .mirror import MOST_IN_ALL, link_entries, mirror


class Scratch:
    """A trial starts in a mirror of the working directory, and nothing keeps it there."""

    advice = ""  # For a script that was denied a permission.

    def __init__(self, root: Path) -> None:
        self.root = root
        self.private = root / "private"
        self.written = root / "written"  # By the last trial.
        self.own = self.written  # It has {out} and TMPDIR.
        self.cache_variables: dict[str, str] = {}

    @property
    def out(self) -> Path:
        return self.own / "out"

    @property
    def temporary(self) -> Path:
        return self.own / "tmp"

    def in_trial(self, path: Path) -> Path:
        return self.written / "mirror" / path.relative_to(path.anchor)

    def shown(self, text: str) -> str:
        """With each path as the user would write it."""
        text = text.replace(str(self.out), "{out}")
        text = text.replace(str(self.written / "mirror"), "")
        return re.sub(rf"(?<![\w./]){re.escape(os.path.join(Path.cwd(), ''))}", "", text)

    def reset(self) -> None:
        """Forget all that the last trial wrote."""
        remove(self.written)
        mirror(Path.cwd(), self.in_trial(Path.cwd()))
        for parent in Path.cwd().parents:  # For paths such as ../data.
            link_entries(parent, self.in_trial(parent), MOST_IN_ALL)

    def protect(self) -> None:
        """Called in the process that starts a trial."""

    def mirror_download_caches(self) -> None:
        """They outlast a trial, so that a model is downloaded only once."""
        home = os.environ.get("XDG_CACHE_HOME", "~/.cache")
        defaults = {"HF_HOME": f"{home}/huggingface", "TORCH_HOME": f"{home}/torch"}
        for name in (*defaults, "HF_HUB_CACHE", "HF_DATASETS_CACHE"):
            if source := os.environ.get(name, defaults.get(name)):
                target = self.root / "caches" / name
                mirror(Path(source).expanduser().resolve(), target)
                self.cache_variables[name] = str(target)


class WithLandlock(Scratch):
    """A write outside the mirror, or through one of its links, is refused."""

    advice = (
        ". This system allows no private view of your files, so a trial cannot change them, and "
        "can make new ones only in the working directory and in {out}"
    )

    def protect(self) -> None:
        landlock.enter(self.root)


class WithView(Scratch):
    """Every path is as it really is, and may be written to."""

    def in_trial(self, path: Path) -> Path:
        return path

    def reset(self) -> None:
        remove(self.written)

    def protect(self) -> None:
        top = view.enter(self.written, self.root)
        # On the working directory's overlay, because a rename cannot cross from one to another.
        self.own = top / f".{self.root.name}"


class Unprotected(Exception):
    """The kernel allows neither way."""


def try_protection(scratch: Scratch, _is_abandoned: keeper.IsAbandoned) -> Scratch:
    scratch.protect()
    return scratch


def best_protected(root: Path) -> Scratch:
    reasons = []
    for name, scratch in (("a private view", WithView(root)), ("Landlock", WithLandlock(root))):
        try:
            return keeper.run(functools.partial(try_protection, scratch))
        except OSError as error:
            reasons.append(f"{name} ({error.strerror or error})")
    raise Unprotected(f"this system allows neither {' nor '.join(reasons)}")


def remove(directory: Path) -> None:
    """Also what its owner may not enter, such as an overlay's work directory."""
    for parent, names, _ in os.walk(directory):
        for name in names:
            if not Path(parent, name).is_symlink():
                Path(parent, name).chmod(0o700)
    if directory.exists():
        shutil.rmtree(directory)


@contextlib.contextmanager
def new_root() -> Iterator[Path]:
    root = Path(tempfile.mkdtemp(prefix="checker-")).resolve()
    try:
        (root / "reference").mkdir()
        yield root
    finally:
        remove(root)
