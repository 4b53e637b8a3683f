"""Classify the texts of a CSV file with a small transformer. To use it, copy it over task.py.

    python single_gpu.py --data train.csv --test_data test.csv

It shows ragged dict batches, a collate function, class-balanced sampling and macro-F1.
"""

import random
import re
import unicodedata
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from support.data import Data, read_columns, say_classes
from support.reporting import class_lines, earlier_facts, one_cycle
from support.runtime import (
    SAMPLE_DATA,
    Once,
    Parser,
    Percent,
    UsageError,
    count,
    fraction,
    non_negative,
    say,
    up_to,
)

SAMPLE = SAMPLE_DATA.parent / "tasks/sample_text/topics.csv"
TEXT_NAMES = ("text", "sentence", "definition")
LABEL_NAMES = ("label", "class", "category", "target")
PADDING = 0
UNKNOWN = 1
WIDTH = 128


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--data", type=Path, default=SAMPLE, help="CSV file with a header")
    parser.add_argument("--test_data", type=Path, help="held-out file (default: a fifth of --data)")
    parser.add_argument(
        "--text", action=Once, help=f"the column to read (default: {', '.join(TEXT_NAMES)})"
    )
    parser.add_argument(
        "--label", action=Once, help=f"the column to predict (default: {', '.join(LABEL_NAMES)})"
    )
    parser.add_argument("--encoding", help="text encoding (default: UTF-8)")
    parser.add_argument(
        "--most_words", type=up_to(100_000), default=64, help="longer texts are cut"
    )
    parser.add_argument(
        "--vocab_size", type=count, default=20_000, help="the commonest words are kept"
    )
    parser.add_argument("--dropout", type=fraction, default=0.2, help="fraction of units to drop")
    parser.add_argument("--weight_decay", type=non_negative, default=0.01, help="weight decay")
    parser.add_optimizer({"adamw": 0.003, "sgd": 0.1})
    parser.set_defaults(total_epochs=10)
    parser.may_change("dropout", "weight_decay")
    parser.uses_memory("most_words")
    parser.per_node("data", "test_data", "encoding")


def words(text: str) -> list[str]:
    """Runs of letters or digits, and single marks. Chinese and Japanese go by character."""
    return re.findall(r"[^\W\u3040-\u9fff]+|\S", unicodedata.normalize("NFKC", text).casefold())


def encode(texts: Iterable[str], vocabulary: list[str], args: Namespace) -> list[list[int]]:
    numbers = {word: number for number, word in enumerate(vocabulary, start=UNKNOWN + 1)}
    return [
        [numbers.get(word, UNKNOWN) for word in words(text)[: args.most_words]] or [UNKNOWN]
        for text in texts
    ]


def collate(samples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    ids = pad_sequence([torch.tensor(sample["ids"]) for sample in samples], batch_first=True)
    return {
        "ids": ids,
        "mask": ids != PADDING,
        "label": torch.tensor([sample["label"] for sample in samples]),
    }


def load_data(args: Namespace) -> Data:
    columns = [
        [args.text] if args.text else TEXT_NAMES,
        [args.label] if args.label else LABEL_NAMES,
    ]
    train = read_columns(args.data, columns, args.encoding)
    if args.test_data:
        test = read_columns(args.test_data, columns, args.encoding)
    else:
        random.Random(args.seed).shuffle(train)
        test = train[: len(train) // 5]
        train = train[len(test) :]

    sizes = Counter(label for _, label in train)
    if not 2 <= len(sizes) <= len(train) / 2:
        raise UsageError(
            f"{args.data} has {len(sizes)} labels in {len(train)} training rows. Check --label."
        )
    if unseen := sorted({label for _, label in test} - sizes.keys()):
        if args.test_data:
            raise UsageError(
                f"{args.test_data} has the label {unseen[0]!r}, and {args.data} does not. Add it."
            )
        # A rare class is better learned than scored.
        train += [row for row in test if row[1] in unseen]
        test = [row for row in test if row[1] not in unseen]
        sizes = Counter(label for _, label in train)
    classes = {label: number for number, label in enumerate(sorted(sizes))}
    counts = Counter(word for text, _ in train for word in words(text))
    vocabulary = [word for word, times in counts.most_common(args.vocab_size) if times > 1]
    vocabulary = earlier_facts(args).get("vocabulary", vocabulary)  # With --allow_changed_data.
    cut = sum(len(words(text)) > args.most_words for text, _ in train + test)
    say(f"{len(train)} + {len(test)} texts | {len(vocabulary)} words | {cut} texts cut")
    train_labels = [classes[label] for _, label in train]
    test_labels = [classes[label] for _, label in test]
    say_classes(list(classes), train_labels, test_labels)

    def samples(rows: list[tuple[str, ...]]) -> list[dict[str, Any]]:
        encoded = encode((text for text, _ in rows), vocabulary, args)
        return [
            {"ids": ids, "label": classes[label]}
            for ids, (_, label) in zip(encoded, rows, strict=True)
        ]

    facts = {"classes": list(classes), "vocabulary": vocabulary}
    weights = [1 / sizes[label] for _, label in train]  # Every class is drawn equally often.
    return Data(samples(train), samples(test), collate, facts, weights)


class Classifier(nn.Module):
    def __init__(self, vocab_size: int, classes: int, args: Namespace) -> None:
        super().__init__()
        self.words = nn.Embedding(vocab_size, WIDTH)
        self.places = nn.Embedding(args.most_words, WIDTH)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)
        self.dropout = nn.Dropout(args.dropout)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, args.dropout, batch_first=True)
        self.head = nn.Linear(WIDTH, classes)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        # The mask keeps padding out, so a text's result does not depend on its batch.
        embedded = self.dropout(self.words(ids) + self.places.weight[: ids.shape[1]])
        states = self.layer(embedded, src_key_padding_mask=~mask) * mask.unsqueeze(2)
        return self.head(self.dropout(states.sum(dim=1) / mask.sum(dim=1, keepdim=True)))


def build_model(args: Namespace, facts: dict[str, Any]) -> nn.Module:
    return Classifier(UNKNOWN + 1 + len(facts["vocabulary"]), len(facts["classes"]), args)


def build_optimizer(args: Namespace, model: nn.Module) -> torch.optim.Optimizer:
    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[args.optimizer]
    return kind(model.parameters(), lr=args.lr, weight_decay=args.weight_decay, fused=True)


def schedule(args: Namespace, done: float) -> float:
    return one_cycle(done)


def losses(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(model(batch["ids"], batch["mask"]), batch["label"], reduction="none")


def totals(model: nn.Module, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """F1 scores of batches do not add up, but the counts that they are made from do."""
    logits = model(batch["ids"], batch["mask"])
    predicted = F.one_hot(logits.argmax(dim=1), logits.shape[1])
    true = F.one_hot(batch["label"], logits.shape[1])
    return {
        "loss": F.cross_entropy(logits, batch["label"], reduction="sum"),
        "right": (predicted * true).sum(dim=0),
        "said": predicted.sum(dim=0),
        "true": true.sum(dim=0),
    }


def scores(totals: dict[str, torch.Tensor], count: int) -> dict[str, float]:
    # NaN for a class that never came up.
    f1 = 2 * totals["right"] / (totals["said"] + totals["true"])
    return {
        "test_loss": totals["loss"].item() / count,
        "test_accuracy": Percent(totals["right"].sum().item() / count),
        "test_macro_f1": f1.nanmean().item(),
    }


def predict(
    model: nn.Module, args: Namespace, facts: dict[str, Any], inputs: list[str]
) -> Iterable[str]:
    """`inputs` are the texts themselves."""
    device = next(model.parameters()).device
    for text, ids in zip(inputs, encode(inputs, facts["vocabulary"], args), strict=True):
        row = torch.tensor([ids]).to(device)
        yield from class_lines(
            model(row, row != PADDING), facts["classes"], [text], args.probabilities, args.csv
        )
