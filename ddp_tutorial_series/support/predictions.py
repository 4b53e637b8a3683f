"""Print what a classifier predicts, one line for each input."""

import json
from collections.abc import Iterator, Sequence

import torch


def class_lines(
    logits: torch.Tensor, classes: Sequence[str], inputs: Sequence[str], full: bool
) -> Iterator[str]:
    """The best class. With `full`, a JSON object that also has the input and every class's probability."""
    for name, row in zip(inputs, logits.cpu().double().softmax(dim=1), strict=True):
        label = classes[int(row.argmax())]
        if full:
            probabilities = {each: round(share, 6) for each, share in zip(classes, row.tolist(), strict=True)}
            yield json.dumps(
                {"input": name, "label": label, "probabilities": probabilities}, ensure_ascii=False
            )
        else:
            yield " ".join(label.splitlines())
