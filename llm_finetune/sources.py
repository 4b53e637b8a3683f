"""Find the files that --data and --test_data name."""

import glob
import re
from argparse import Namespace
from pathlib import Path

from job import say
from readers import reader_for

from support.runtime import UsageError

File = Path | str  # A string is the address of a file on the hub.

HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])")
# README.txt and LICENSE-MIT.txt, but not license_plates.txt.
ABOUT_THE_DATA = re.compile(
    r"^(?i:read_?me|licen[sc]e|copying|notice|changelog|citation|dataset_infos?)\."
    r"|(\b|_)((?i:readme)|LICEN[SC]E)(\b|_).*txt$"
)
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:.+)?")


def local_files(source: str) -> list[Path]:
    """The files that a path, a directory or a pattern names."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    found = sorted(filter(Path.is_file, map(Path, glob.glob(pattern, recursive=True))))
    others = {file for file in found if not reader_for(file) or ABOUT_THE_DATA.search(file.name)}
    if others:
        say(f"note: {len(others)} files of {source} are not data, such as {min(others).name}.")
    return [file for file in found if file not in others]


def hub_files(source: str, usual_split: str) -> list[str]:
    """NAME, NAME:SPLIT or NAME:CONFIG:SPLIT. `datasets` only says which files those are."""
    import datasets

    name, *parts = source.split(":")
    split = parts.pop() if parts else usual_split
    try:
        splits = datasets.load_dataset_builder(name, *parts).config.data_files or {}
    except Exception as error:  # The hub's client has many kinds.
        raise UsageError(f"cannot find {source} on the hub: {error}") from error
    if split not in splits:
        raise UsageError(f"{name} has no split {split!r}. Its splits are {[*map(str, splits)]}.")
    return list(splits[split])


def identity(file: File) -> object:
    """The same for every path and link that leads to a file."""
    if isinstance(file, str):
        return file
    status = file.stat()
    return status.st_dev, status.st_ino


def find(source: str, usual_split: str) -> dict[object, File]:
    files: list[File] = [*local_files(source)]
    path = Path(source)
    if not files and HUB_NAME.fullmatch(source) and not (reader_for(path) or path.parent.exists()):
        files += hub_files(source, usual_split)
    if not files:
        raise UsageError(f"there is no data at {source}. Give files, a directory or OWNER/NAME.")
    return {identity(file): file for file in files}


def require_one_split(files: list[File], directory: Path) -> None:
    names = [str(Path(file).relative_to(directory)) for file in files]
    held_out = [name for name in names if HELD_OUT_NAME.search(name.lower())]
    if 0 < len(held_out) < len(names):
        raise UsageError(
            f"{directory / held_out[0]} looks like held-out data. Name the training files with "
            "--data, and the others with --test_data."
        )


def train_and_test_files(args: Namespace) -> tuple[list[File], list[File]]:
    """Each file once. One that is in both is held out."""
    test: dict[object, File] = {}
    for source in args.test_data:
        found = find(source, "test")
        if Path(source).expanduser().is_dir():
            require_one_split([*found.values()], Path(source).expanduser())
        test |= found

    train: dict[object, File] = {}
    for source in args.data:
        found = find(source, "train")
        for shared in found.keys() & test.keys():
            say(f"note: {found.pop(shared)} is in --test_data, so it is not trained on.")
        if Path(source).expanduser().is_dir():
            require_one_split([*found.values()], Path(source).expanduser())
        train |= found
    if not train:
        raise UsageError(
            "every file of --data is in --test_data too, so nothing is left to train on. Leave "
            "out --test_data, and a tenth is held out."
        )
    return [*train.values()], [*test.values()]
