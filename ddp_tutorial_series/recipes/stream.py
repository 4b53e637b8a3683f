"""Train on shards that are larger than memory, with the same batches at any number of ranks.

    torchrun --standalone --nproc-per-node 2 stream.py

In each epoch the shards are shuffled and laid end to end, and that line is cut into --lanes. A lane
is read in order, is shuffled a buffer at a time, and fills the same rows of every batch. A rank
reads the lanes of its own rows. Where each lane stands follows from the step, so a resume needs no
state of the reader.
"""

import gzip
import io
import itertools
import json
import os
import random
import re
import tarfile
import unicodedata
import zlib
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import basics
import sample
from support.image_files import as_seen
from support.runtime import Parser, UsageError, one_line_errors, say, up_to
from support.saving import checksum_files

OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}
TARS = (".tar", ".tar.gz", ".tgz")
SHARDS = (*TARS, ".jsonl", ".jsonl.gz")
ADVICE = "Mend it, or leave it out. To keep a run that has begun, let decode() return a substitute."
# In a tar file, as for WebDataset: hidden files, those without an extension, and __meta__/.
NOT_A_SAMPLE = re.compile(r"(^|/)(\.[^/]*|[^/.]*|(README|LICENSE)\.[^/]*)$|^(\./)?__[^/]*__/")
# Where a sample is, for errors, and its fields: a tar file's bytes by extension, or a JSON object.
Record = tuple[str, dict[str, Any]]


class BadShard(UsageError):
    def __str__(self) -> str:
        return f"{self.args[0]}. {ADVICE}"


def decode(fields: dict[str, Any], classes: int) -> tuple[torch.Tensor, int]:
    """Put your own decoding and augmentation here. This makes 784 numbers of a picture or text."""
    if "text" in fields:
        label = int(str(fields["label"]))
        text = unicodedata.normalize("NFC", fields["text"]).lower()
        words = [zlib.crc32(word.encode()) % 784 for word in text.split()]
        inputs = np.bincount(words, minlength=784).astype(np.float32)
    else:
        label = int(fields["cls"])
        picture = Image.open(io.BytesIO(fields.get("png") or fields.get("jpeg") or fields["jpg"]))
        inputs = np.array(as_seen(picture).convert("L").resize((28, 28)), np.float32).ravel()
        inputs /= 255
    if not 0 <= label < classes:
        raise ValueError(f"its label is {label}, and --classes is {classes}")
    return torch.from_numpy(inputs), label


def make_model(classes: int) -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.GELU(), nn.Linear(128, classes))


def decode_record(record: Record, classes: int) -> Any:
    where, fields = record
    try:
        return decode(fields, classes)
    except (OSError, LookupError, ValueError, TypeError, AttributeError, UsageError) as error:
        raise BadShard(f"decode() fails on {where}, with {sorted(fields)}: {error!r}") from error


def read_tar(path: Path, start: int, contents: bool) -> Iterator[Record]:
    """As in WebDataset, neighbouring files whose names agree up to the first dot are one sample."""

    def key_of(member: tarfile.TarInfo) -> str:
        directory, slash, name = member.name.rpartition("/")
        return directory + slash + name.partition(".")[0]

    def files(tar: Any) -> Iterator[tarfile.TarInfo]:
        while member := tar.next():
            tar.members.clear()  # Or it would keep every header that it has read.
            if not member.isdir() and not NOT_A_SAMPLE.search(member.name):
                yield member

    tar: Any
    with open(path, "rb") as file, tarfile.open(fileobj=file) as tar:
        for key, members in itertools.islice(itertools.groupby(files(tar), key_of), start, None):
            fields = {}
            for member in members:
                if not member.isfile():
                    raise ValueError(f"{member.name} is a link, and not a file")
                if contents:
                    fields[member.name[len(key) + 1 :].lower()] = tar.extractfile(member).read()
            yield f"{key} of {path}", fields
        # tarfile takes a damaged or missing header for the end. The real end is all zeros.
        tar.fileobj.seek(tar.offset)
        if set(tar.fileobj.read(2**20)) != {0}:
            raise ValueError(f"no sample and no end of the archive at byte {tar.offset}")


def read_json_lines(path: Path, start: int) -> Iterator[Record]:
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for number, line in itertools.islice(lines, start, None):
            try:
                fields = {**json.loads(line)}
            except (ValueError, TypeError) as error:
                raise ValueError(f"line {number} is not a JSON object") from error
            yield f"line {number} of {path}", fields


def read_shard(path: Path, start: int = 0, contents: bool = True) -> Iterator[Record]:
    """Its samples in order, from number `start`."""
    try:
        if path.name.endswith(TARS):
            yield from read_tar(path, start, contents)
        else:
            yield from read_json_lines(path, start)
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
        raise BadShard(f"cannot read {path}: {' '.join(str(error).split())}") from error


def count_samples(paths: list[Path]) -> list[int]:
    """The ranks share this work, which a job does once: the snapshot keeps the counts."""
    counts: list[Any] = []
    world_size = dist.get_world_size()
    # In rounds of one shard a rank, so that nobody waits for longer than one shard takes.
    for first in range(0, len(paths), world_size):
        found: int | BadShard = 0
        if first + dist.get_rank() < len(paths):
            try:
                found = sum(1 for _ in read_shard(paths[first + dist.get_rank()], contents=False))
            except BadShard as error:
                found = error
        of_ranks: list[Any] = [None] * world_size
        dist.all_gather_object(of_ranks, found)
        for each in of_ranks:
            if isinstance(each, BadShard):
                raise each
        counts += of_ranks
    return counts[: len(paths)]


def read_from(shards: list[tuple[Path, int]], start: int) -> Iterator[Record]:
    """The shards end to end and round again, from sample `start`. Earlier shards stay closed."""
    for path, count in itertools.cycle(shards):
        if start < count:
            left = count - start
            for record in itertools.islice(read_shard(path, start), left):
                left -= 1
                yield record
            if left:
                raise BadShard(f"{path} has fewer samples than when the job began")
        start = max(0, start - count)


def read_lane(
    shards: list[tuple[Path, int]], lane: range, done: int, seed: int, buffer_size: int
) -> Iterator[Record]:
    """The samples that `lane` numbers, shuffled a buffer at a time, without the first `done`."""
    buffers_done, skipped = divmod(done, buffer_size)
    first = lane.start + buffers_done * buffer_size
    records = read_from(shards, first)
    for start in range(first, lane.stop, buffer_size):
        buffer = list(itertools.islice(records, min(buffer_size, lane.stop - start)))
        random.Random(hash((seed, start))).shuffle(buffer)
        del buffer[:skipped]
        skipped = 0
        yield from buffer
        buffer.clear()  # Before the next is read.


def own_batches(
    shards: list[tuple[Path, int]], steps_done: int, args: Namespace
) -> Iterator[list[Any]]:
    """This rank's rows of each batch that is left, not yet decoded, and each with its seed."""
    samples = sum(count for _, count in shards)
    steps = basics.steps_per_epoch(samples, args)
    own = basics.share(args.global_batch_size, dist.get_rank())
    edges = [args.global_batch_size * lane // args.lanes for lane in range(args.lanes + 1)]
    lanes = [range(start, stop) for start, stop in itertools.pairwise(edges)]  # Their rows.
    own_lanes = [rows for rows in lanes if set(rows) & set(own)]

    for step in range(steps_done, args.steps):
        epoch, place = divmod(step, steps)
        if place == 0 or step == steps_done:
            seed = hash((args.seed, epoch))
            chance = random.Random(seed)
            order = chance.sample(shards, len(shards))
            offset = chance.randrange(samples)  # So that the tail that fills no batch moves.
            readers = {}
            for rows in own_lanes:
                lane = range(offset + rows.start * steps, offset + rows.stop * steps)
                readers[rows] = read_lane(order, lane, len(rows) * place, seed, args.buffer_size)
        batch = []
        for rows, reader in readers.items():
            for row in rows:
                record = next(reader)
                if row in own:  # Two ranks may share a lane. Both read it, and one decodes.
                    batch.append(((args.seed, step, row, 0), record))
        yield batch


def held_out_batches(shards: list[tuple[Path, int]], args: Namespace) -> Iterator[list[Any]]:
    """Each rank takes a stretch of the samples."""
    own = basics.share(sum(count for _, count in shards), dist.get_rank())
    records = zip(own, read_from(shards, own.start), strict=False)
    keys = (((args.seed, number), record) for number, record in records)
    batch_size = len(basics.share(args.global_batch_size, dist.get_rank()))
    while batch := list(itertools.islice(keys, batch_size)):
        yield batch


def decoded(batches: Iterator[list[Any]], args: Namespace) -> Iterator[Any]:
    """This process reads, so that a shard is opened once. The loader's workers decode."""
    return basics.load(partial(decode_record, classes=args.classes), batches, args)


@torch.no_grad()
def evaluate(
    module: nn.Module, shards: list[tuple[Path, int]], device: torch.device, args: Namespace
) -> dict[str, float]:
    basics.share_buffers(module)
    module.eval()
    totals = torch.zeros(2, device=device)
    seen = torch.tensor(0, device=device)
    # Shares differ in length, so use the bare module: DDP would wait for ranks that have finished.
    for inputs, labels in decoded(held_out_batches(shards, args), args):
        logits = module(inputs.to(device))
        labels = labels.to(device)
        totals[0] += F.cross_entropy(logits, labels, reduction="sum")
        totals[1] += (logits.argmax(dim=1) == labels).sum()
        seen += len(labels)
    module.train()
    dist.all_reduce(totals)
    dist.all_reduce(seen)
    loss, accuracy = (totals / seen).tolist()
    return {"test_loss": loss, "test_accuracy": accuracy, "test_count": int(seen)}


def list_shards(given: list[Path]) -> list[Path]:
    shards = []
    for path in given:
        files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
        found = [file for file in files if file.name.endswith(SHARDS) and file.is_file()]
        if not found:
            raise UsageError(
                f"{path} is no shard, and has none. Give files of {', '.join(SHARDS)}."
            )
        others = set(files) - set(found)
        if others:
            say(f"note: not read: {len(others)} files or directories, such as {min(others)}.")
        shards += found
    return list({path.resolve(): path for path in shards}.values())


def find_data(args: Namespace) -> tuple[list[Path], list[Path]]:
    """The training shards, and the held-out ones."""
    if args.data is None:
        directory = args.out / "sample_shards"
        for rank in range(dist.get_world_size()):  # In turn, since nodes may share a disk or not.
            if rank == dist.get_rank() and os.environ["LOCAL_RANK"] == "0":
                sample.write_shards("train", directory / "train")
                sample.write_shards("t10k", directory / "test")
            dist.barrier()
        args.data = [directory / "train"]
        args.test_data = args.test_data or [directory / "test"]
    shards = list_shards(args.data)
    test = list_shards(args.test_data) if args.test_data else shards[-1:]
    held_out = {path.resolve() for path in test}
    train = [path for path in shards if path.resolve() not in held_out]
    if not train:
        raise UsageError(
            f"{test[-1]} is held out, and no shard is left. Give more, or --test_data."
        )
    say(f"{len(train)} shards to train on | {len(test)} held out, from {test[0]}")
    return train, test


def describe(paths: list[Path]) -> str:
    """By the shards' names and sizes, which every node must agree on."""
    names_and_sizes = repr([(path.name, path.stat().st_size) for path in paths])
    description = f"{len(paths)} shards with checksum {zlib.crc32(names_and_sizes.encode()):08x}"
    of_ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, description)
    if len(set(of_ranks)) > 1:
        raise UsageError("the nodes see different shards. Give every node all of them.")
    return description


@one_line_errors
def main(args: Namespace) -> None:
    device = basics.ddp_setup(args)
    run = basics.Run(args)
    train, test = find_data(args)
    data = f"{describe(train)}, and held out {describe(test)}"
    fingerprints = {
        "train": {"length": len(train), "checksums": [checksum_files(train, args)]},
        "test": {"length": len(test), "checksums": [checksum_files(test, args)]},
    }

    basics.seed_from(args.seed)
    module = make_model(args.classes).to(device)
    model = DDP(module)
    optimizer = OPTIMIZERS[args.optimizer](module.parameters(), lr=args.lr)

    run.values["SAMPLE_COUNTS"] = None
    run.resume({"MODEL_STATE": module, "OPTIMIZER_STATE": optimizer}, data, fingerprints)
    counts = run.values["SAMPLE_COUNTS"] or count_samples([*train, *test])
    run.values["SAMPLE_COUNTS"] = counts
    shards = list(zip(train, counts[: len(train)], strict=True))
    held_out = list(zip(test, counts[len(train) :], strict=True))
    if not any(count for _, count in held_out):
        raise BadShard(f"{test[0]} has no samples to score")
    example, _ = decode_record(next(read_from(held_out, 0)), args.classes)
    basics.warm_up(model, torch.stack([example, example]).to(device))

    def evaluate_if_due() -> None:
        if run.evaluation_is_due:
            with run.evaluating():
                scores = evaluate(module, held_out, device, args)
            run.report(**scores)
            run.save()

    evaluate_if_due()
    # DDP divides the gradients by the world size. Undo that, and divide by the global batch.
    scale = dist.get_world_size() / args.global_batch_size
    for inputs, labels in run.steps(decoded(own_batches(shards, run.step, args), args)):
        loss = F.cross_entropy(model(inputs.to(device)), labels.to(device), reduction="sum") * scale
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.finish_step(train_loss=loss)
        evaluate_if_due()

    run.save_weights(module.state_dict())
    run.close()


def arguments() -> Parser:
    parser = basics.arguments(__doc__, steps=200, rates={"adam": 0.003, "sgd": 0.1})
    add = parser.add_argument
    add("--data", type=Path, nargs="+", help="shards, or directories of them; else the sample")
    add("--test_data", type=Path, nargs="+", help="held-out shards; else the last of --data")
    add("--classes", type=up_to(2**31), default=10, help="labels are numbers below this")
    add("--lanes", type=up_to(2**31), default=6, help="places that a batch is read from")
    add("--buffer_size", type=up_to(2**31), default=500, help="samples shuffled in a lane")
    return parser


if __name__ == "__main__":
    main(arguments().parse())
