"""Read a run's results back, to predict with them."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from ..runtime import UsageError, note
from ..runtime.files import load_tensors

NOT_FACTS = ("script", "settings", "versions")
RUN_HELP = "the --out of a training run, or a file in it such as best.pt"
FIX = "Give the --out directory of a run of this example."


def read_run(directory: Path) -> dict[str, Any]:
    try:
        run = json.loads((directory / "run.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {directory / 'run.json'}. {FIX}") from error
    return run if isinstance(run, dict) else {}


def earlier_facts(args: Namespace) -> dict[str, Any]:
    """The facts of the run that --allow_changed_data carries on.

    Reuse those that the weights depend on.
    """
    if not getattr(args, "allow_changed_data", False):
        return {}
    out = Path(args.out)
    return read_run(out) if (out / "snapshot.pt").exists() and (out / "run.json").exists() else {}


def load_run(directory: Path, needs: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """A run's run.json, which must have the key `needs`, and its weights.

    Those are the newest, unless `directory` names a .pt file.
    """
    named = directory if directory.suffix == ".pt" and not directory.is_dir() else None
    directory = directory.parent if named else directory
    if needs not in (run := read_run(directory)):
        raise UsageError(f"{directory / 'run.json'} is from another program. {FIX}")
    if named:
        weights = load_tensors(named, FIX)
        return run, weights.get("MODEL_STATE", weights)

    if (best := directory / "best.pt").exists():
        note(
            f"using the run's newest weights, and not {best}. To use that, name it in place of "
            f"{directory}."
        )
    checkpoint = directory / "checkpoint.pt"
    snapshot = directory / "snapshot.pt"
    weights = load_tensors(checkpoint, FIX) if checkpoint.exists() or not snapshot.exists() else {}
    # A run that was stopped has no checkpoint, or only that of an earlier, shorter run.
    if snapshot.exists() and not (
        weights and checkpoint.stat().st_mtime >= snapshot.stat().st_mtime
    ):
        state = load_tensors(
            snapshot, "Name another file of the run, such as checkpoint.pt.", mapped=True
        )
        tensors = {
            name: weight for name, weight in state["MODEL_STATE"].items() if torch.is_tensor(weight)
        }
        if not all(
            name in weights and weight.equal(weights[name]) for name, weight in tensors.items()
        ):
            note(
                f"using {snapshot}, from step {state['STEP']}, because no checkpoint.pt has its "
                "weights."
            )
            return run, state["MODEL_STATE"]
    return run, weights


def load_weights(model: torch.nn.Module, weights: dict[str, torch.Tensor], directory: Path) -> None:
    try:
        model.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"the model that run.json describes does not fit the weights in {directory}. "
            "Use the code that trained them."
        ) from error
