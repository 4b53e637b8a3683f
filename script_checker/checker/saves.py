"""Find the saves in a trial's records."""

from .records import Record, Trial


def checkpoint_writes(trial: Trial) -> list[Record]:
    """Files are written or renamed before the first step too, but those hold no training."""
    kinds = ("write", "rename")
    return [r for r in trial.records if r.kind in kinds and r.checkpoint and r.step > 0]


def save_steps(trial: Trial) -> list[int]:
    """The steps after which the script saved.

    If some saves include the optimizer, only those count. The others are exports, such as the best
    model, that a job does not resume from.
    """
    steps = {write.step for write in checkpoint_writes(trial)}
    with_optimizer = steps & {record.step for record in trial.all("optimizer state taken")}
    return sorted(with_optimizer or steps)


def saves_optimizer(trial: Trial) -> bool:
    taken = {record.step for record in trial.all("optimizer state taken")}
    return bool(taken & set(save_steps(trial)))
