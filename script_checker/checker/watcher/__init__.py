"""Runs inside each of the script's processes, and records what it does.

Each module wraps one part of PyTorch, and has an `install` that does so.
"""

import sys

from . import (
    cuda,
    files,
    generators,
    groups,
    journal,
    loaders,
    models,
    operations,
    processes,
    steps,
)


def install() -> None:
    journal.install()
    for part in (files, generators, cuda, groups, loaders, models, steps, operations, processes):
        part.install()
    # The script may have a module of the same name.
    for name in list(sys.modules):
        if name.partition(".")[0] == "checker":
            del sys.modules[name]
