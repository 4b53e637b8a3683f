"""Now resuming.py and snapshot_format.py."""

from pathlib import Path
from typing import Any

from .collectives import broadcast  # noqa: F401
from .errors import UsageError
from .progress import Progress
from .resuming import Snapshots
from .settings import RULES
from .snapshot_format import CONTENTS, FIX, FORMAT, POSITION, read, shapes  # noqa: F401

IDENTITY = ("model", "optimizer", "seed", "hidden_size", "layers", "table_rows", "embedding_dim")
SHARED = ("total_epochs", "epochs", "save_every", "save_every_steps", "servers", "mode", "max_staleness")
TUNING = ("batch_size", "global_batch_size", "accumulate", "lr", "schedule", "dropout", "clip", "compress")


class ReleasedSnapshots(Snapshots):
    """These scripts declare nothing, so a flag may change unless loading the optimizer would undo that."""

    def __init__(self, results: Any) -> None:
        super().__init__(results, results.fingerprints)
        own = [name for name in results.settings if name not in IDENTITY + SHARED + TUNING]
        setattr(results.args, RULES, {"may_change": [*SHARED, *TUNING], "per_node": own})
        self._tried = True

    def check(self, snapshot: dict[str, Any], like: dict[str, Any] | None) -> list[str]:
        notes, saved = super().check(snapshot, like), snapshot["SETTINGS"]
        for group in snapshot["OPTIMIZER_STATE"].get("param_groups", []):
            for name in group.keys() & saved.keys() & self.out.settings.keys() - {"lr"}:
                if saved[name] != (now := self.out.settings[name]):
                    raise UsageError(f"{self.path} was saved with --{name} {saved[name]}, not {now}. {FIX}")
        return notes


def save_snapshot(
    results: Any, progress: Progress, model_state: dict[str, Any], optimizer_state: dict[str, Any], **more: Any
) -> None:
    states = {"MODEL_STATE": model_state, "OPTIMIZER_STATE": optimizer_state}
    ReleasedSnapshots(results).save(states | progress.state_dict() | more)


def read_snapshot(path: Path, results: Any, like: dict[str, Any] | None) -> dict[str, Any]:
    snapshots, snapshot = ReleasedSnapshots(results), read(path)
    snapshots.path = path
    snapshots.check(snapshot, like)
    return snapshot


def newest_snapshot(results: Any, like: dict[str, Any] | None = None) -> dict[str, Any] | None:
    ReleasedSnapshots(results).require_one_job()
    return ReleasedSnapshots(results).load_newest(like)


def resume(results: Any, snapshot: dict[str, Any], epochs: int, mid_epoch: bool = False) -> Progress:
    # These scripts cannot skip to an evaluation.
    return ReleasedSnapshots(results).resume(snapshot | {"TRAINED": False}, epochs, mid_epoch)
