"""Replace the export in OUT/model, and keep the one before in OUT/previous/model.

No other file is touched.

People keep notes and repositories there, and edit config.json. So OUT/.exported.json records the
checksums of the files that we wrote, and only a file that still has its checksum is ever moved or
deleted.
"""

import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from ..runtime import UsageError, say
from ..saving import checksum, is_json_with, link_or_copy, not_ours, write_atomically
from .llama_config import INDEX, read_json

RECORD = ".exported.json"


def exported_step(model: Path) -> int | None:
    if not is_json_with(model / INDEX, ["metadata"]):
        return None
    return read_json(model / INDEX)["metadata"].get("step")


def own_files(out: Path, directory: Path, companions: Collection[str]) -> dict[str, str]:
    """The checksum of each file in `directory` that is still as an export wrote it, by name."""
    if (out / RECORD).exists():
        record = read_json(out / RECORD)
        found = checksums(directory, record)
        return {name: found[name] for name in found if found[name] in record[name]}
    if exported_step(directory) is None or not (out / "run.json").exists():
        return {}
    # This run's export, from a release that kept no record.
    shards = read_json(directory / INDEX)["weight_map"].values()
    return checksums(directory, {INDEX, "config.json", *shards, *companions})


def checksums(directory: Path, names: Collection[str]) -> dict[str, str]:
    present = [name for name in names if (directory / name).is_file()]
    return {name: checksum(directory / name).decode().strip() for name in present}


def require_room(out: Path, companions: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Refuse a file of the user's that an export would replace.

    Returns ours in each of the two directories.
    """
    model = out / "model"
    previous = out / "previous/model"
    current = own_files(out, model, companions)
    earlier = own_files(out, previous, companions)
    # Readers prefer a model.safetensors to our shards, so that is in the way too.
    weights = [path.name for path in model.glob("model*.safetensors")]
    wanted = [
        model / name
        for name in (INDEX, "config.json", *companions, *weights)
        if name not in current
    ]
    wanted += [previous / name for name in current if name not in earlier]
    directories = [model, previous.parent, previous] if current else [model]
    wanted += [path for path in directories if not path.is_dir()]
    for path in wanted:
        if os.path.lexists(path):
            raise not_ours(path)
    return current, earlier


def require_another_source(out: Path, source: Path) -> None:
    if source.resolve() in ((out / "model").resolve(), (out / "previous/model").resolve()):
        raise UsageError(
            f"this run would replace {source}, which it starts from. Choose another --out."
        )


def install_export(new: Path, out: Path) -> None:
    """Move the files of `new` into OUT/model.

    The index is the first to leave a directory and the last to arrive. So a directory that has one
    is complete, and after a kill at any point this can be done again.
    """
    model = out / "model"
    previous = out / "previous/model"
    coming = checksums(new, [path.relative_to(new).as_posix() for path in new.rglob("*")])
    current, earlier = require_room(out, coming)
    if coming == current:  # A finished job that is run again changes nothing.
        shutil.rmtree(new)
        return

    record: dict[str, list[str]] = {}
    for name, value in [*earlier.items(), *current.items(), *coming.items()]:
        record.setdefault(name, []).append(value)
    write_atomically(out / RECORD, json.dumps(record).encode())

    if INDEX in current:
        remove_files(previous, earlier)
        copy_files(model, previous, current)
        say(f"note: the model that was there before is now in {previous}.")
    if model.exists():
        remove_files(model, current)
        copy_files(new, model, coming)
        shutil.rmtree(new)
    else:
        new.rename(model)


def remove_files(directory: Path, names: Collection[str]) -> None:
    for name in sorted(names, key=lambda name: name != INDEX):
        (directory / name).unlink()


def copy_files(source: Path, target: Path, names: Collection[str]) -> None:
    for name in sorted(names, key=lambda name: name == INDEX):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(source / name, target / name)
