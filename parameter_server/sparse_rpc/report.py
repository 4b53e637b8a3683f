"""Turn what the processes measured into a table and benchmark.json."""

import json
import statistics
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from support.saving import is_json_with, not_ours, require_finite, write_atomically

from .metrics import Metrics, summarise, table
from .trainers import DdpTrainer

Findings = dict[str, dict[str, Any]]


def findings(trainers: dict[str, DdpTrainer]) -> Findings:
    """One process's results, with each trainer's distance from the first one's weights."""
    first = next(iter(trainers.values())).module
    found = {}
    for name, trainer in trainers.items():
        require_finite(trainer.losses, {}, lambda: "Lower --lr.")
        pairs = zip(trainer.module.parameters(), first.parameters(), strict=True)
        difference = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
        found[name] = {
            "metrics": trainer.metrics,
            "losses": trainer.losses,
            "difference": difference,
        }
    return found


def require_own_report(out: Path) -> None:
    """An earlier report is replaced, but not another program's file of that name."""
    path = out / "benchmark.json"
    if path.exists() and not is_json_with(path, ("settings", "trainers", "servers")):
        raise not_ours(path)


def report(
    servers: list[Metrics], trainers: list[Findings], settings: dict[str, Any], args: Namespace
) -> None:
    summary: dict[str, Any] = {}
    for name in trainers[0]:
        found = [trainer[name] for trainer in trainers]
        summary[name] = {
            "metrics": summarise([one["metrics"] for one in found]),
            "first_loss": statistics.fmean(one["losses"][0] for one in found),
            "last_loss": statistics.fmean(one["losses"][-1] for one in found),
            "weight_difference": max(one["difference"] for one in found),
        }
    print(
        table(
            {name: one["metrics"] for name, one in summary.items()}
            | {"servers": summarise(servers)}
        )
    )
    baseline = next(iter(summary))
    for name, one in summary.items():
        one["speed_up"] = (
            summary[baseline]["metrics"]["step_ms"]["median"] / one["metrics"]["step_ms"]["median"]
        )
        print(
            f"{name}: {one['speed_up']:.2f} times the speed of {baseline}, weights within "
            f"{one['weight_difference']:.0e} of it, loss {one['first_loss']:.3f} to "
            f"{one['last_loss']:.3f}"
        )
    result = dict(
        settings=settings,
        torch=str(torch.__version__),
        trainers=summary,
        servers=summarise(servers),
    )
    write_atomically(args.out / "benchmark.json", (json.dumps(result, indent=1) + "\n").encode())
