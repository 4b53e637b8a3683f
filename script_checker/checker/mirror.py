"""Mirror a directory: real directories, with a link in the place of each file.

So the files can be read in the mirror, and new ones land there.
"""

import contextlib
import os
from collections import deque
from itertools import islice
from pathlib import Path

# A larger directory is a data set. It is linked as a whole, as is everything past the total.
MOST_IN_A_DIRECTORY = 200
MOST_IN_ALL = 3000
LINKED_WHOLE = (".git", ".venv")


def entries(directory: Path, most: int | None = None) -> list[Path]:
    with contextlib.suppress(OSError), os.scandir(directory) as found:
        return sorted(Path(entry.path) for entry in islice(found, most))
    return []


def small_directories(top: Path) -> list[Path]:
    """`top` and the directories below it, the nearest first."""
    found = [top]
    waiting = deque(entries(top))
    total = 0
    while waiting:
        path = waiting.popleft()
        if not os.path.isdir(path) or path.is_symlink() or path.name in LINKED_WHOLE:
            continue
        children = entries(path, MOST_IN_A_DIRECTORY + 1)
        if len(children) <= min(MOST_IN_A_DIRECTORY, MOST_IN_ALL - total):
            found.append(path)
            waiting.extend(children)
            total += len(children)
    return found


def link_entries(source: Path, target: Path, most: int | None = None) -> None:
    """Locks are left out, because a library has to open its own for writing."""
    for entry in entries(source, most):
        if not os.path.lexists(target / entry.name) and entry.suffix != ".lock":
            (target / entry.name).symlink_to(entry)


def mirror(source: Path, target: Path) -> None:
    directories = small_directories(source)
    for directory in directories:
        (target / directory.relative_to(source)).mkdir(parents=True, exist_ok=True)
    for directory in directories:
        link_entries(directory, target / directory.relative_to(source))
