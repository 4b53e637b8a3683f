"""The sample's reward for grpo.py. A tiny model with new weights can earn some from the start."""

from collections import Counter
from typing import Any


def pieces(text: str, size: int) -> Counter:
    return Counter(text[start : start + size] for start in range(len(text) - size + 1))


def score(reply: str, row: dict[str, Any]) -> float:
    """The F1 score of the reply's letters, and pairs of letters, against the row's definition."""
    found = pieces(reply, 1) + pieces(reply, 2)
    wanted = pieces(row["messages"][-1]["content"], 1) + pieces(row["messages"][-1]["content"], 2)
    return 2 * (found & wanted).total() / (found.total() + wanted.total())
