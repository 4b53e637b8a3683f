"""Tokenise the rows, with each rank doing a part, and keep the result in --out.

A sequence is some tokens and their labels. A row nearly always gives one, and a pair two.
"""

import array
import dataclasses
import itertools
import json
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
from formats import FORMATS, Columns, Plain, Seen, Standard, standard_of, values_of
from job import on_every_rank, say
from pairs import pair_of
from prompts import prompt_of
from readers import rows_of
from sources import File, train_and_test_files
from template import IGNORED, Sequence, Template

from support.runtime import UsageError

MOST_HELD_OUT = 500
LEFT_OUT = -1  # The offset of a row that has nothing to learn.


@dataclass
class Summary(Seen):
    """Of some rows. Those of several ranks or files add up."""

    counts: Counter = field(default_factory=Counter)
    lengths: set[int] = field(default_factory=set)  # Of the sequences.
    vocabulary: set[int] = field(default_factory=set)  # The tokens that occur.
    ends: set[int] = field(default_factory=set)  # Those that end a reply.

    def add(self, other: "Summary") -> None:
        for name, value in vars(other).items():
            getattr(self, name).update(value)


@dataclass
class Question:
    place: str  # In the data.
    row: Any
    prompt: list[int]
    reference: str
    written: str  # The reference, as the chat template has it.


@dataclass
class Example:
    key: str  # The same in every run on the same data.
    replies: list[list[Sequence]]  # What a row teaches; or a pair's chosen and rejected.
    question: Question  # Only for GRPO.

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for reply in self.replies for sequence in reply]


def sequences_of(examples: list[Example]) -> list[Sequence]:
    return [sequence for example in examples for sequence in example.sequences]


@dataclass
class Split:
    """Row N is a line in the file of rank N % world size. Only its offset is held in memory."""

    files: list[Path]
    offsets: torch.Tensor
    rows: torch.Tensor  # The numbers of this split's rows.

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, indices: torch.Tensor) -> "Split":
        return dataclasses.replace(self, rows=self.rows[indices])

    def examples(self, indices: torch.Tensor) -> list[Example]:
        examples = []
        for row in self.rows[indices].tolist():
            with self.files[row % len(self.files)].open("rb") as file:
                file.seek(int(self.offsets[row]))
                place, stored = json.loads(file.readline())
            sequences = list(zip(stored["tokens"], stored["labels"], strict=True))
            chosen = stored.get("chosen", len(sequences))
            question: Any = "question" in stored and Question(place, *stored["question"])
            key = f"{self.files[0].stem} {row}"
            examples.append(Example(key, [sequences[:chosen], sequences[chosen:]], question))
        return examples


@dataclass
class Examples:
    train: Split
    test: Split
    summary: Summary
    test_source: list[File]  # The files whose rows the held-out split numbers.


def columns_of(args: Namespace) -> Columns:
    return Columns(dict(args.columns), FORMATS[args.script])


def standards_of(row: Any, args: Namespace, seen: Seen) -> list[Standard]:
    """One for a row; two for a pair; none if it has nothing to learn."""
    values = values_of(row, columns_of(args), seen)
    if values is None:
        return []
    if args.script == "dpo":
        # Any other text in the row may be the prompt.
        texts = sum(isinstance(value, str) and bool(value.strip()) for value in row.values())
        return pair_of(values, seen, may_be_implied=texts <= 2 or ("prompt", "") in args.columns)
    if args.script == "grpo":
        return prompt_of(values, seen, needs_reference=args.score == "exact")
    standard = standard_of(values, seen)
    return [] if isinstance(standard, Plain) and not standard.completion.strip() else [standard]


def question_of(standard: Standard, place: str, row: Any, template: Template) -> Question:
    if isinstance(standard, Plain) and not standard.prompt:
        raise UsageError(f"{place} has no prompt, so --score has no reply to ask for.")
    return Question(place, row, *template.last_exchange(standard))


def tokens_of(standard: Standard, template: Template, summary: Summary) -> list[Sequence]:
    if isinstance(standard, Plain):
        summary.counts["no template"] += bool(standard.prompt and template.tokenizer.chat_template)
        return template.plain(standard)
    template.write_arguments(standard)
    if template.ignores_tools(standard):
        summary.unused_columns.add("tools")
    sequences = template.conversation(standard)
    summary.ends |= template.ends
    return sequences


def cut(sequences: list[Sequence], seq_len: int) -> list[Sequence]:
    """Each up to its last learned token that fits."""
    kept = []
    for tokens, labels in sequences:
        learned = [index for index, label in enumerate(labels[:seq_len]) if label != IGNORED]
        if learned:
            kept.append((tokens[: learned[-1] + 1], labels[: learned[-1] + 1]))
    return kept


def example_of(row: Any, place: str, template: Template, args: Namespace, summary: Summary) -> dict:
    """As it is stored. It has no tokens if the row is left out."""
    try:
        standards = standards_of(row, args, summary)
        uncut = [tokens_of(standard, template, summary) for standard in standards]
    except UsageError as error:
        raise UsageError(f"{place}: {str(error).rstrip('.')}.") from error
    sides = [cut(sequences, args.seq_len) for sequences in uncut]
    sequences = sum(sides, [])
    extra: dict[str, Any] = {}
    reserved = 0
    if args.script == "dpo" and sequences:
        extra["chosen"] = len(sides[0])
        if not all(sides) or sides[0] == sides[1]:
            sequences = []
    if args.script == "grpo" and sequences:
        question = question_of(standards[0], place, row, template)
        extra["question"] = [row, question.prompt, question.reference, question.written]
        reserved = args.reply_tokens
        summary.vocabulary.update(sequences[0][0])
        fits = len(question.prompt) + reserved <= args.seq_len
        sequences = [(question.prompt, [IGNORED] * len(question.prompt))] if fits else []
        uncut = []

    counts = summary.counts
    for tokens, labels in sequences:
        summary.lengths.add(len(tokens) + reserved)
        summary.vocabulary.update(tokens)
        counts["tokens"] += len(tokens)
        counts["learned"] += len(labels) - labels.count(IGNORED)
    counts["rows"] += 1
    counts["cut"] += any(len(tokens) > args.seq_len for tokens, _ in sum(uncut, []))
    counts["split"] += len(sequences) > len(sides)
    counts["examples" if sequences else "left out"] += 1
    return {
        "tokens": [tokens for tokens, _ in sequences],
        "labels": [labels for _, labels in sequences],
        **extra,
    }


def rows_in(files: list[File], args: Namespace) -> Iterator[tuple[str, Any]]:
    for file in files:
        yield from rows_of(file, columns_of(args))


def listing(names: set[str]) -> str:
    more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
    return ", ".join(sorted(names)[:20]) + more


def say_what_was_read(summary: Summary, sources: list[str], args: Namespace) -> None:
    formats = " and as ".join(sorted(summary.formats))
    line = f"{summary.counts['rows']:,} rows of {', '.join(sources)}, read as {formats}"
    if summary.unused_columns:
        line += f", without the columns {listing(summary.unused_columns)}"
        line += " (--score gets the whole row)" if args.score else ""
    say(line)
    if summary.counts["no template"]:
        say("  note: a prompt that is a string gets no chat template. An instruction does.")
    if summary.other_keys:
        say(f"  turns also have {listing(summary.other_keys)}, which only the template may use")


def tokenise(
    files: list[File], template: Template, stem: Path, args: Namespace
) -> tuple[Split, Summary]:
    """Every rank reads all rows, which is quick, and tokenises its share of them."""
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    paths = [Path(f"{stem}-{number}.jsonl") for number in range(world_size)]
    own = Summary()
    own_offsets = array.array("q")
    with on_every_rank(), paths[rank].open("wb") as file:
        for number, (place, row) in enumerate(rows_in(files, args)):
            if number % world_size != rank:
                continue
            example = example_of(row, place, template, args, own)
            own_offsets.append(file.tell() if example["tokens"] else LEFT_OUT)
            if example["tokens"]:
                file.write(json.dumps([place, example], default=str).encode() + b"\n")
                content = json.dumps([number, example], default=str)  # Wherever the file lies.
                own.counts["checksum"] += zlib.crc32(content.encode())

    of_ranks: list[Any] = [None] * world_size
    dist.all_gather_object(of_ranks, (own, own_offsets))
    summary = Summary()
    offsets = torch.empty(sum(len(part) for _, part in of_ranks), dtype=torch.int64)
    for number, (part_summary, part) in enumerate(of_ranks):
        summary.add(part_summary)
        offsets[number::world_size] = torch.from_numpy(numpy.asarray(part))
    return Split(paths, offsets, (offsets != LEFT_OUT).nonzero().flatten()), summary


def report(summary: Summary, sources: list[str], args: Namespace) -> None:
    counts = summary.counts
    say_what_was_read(summary, sources, args)
    if args.script == "grpo":
        room = f"room for --reply_tokens {args.reply_tokens} in --seq_len {args.seq_len}"
        say(
            f"  {counts['examples']:,} prompts | {counts['tokens']:,} tokens | "
            f"{counts['left out']:,} with no reply to ask for, or no {room}, left out"
        )
        if not counts["examples"]:
            raise UsageError(f"no row has a prompt with {room}. Change one of them.")
        return
    say(
        f"  {counts['examples']:,} examples | {counts['tokens']:,} tokens, of which "
        f"{counts['learned']:,} are learned | {counts['cut']:,} cut at --seq_len {args.seq_len} | "
        f"{counts['left out']:,} with nothing to learn, left out"
    )
    if counts["split"]:
        say(f"  {counts['split']:,} run a reply at a time, as later prompts change earlier tokens")
    if not counts["examples"]:
        raise UsageError("no row has a reply to learn. Look at the columns, or raise --seq_len.")


def load_examples(template: Template, directory: Path, args: Namespace) -> Examples:
    with on_every_rank():
        train_files, test_files = train_and_test_files(args)
    train, summary = tokenise(train_files, template, directory / "train", args)
    report(summary, args.data, args)
    if test_files:
        test, test_summary = tokenise(test_files, template, directory / "test", args)
        report(test_summary, args.test_data, args)
        summary.add(test_summary)
        summary.counts["held-out checksum"] = test_summary.counts["checksum"]
        return Examples(train, test, summary, test_files)

    if len(train) < 2:
        raise UsageError("one example is too few to hold some out. Add more, or give --test_data.")
    size = min(max(1, len(train) // 10), MOST_HELD_OUT)
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(args.seed))
    say(f"  holding out {size:,} of them, chosen by --seed")
    return Examples(train.select(order[size:]), train.select(order[:size]), summary, train_files)


def show(template: Template, args: Namespace) -> None:
    """Print the first rows as the model sees them."""
    files, _ = train_and_test_files(args)
    summary = Summary()
    lines = ["The learned tokens are between ⟦ and ⟧."]
    for place, row in itertools.islice(rows_in(files, args), args.show):
        example = example_of(row, place, template, args, summary)
        lines.append(f"\n--- {place}")
        for number, tokens in enumerate(example["tokens"]):
            if "chosen" in example:
                lines.append("chosen:" if number < example["chosen"] else "rejected:")
            lines.append(marked(tokens, example["labels"][number], template.tokenizer))
        if not example["tokens"]:
            lines.append("(nothing to learn)")
    say_what_was_read(summary, args.data, args)
    if summary.ends:
        ends = template.tokenizer.convert_ids_to_tokens(sorted(summary.ends))
        say(f"Generation will stop at {' and '.join(ends)}")
    for line in lines:
        say(line)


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
