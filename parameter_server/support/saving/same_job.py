"""Whether a snapshot is this job's: its settings, its data and the shapes of its weights."""

from typing import Any

from ..data.fingerprint import ITEMS, difference
from ..reporting import RunDirectory, earlier_facts
from ..runtime import UsageError
from ..runtime.settings import changes_since
from .snapshot_format import shapes

ANOTHER_OUT = "or choose another --out."


def compare(
    snapshot: dict[str, Any],
    out: RunDirectory,
    fingerprints: dict[str, Any],
    like: dict[str, Any] | None,
) -> list[str]:
    """Refuse another job's snapshot. The caller puts the file's path before the error's text.

    Returns the changes that are allowed.
    """
    notes = changes_since(snapshot["SETTINGS"], out.settings, out.args)
    saved = snapshot.get("FINGERPRINTS") or {}
    data = str(out.facts.get("data", ""))
    changed = {
        split: difference(saved[split], fingerprints[split])
        for split in saved.keys() & fingerprints
    }
    if data and snapshot["DATA"] and snapshot["DATA"] != data:
        changed["train"] = f"{snapshot['DATA']}; now {data}"
    if how := changed.get("train"):
        notes += accept_changed_data(how, out)
    if like is not None and shapes(like) != shapes(snapshot["MODEL_STATE"]):
        raise UsageError(
            f"holds the weights of another model. Go back to that model, {ANOTHER_OUT}"
        )
    if changed.get("test"):
        notes.append(
            f"the held-out data has changed ({changed['test']}), so scores may not compare."
        )
    if "train" in fingerprints and "samples" not in saved.get("train", {}):
        notes.append("an earlier version saved this, so not all of its data could be compared.")
    elif "train" in fingerprints and not (data or fingerprints["train"]["checksums"]):
        notes.append(f"the data was compared by its length and {ITEMS} samples.")
    return notes


def accept_changed_data(how: str, out: RunDirectory) -> list[str]:
    if not getattr(out.args, "allow_changed_data", False):
        fix = "To carry on with this data, give --allow_changed_data. Otherwise put"
        fix = fix if hasattr(out.args, "allow_changed_data") else "Put"
        raise UsageError(f"is from other data ({how}). {fix} the old data back, {ANOTHER_OUT}")
    notes = [
        f"the training data has changed ({how}). With a random split, samples may have moved "
        "between the training and held-out sets."
    ]
    if not (before := earlier_facts(out.args)):
        return [
            *notes,
            "there is no run.json to tell whether classes and words still have the same numbers.",
        ]
    for name, value in out.facts.items():
        if name in ("data", "held_out") or before.get(name, value) == value:
            continue
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            raise UsageError(
                f"was trained with other {name} than this data gives, so its weights would mean "
                f"something else. Keep the {name} of run.json, {ANOTHER_OUT}"
            )
        notes.append(
            f"the fact {name} has changed with it, and the model was trained with the old one."
        )
    return notes
