"""Read a run's results back, to predict with them."""

import json
from pathlib import Path
from typing import Any

import torch

from .errors import UsageError
from .files import load_tensors


def load_run(directory: Path, needs: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """A finished run's run.json, which must have the key `needs`, and its weights."""
    fix = "Give the --out directory of a finished run of this example."
    try:
        run = json.loads((directory / "run.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {directory / 'run.json'}. {fix}") from error
    if not isinstance(run, dict) or needs not in run:
        raise UsageError(f"{directory / 'run.json'} is from another program. {fix}")
    return run, load_tensors(directory / "checkpoint.pt", fix)


def load_weights(model: torch.nn.Module, weights: dict[str, torch.Tensor], directory: Path) -> None:
    try:
        model.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"{directory / 'checkpoint.pt'} does not fit the model that run.json describes. Train it again."
        ) from error
