"""Lesson 3 with 50 million parameters, noting the extra memory that a save or a load takes."""

import functools
from argparse import Namespace
from collections.abc import Callable
from typing import Any
from unittest import mock

import multigpu_torchrun as lesson
from figures import report, reset_peak, status_mb
from torch import nn

import task
from support.saving import Snapshots

extra = {"save_mb": 0.0, "load_newest_mb": 0.0}


def build_model(args: Namespace, facts: dict[str, Any]) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 6700), nn.Linear(6700, 6700), nn.Linear(6700, 10)
    )


def measured(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*words: Any, **options: Any) -> Any:
        reset_peak()
        before = status_mb("VmRSS")
        result = method(*words, **options)
        # A load has to bring in Adam's two moments, which the optimizer then keeps.
        moments = result["OPTIMIZER_STATE"]["state"].values() if result else []
        kept = sum(tensor.nbytes for state in moments for tensor in state.values()) / 1e6
        name = f"{method.__name__}_mb"
        extra[name] = max(extra[name], status_mb("VmHWM") - before - kept)
        return result

    return call


if __name__ == "__main__":
    mock.patch.object(task, "build_model", build_model).start()
    for name in ("save", "load_newest"):
        setattr(Snapshots, name, measured(getattr(Snapshots, name)))
    lesson.main(args := lesson.arguments().parse())
    report(args.out, **extra)
