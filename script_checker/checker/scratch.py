"""The directory that trials write in.

It holds a mirror of the working directory: real directories, with a link in the place of each file.
So relative paths find the user's data, and new files land in the mirror.
"""

import contextlib
import os
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

# A larger directory is a data set. It is linked as a whole, as is everything past the total.
MOST_IN_A_DIRECTORY = 200
MOST_IN_ALL = 3000


class Scratch:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.out = root / "out"
        self.private = root / "private"
        self.working_directory = self.mirrored(Path.cwd())
        (root / "reference").mkdir()

    def mirrored(self, path: Path) -> Path:
        return self.root / "mirror" / path.relative_to(path.anchor)

    def shown(self, text: str) -> str:
        """With each path as the user would write it."""
        text = text.replace(str(self.out), "{out}")
        text = text.replace(str(self.root / "mirror"), "")
        return re.sub(rf"(?<![\w./]){re.escape(os.path.join(Path.cwd(), ''))}", "", text)

    def reset(self) -> None:
        """Forget all that the last trial wrote."""
        self.remove_files_made_outside()
        for name in ("mirror", "out", "tmp", "made"):
            shutil.rmtree(self.root / name, ignore_errors=True)
            (self.root / name).mkdir()
        self.link_parents()
        self.link_working_directory()

    def remove_files_made_outside(self) -> None:
        """Otherwise the next trial, or the user's real job, would resume from them."""
        for marker in (self.root / "made").glob("*"):
            path = marker.readlink()
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    path.unlink()
            marker.unlink()

    def link_parents(self) -> None:
        """For paths such as ../data."""
        self.working_directory.mkdir(parents=True, exist_ok=True)
        for parent in Path.cwd().parents:
            for entry in entries(parent, MOST_IN_ALL):
                if not self.mirrored(entry).exists():
                    self.mirrored(entry).symlink_to(entry)

    def link_working_directory(self) -> None:
        waiting = deque(entries(Path.cwd()))
        total = len(waiting)
        while waiting:
            path = waiting.popleft()
            is_ours = path == self.root
            if path.is_dir() and not (path.is_symlink() or path.name.startswith(".") or is_ours):
                children = entries(path, MOST_IN_A_DIRECTORY + 1)
                if len(children) <= min(MOST_IN_A_DIRECTORY, MOST_IN_ALL - total):
                    self.mirrored(path).mkdir()
                    waiting.extend(children)
                    total += len(children)
                    continue
            self.mirrored(path).symlink_to(path)


def entries(directory: Path, most: int | None = None) -> list[Path]:
    with contextlib.suppress(PermissionError), os.scandir(directory) as found:
        return sorted(Path(entry.path) for entry in islice(found, most))
    return []


@contextlib.contextmanager
def new_scratch() -> Iterator[Scratch]:
    with tempfile.TemporaryDirectory(prefix="checker-") as root:
        scratch = Scratch(Path(root).resolve())
        try:
            yield scratch
        finally:
            scratch.remove_files_made_outside()
