"""Tokenise the rows, with each rank doing a part, and keep the result on disk.

An example is one row's sequences: nearly always one. Each is its tokens and their labels.
"""

import itertools
import json
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import datasets.arrow_writer
import jinja2
import tables
import torch
import torch.distributed as dist
from datasets import Dataset
from job import UsageError, on_every_rank, say
from template import IGNORED, Template

MOST_HELD_OUT = 500
NUMBERS = datasets.List(datasets.List(datasets.Value("int32")))
FEATURES = datasets.Features({"tokens": NUMBERS, "labels": NUMBERS})


@dataclass
class Examples:
    train: Dataset
    test: Dataset
    checksum: int  # Of all tokens and labels. A resume requires the same.
    has_conversations: bool
    longest: int  # Tokens in a sequence.


def example_of(row: dict, place: str, template: Template, seq_len: int, counts: Counter) -> dict:
    try:
        standard = tables.standard_row(row)
        if "messages" in standard:
            texts = template.conversation(**standard)
            counts["conversations"] += 1
        else:
            texts = template.plain(**standard)
    except (UsageError, jinja2.TemplateError, json.JSONDecodeError) as error:
        raise UsageError(f"{place}: {str(error).rstrip('.')}.") from error

    example: dict[str, list] = {"tokens": [], "labels": []}
    is_cut = False
    for tokens, labels in map(template.tokenise, texts):
        is_cut = is_cut or len(tokens) > seq_len
        learned = [index for index, label in enumerate(labels[:seq_len]) if label != IGNORED]
        if learned:
            example["tokens"].append(tokens[: learned[-1] + 1])
            example["labels"].append(labels[: learned[-1] + 1])
            counts["tokens"] += learned[-1] + 1
            counts["longest"] = max(counts["longest"], learned[-1] + 1)
            counts["learned"] += len(learned)
    counts["cut"] += is_cut
    counts["split"] += len(texts) > 1
    counts["examples" if example["tokens"] else "nothing to learn"] += 1
    return example


def own_rows(found: dict[str, Dataset]) -> Iterator[tuple[int, str, dict]]:
    """This rank's stretch of all the files' rows: each with its number, and its place in words."""
    total = sum(len(table) for table in found.values())
    first = total * dist.get_rank() // dist.get_world_size()
    last = total * (dist.get_rank() + 1) // dist.get_world_size()
    before = 0
    for name, table in found.items():
        own = range(max(first - before, 0), min(last - before, len(table)))
        if own:
            for index, row in zip(own, table.select(own), strict=True):
                yield before + index, f"row {index + 1} of {name}", row
        before += len(table)


def tokenise(
    found: dict[str, Dataset], template: Template, seq_len: int, stem: Path
) -> tuple[Dataset, Counter]:
    counts: Counter = Counter()
    path = f"{stem}-{dist.get_rank()}.arrow"
    with on_every_rank(), datasets.arrow_writer.ArrowWriter(path=path, features=FEATURES) as writer:
        for number, place, row in own_rows(found):
            example = example_of(row, place, template, seq_len, counts)
            if example["tokens"]:
                writer.write(example)
                counts["checksum"] += zlib.crc32(json.dumps([number, example]).encode())
        writer.finalize()

    of_ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, counts)
    counts = sum(of_ranks, Counter())
    counts["longest"] = max(own["longest"] for own in of_ranks)
    say(
        f"  {counts['examples']:,} examples | {counts['tokens']:,} tokens, of which "
        f"{counts['learned']:,} are learned | {counts['cut']:,} cut at --seq_len {seq_len} | "
        f"{counts['nothing to learn']:,} with nothing to learn, left out"
    )
    if counts["split"]:
        say(f"  {counts['split']:,} run a reply at a time, as the template rewrites earlier turns")
    if not counts["examples"]:
        raise UsageError("no row has a reply to learn. Look at the columns, or raise --seq_len.")
    ranks = [rank for rank, own in enumerate(of_ranks) if own["examples"]]
    parts = [Dataset.from_file(f"{stem}-{rank}.arrow") for rank in ranks]
    return datasets.concatenate_datasets(parts), counts


def files_of(sources: list[str]) -> set[Path]:
    return {file.resolve() for source in sources for file in tables.find_files(source)}


def load_examples(template: Template, directory: Path, args: Namespace) -> Examples:
    def load(sources: list[str], name: str) -> tuple[Dataset, Counter]:
        with on_every_rank():
            found = tables.read(sources, dict(args.columns), held_out=name == "test")
        return tokenise(found, template, args.seq_len, directory / name)

    train, counts = load(args.data, "train")
    longest = counts["longest"]
    if args.test_data:
        test, test_counts = load(args.test_data, "test")
        longest = max(longest, test_counts["longest"])
        counts += test_counts
        if both := sorted(files_of(args.data) & files_of(args.test_data)):
            say(f"note: {both[0]} is in --data too, so the test loss is not a held-out one.")
    elif len(train) < 2:
        raise UsageError("one example is too few to hold some out. Add more, or give --test_data.")
    else:
        size = min(max(1, len(train) // 10), MOST_HELD_OUT)
        order = torch.randperm(len(train), generator=torch.Generator().manual_seed(args.seed))
        test = train.select(order[:size].numpy())
        train = train.select(order[size:].numpy())
        say(f"  holding out {size:,} of them, chosen by --seed")
    return Examples(train, test, counts["checksum"], counts["conversations"] > 0, longest)


def show(found: dict[str, Dataset], template: Template, args: Namespace) -> None:
    """Print the first rows as the model sees them."""
    say("The learned tokens are between ⟦ and ⟧.")
    rows = ((name, index, row) for name, table in found.items() for index, row in enumerate(table))
    for name, index, row in itertools.islice(rows, args.show):
        place = f"row {index + 1} of {name}"
        example = example_of(row, place, template, args.seq_len, Counter())
        say(f"\n--- {place}")
        for tokens, labels in zip(example["tokens"], example["labels"], strict=True):
            say(marked(tokens, labels, template.tokenizer))
        if not example["tokens"]:
            say("(nothing to learn)")


def marked(tokens: list[int], labels: list[int], tokenizer: Any) -> str:
    line = ""
    shown = ""
    end = 0
    for is_learned, run in itertools.groupby(label != IGNORED for label in labels):
        end += len(list(run))
        # From the start each time, because a piece decoded alone can lose its first space.
        piece = tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)[len(shown) :]
        shown += piece
        line += f"⟦{piece}⟧" if is_learned else piece
    return line
