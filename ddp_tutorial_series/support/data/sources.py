"""What our own readers have read, so that a resume can compare all of it."""

from argparse import Namespace
from pathlib import Path

from ..runtime import checksum_files

_contents: list[tuple[Path | str, int | list[str]]] = []


def remember(source: Path | str, content: int | list[str]) -> None:
    """`source` is a file, "train" or "test". `content` is a checksum, or files to take one of."""
    _contents.append((source, content))


def checksums_by_split(args: Namespace) -> dict[str, list[int]]:
    """Call on every rank. A file is held out if --test_data names it."""
    held_out = ("test", getattr(args, "test_data", None))
    checksums: dict[str, list[int]] = {"train": [], "test": []}
    for source, content in _contents:
        split = "test" if source in held_out else "train"
        checksum = content if isinstance(content, int) else checksum_files(content, args)
        checksums[split].append(checksum)
    return checksums
