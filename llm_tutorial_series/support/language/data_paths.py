"""Turn the values of --data into a list of files."""

import glob
import os
from argparse import Action, Namespace
from pathlib import Path
from typing import Any

from ..runtime import UsageError, say


class Paths(Action):
    """Takes several paths. A single one is not put in a list, so run.json has it as a string."""

    def __call__(self, parser: Any, args: Namespace, values: Any, flag: str | None = None) -> None:
        before = getattr(args, self.dest)
        paths = values if before is self.default else [*as_list(before), *values]
        setattr(args, self.dest, paths[0] if len(paths) == 1 else paths)


def as_list(paths: Path | list[Path] | None) -> list[Path]:
    return [paths] if isinstance(paths, Path) else paths or []


def files_of(path: Path, leave_out: list[Path]) -> list[Path]:
    """A file itself, or the files under a directory or a pattern, by name, and not hidden ones."""
    if not os.path.lexists(path):
        path = Path(os.path.expanduser(path))
    if path.is_dir():
        matches = [str(path)]
    elif os.path.lexists(path) or glob.escape(str(path)) == str(path):
        return [path]
    else:
        matches = glob.glob(str(path), recursive=True)
    for directory in filter(os.path.isdir, list(matches)):
        matches += glob.glob(os.path.join(glob.escape(directory), "**"), recursive=True)
    found = sorted({Path(match) for match in matches if not os.path.isdir(match)})

    # Results that are kept among the data are left out, but not data that is kept among results.
    excluded = {each.resolve() for each in leave_out} - {path.resolve(), *path.resolve().parents}

    def is_data(file: Path) -> bool:
        is_about_data = file.stem in ("README", "LICENSE")
        return not is_about_data and excluded.isdisjoint([file.resolve(), *file.resolve().parents])

    files = list(filter(is_data, found))
    if others := sorted(set(found) - set(files)):
        more = f" and {len(others) - 3:,} more" if len(others) > 3 else ""
        say(f"note: not read as part of {path}: {', '.join(map(str, others[:3]))}{more}.")
    if not files:
        raise UsageError(f"{path} has no data files. Check the path.")
    return files


def data_sources(args: Namespace) -> tuple[list[list[Path]], list[Path]]:
    """The files of each source of training text, and the held-out files."""
    results = [args.out, args.cache_dir or args.out]
    held_out = [file for path in as_list(args.test_data) for file in files_of(path, results)]
    sources = [files_of(path, results + held_out) for path in as_list(args.data)]
    if not args.data_weights:
        return [[file for files in sources for file in files]], held_out
    if len(args.data_weights) != len(sources):
        raise UsageError(
            f"--data_weights has {len(args.data_weights)} numbers, and --data {len(sources)} "
            "paths. Give a number for each, and put patterns in quotes."
        )
    return sources, held_out
