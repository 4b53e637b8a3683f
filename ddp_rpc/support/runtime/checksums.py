"""One checksum of the content of many files, for which the ranks share the reading."""

import contextlib
import itertools
import json
import zlib
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist

from .collectives import gather, on_every_rank
from .errors import UsageError
from .files import CHECKSUMS, checksum, write_atomically

Entry = list[int | str]  # A file's size and times, and then its checksum.


def entry_of(path: Path, known: dict[str, Entry]) -> Entry:
    try:
        status = path.stat()
        stamp: Entry = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        before = known.get(str(path), [])
        return before if before[:-1] == stamp else [*stamp, checksum(path).decode()]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check --data.") from error


def checksum_files(paths: Sequence[str | Path], args: Namespace) -> int:
    """Call on every rank. A file is read again only if its size or times have changed."""
    rank = dist.get_rank()
    cache = Path(args.out, CHECKSUMS, "data.json")
    known: dict[str, Entry] = {}
    if rank == 0:
        with contextlib.suppress(FileNotFoundError, ValueError):
            known = json.loads(cache.read_bytes())
    known = gather(known, args.timeout)[0]

    def read_share() -> dict[str, Entry]:
        own = map(Path, paths[rank :: dist.get_world_size()])
        return {str(path): entry_of(path, known) for path in own}

    shares = gather(on_every_rank(read_share, args.timeout), args.timeout)
    in_turns = itertools.zip_longest(*(share.items() for share in shares))
    found = dict(filter(None, itertools.chain.from_iterable(in_turns)))
    if rank == 0 and known | found != known:
        cache.parent.mkdir(exist_ok=True)
        write_atomically(cache, json.dumps(known | found).encode())
    return zlib.crc32(repr([entry[-1] for entry in found.values()]).encode())
