"""What snapshot.pt holds, and how to recognise a file that is not a snapshot."""

import io
import json
import pickle
from pathlib import Path
from typing import Any

import torch

from ..runtime import UsageError, map_tensors
from ..runtime.files import load_tensors

FORMAT = 2  # The newest that is read. A snapshot that needs nothing of 2 is written as 1.
ROWS_A_BLOCK = 100
POSITION = {
    "EPOCHS_RUN": int,
    "STEP": int,
    "SAMPLES": int,
    "LOSS_SUM": float,
    "SECONDS": float,
    "HISTORY": list,
}
CONTENTS = POSITION | {"MODEL_STATE": dict, "OPTIMIZER_STATE": dict, "SETTINGS": dict, "DATA": str}
FIX = "Move it away to start afresh, or choose another --out."


def read_snapshot(path: Path, mapped: bool = False) -> dict[str, Any]:
    snapshot = load_tensors(path, FIX, mapped)
    if not isinstance(snapshot, dict) or not isinstance(snapshot.get("FORMAT"), int):
        raise UsageError(f"{path} is not a snapshot of these examples. {FIX}")
    if snapshot["FORMAT"] > FORMAT:
        raise UsageError(
            f"{path} has format {snapshot['FORMAT']}, and this code reads up to {FORMAT}. "
            "Use the newer version of the examples that wrote it."
        )
    if missing := [
        key for key, kind in CONTENTS.items() if not isinstance(snapshot.get(key), kind)
    ]:
        raise UsageError(
            f"{path} is not a snapshot of these examples: it lacks {missing[0]}. {FIX}"
        )
    earlier = [row for block in snapshot.pop("EARLIER_HISTORY", []) for row in json.loads(block)]
    return snapshot | {"HISTORY": earlier + snapshot["HISTORY"]}


def packed(history: list[dict[str, Any]], blocks: list[str]) -> dict[str, Any]:
    """The keys that hold `history`.

    `blocks` is the caller's, and keeps what earlier calls have packed.

    torch.save pickles each number separately, so a growing history would slow every save. Older
    rows are therefore stored as JSON text, which it only has to copy.
    """
    while len(history) - (done := len(blocks) * ROWS_A_BLOCK) > ROWS_A_BLOCK:
        blocks.append(json.dumps(history[done : done + ROWS_A_BLOCK]))
    if not blocks:
        return {"FORMAT": 1, "HISTORY": history}
    return {"FORMAT": 2, "HISTORY": history[done:], "EARLIER_HISTORY": blocks}


def require_readable(snapshot: dict[str, Any]) -> None:
    """Find out before saving, and not at the resume, that a part cannot be loaded."""
    for key, value in snapshot.items():
        buffer = io.BytesIO()
        try:
            torch.save(map_tensors(lambda _: torch.empty(0), value), buffer)
            torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise UsageError(
                f"the snapshot's {key} could not be loaded again. Keep to tensors, Python's own "
                "numbers and text, in lists and dicts: save an object's state_dict(), and "
                "float() of a NumPy number."
            ) from error


def shapes(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(weight, "shape", None) for name, weight in weights.items()}
