"""The task score: generate replies to held-out prompts, and give each to a scoring function."""

import contextlib
import copy
import importlib.util
import json
import math
import sys
import traceback
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import generation
import torch
from examples import Examples, Question, question_of, rows_in, standards_of
from formats import Seen
from job import merged_over_ranks, on_every_rank, say
from template import Template
from transformers import PreTrainedModel
from weights import longest_input

from support.runtime import UsageError

# JSON allows these as they are, but many programs take them for the end of a line.
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


@dataclass
class Reply:
    question: Question
    tokens: list[int]  # With the one that ends it, unless it was cut.
    is_cut: bool
    text: str
    answer: str  # Its end, from the last special token on.
    score: float = math.nan


Score = Callable[[Reply], Any]


def exact(reply: Reply) -> bool:
    """Reasoning, and spaces around the answer, do not count."""
    right = [without_thought(reply.question.reference), without_thought(reply.question.written)]
    if without_thought(reply.text) in right:
        return True
    answer = reply.answer.strip()
    return answer != "" and answer in right


def without_thought(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def load_score(args: Namespace) -> Score:
    """Also sets args.score_checksum, of the file and of those that it imports from beside it."""
    args.score_checksum = 0
    if args.score == "exact":
        return exact
    path = Path(args.score).expanduser().resolve()
    spec = importlib.util.spec_from_file_location("users_score", path)
    with on_every_rank(), imports_from(path.parent) as imported:
        if not (spec and spec.loader and path.is_file()):
            raise UsageError(f"there is no Python file {args.score}. Give --score one, or `exact`.")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            raise UsageError(f"cannot load --score {args.score}: {described(error)}.") from error
        if not callable(getattr(module, "score", None)):
            raise UsageError(f"{args.score} needs a function score(reply, row).")
    args.score_checksum = zlib.crc32(b"".join(file.read_bytes() for file in [path, *imported]))
    return lambda reply: module.score(reply.text, copy.deepcopy(reply.question.row))


@contextlib.contextmanager
def imports_from(directory: Path) -> Iterator[list[Path]]:
    """The user's prompts.py comes before ours. Yields a list, for the files that get imported."""
    here = Path(__file__).resolve().parent
    names = {path.stem for path in directory.iterdir()}
    clashing = names & {path.stem for path in here.glob("*.py")} if directory != here else set()
    ours = {name: sys.modules.pop(name) for name in clashing & sys.modules.keys()}
    before = set(sys.modules)
    imported: list[Path] = []
    sys.path.insert(0, str(directory))
    try:
        yield imported
    finally:
        sys.path.append(sys.path.pop(sys.path.index(str(directory))))
        for name in sorted(sys.modules.keys() - before):
            file = name.partition(".")[0] in names and getattr(sys.modules[name], "__file__", None)
            if file and Path(file).is_relative_to(directory):
                imported.append(Path(file))
        sys.modules.update(ours)


def fingerprint(args: Namespace) -> str:
    """Scores compare only if they come from the same function, prompts and length."""
    return f"{args.score_checksum} {args.reply_tokens} {args.score_examples}"


def described(error: Exception) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r}, at line {last.lineno} of {last.filename}"


def score_of(score: Score, reply: Reply) -> float:
    on_row = f"for {reply.question.place}, with the reply {reply.text!r:.60}"
    try:
        value = score(reply)
    except Exception as error:
        raise UsageError(f"--score raised {described(error)}, {on_row}.") from error
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if math.isfinite(value):
            return float(value)
    raise UsageError(f"--score gave {value!r:.60} {on_row}. It must give a finite number.")


def held_out_questions(
    model: PreTrainedModel, template: Template, examples: Examples, args: Namespace
) -> list[Question]:
    """Each rank has them all."""
    generator = torch.Generator().manual_seed(args.seed)
    order = torch.randperm(len(examples.test), generator=generator)
    chosen = set(examples.test.rows[order[: args.score_examples]].tolist())
    questions = []
    with on_every_rank():
        for number, (place, row) in enumerate(rows_in(examples.test_source, args)):
            if number in chosen:
                standard, *_ = standards_of(row, args, Seen())
                questions.append(question_of(standard, place, row, template))
    limit = min(args.seq_len, longest_input(model))
    questions = [question for question in questions if len(question.prompt) < limit]
    if not questions:
        raise UsageError("no held-out prompt leaves room for its last reply. Raise --seq_len.")
    say(f"scoring the last replies of {len(questions):,} of {len(order):,} held-out examples")
    return questions


@dataclass
class Scorer:
    score: Score
    questions: list[Question]  # The held-out ones.
    template: Template
    stop: list[int]  # The tokens that end a reply.

    def replies(
        self,
        model: PreTrainedModel,
        questions: list[Question],
        seeds: list[int] | None,
        device: torch.device,
        stop_if_signalled: Callable[[], None],
        args: Namespace,
    ) -> list[Reply]:
        """Each rank generates and scores its share, and then every rank gets them all."""
        prompts = [question.prompt for question in questions]
        own = {}
        for numbers in generation.batches(model, prompts, args):
            batch = [prompts[number] for number in numbers]
            batch_seeds = seeds and [seeds[number] for number in numbers]
            generated = generation.generate(model, batch, batch_seeds, self.stop, device, args)
            with on_every_rank():
                for number, tokens in zip(numbers, generated, strict=True):
                    own[number] = self.scored(questions[number], tokens)
            stop_if_signalled()
        replies = merged_over_ranks(own)
        return [replies[number] for number in range(len(prompts))]

    def scored(self, question: Question, tokens: list[int]) -> Reply:
        is_cut = tokens[-1] not in self.stop
        content = tokens if is_cut else tokens[:-1]
        text = self.template.reply_text(content)
        reply = Reply(question, tokens, is_cut, text, self.template.after_last_marker(content))
        reply.score = score_of(self.score, reply)
        return reply

    def as_lines(self, replies: list[Reply], step: int) -> str:
        lines = []
        for reply in replies:
            sample = {
                "step": step,
                "prompt": self.template.tokenizer.decode(reply.question.prompt),
                "reference": reply.question.reference,
                "reply": reply.text,
                "score": reply.score,
                "is_cut": reply.is_cut,
            }
            lines.append(json.dumps(sample, ensure_ascii=False).translate(LINE_BREAKS) + "\n")
        return "".join(lines)
