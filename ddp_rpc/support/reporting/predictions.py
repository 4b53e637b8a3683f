"""Print what a classifier predicts, one line for each input."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence

import torch

from ..runtime import Parser

# What splitlines() takes for the end of a line, and JSON would leave as it is.
LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
FORMULA = re.compile(r"\s*[=@＝＠]|\s*[-+－＋](?!\d+(\.\d+)?$)")


def add_output_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--probabilities", action="store_true", help="print JSON with every class's probability"
    )
    parser.add_argument(
        "--csv", action="store_true", help="for a spreadsheet: input, label, probability"
    )


def one_line(text: object) -> str:
    return " ".join(str(text).splitlines())


def csv_line(texts: Sequence[str], numbers: Sequence[float]) -> str:
    """A spreadsheet would run a cell such as =1+1. After an apostrophe, it is text."""
    cells = [f"'{text}" if FORMULA.match(text) else text for text in map(one_line, texts)]
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow([*cells, *numbers])
    return line.getvalue().rstrip()


def class_lines(
    logits: torch.Tensor,
    classes: Sequence[str],
    inputs: Sequence[str],
    full: bool,
    as_csv: bool = False,
) -> Iterator[str]:
    """The best class. With `full`, a JSON object that also has the input and every class's
    probability.

    `as_csv`: the input, the best class and its probability, or with `full` that of every class.
    """
    for name, row in zip(inputs, logits.cpu().double().softmax(dim=1), strict=True):
        label = classes[int(row.argmax())]
        probabilities = (round(value, 6) for value in row.tolist())
        if as_csv:
            yield csv_line([name, label], list(probabilities) if full else [max(probabilities)])
        elif full:
            answer = {
                "input": name,
                "label": label,
                "probabilities": dict(zip(classes, probabilities, strict=True)),
            }
            yield json.dumps(answer, ensure_ascii=False).translate(LINE_ENDS)
        else:
            yield one_line(label)
