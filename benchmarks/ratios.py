"""From rounds of measurements to speed ratios."""

import statistics
from typing import Any, NamedTuple

HOOK = "ddp_sparse_rpc"
BASELINES = {"ddp": "dense all-reduce", "ddp_sparse": "gloo's sparse all-reduce"}


class Ratio(NamedTuple):
    work: str
    against: str
    rounds: list[float]  # Our speed over theirs, within each round.


def median(rounds: list[dict[str, Any]], name: str) -> float:
    return statistics.median(found[name] for found in rounds)


def speed_over(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> list[float]:
    return [a["samples_per_s"] / b["samples_per_s"] for a, b in zip(ours, theirs, strict=True)]


def ratios(results: dict[str, Any]) -> list[Ratio]:
    found = []
    for key, comparison in results["comparisons"].items():
        (_, ours), *others = comparison["runs"].items()
        title = comparison["title"]
        if key == "sparse_hook":  # One launch times all its trainers.
            for name, label in BASELINES.items():
                steps = [run["trainers"] for run in ours if name in run["trainers"]]
                rounds = [step[name]["step_ms"] / step[HOOK]["step_ms"] for step in steps]
                found += [Ratio(title, label, rounds)] if rounds else []
        elif comparison["ratios"]:
            found += [Ratio(title, name, speed_over(ours, theirs)) for name, theirs in others]
    return found
