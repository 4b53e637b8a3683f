"""A file has one writer, and a kill during a save leaves the last one whole."""

from collections import defaultdict
from pathlib import Path

from .. import saves
from ..plan import Trials
from ..records import Record, Trial
from .verdict import Verdict, did_not_see, fault, not_checked, ok

ATOMIC = "Write to a new file or directory, and rename it once it is complete"


def check(trials: Trials) -> Verdict:
    trial = trials.as_written
    if verdict := several_writers(trial) or destroyed_too_early(trial) or after_kill(trials):
        return verdict
    writes = saves.checkpoint_writes(trial)
    if not writes:
        return not_checked(did_not_see(trial, "a save"))
    if trials.killed_in_save and not any(trials.killed_in_save.differences()):
        return ok("each file has one writer, and the job carried on after a kill during a save")
    if len({write.step for write in writes}) > 1:
        return ok("each file has one writer, and no save touches the last before it is complete")
    if all(is_renamed(trial, write) for write in writes):
        return ok("each file has one writer, and gets its name only when it is complete")
    return not_checked(f"each file has one writer, but {did_not_see(trial, 'a second save')}")


def several_writers(trial: Trial) -> Verdict | None:
    writers = defaultdict(set)
    for record in trial.records:
        if is_meant_to_be_kept(record):
            writers[record.path].add(record.rank)
            ranks = sorted(writers[record.path] - {None})
            if len(ranks) > 1:
                return fault(
                    f"ranks {ranks[0]} and {ranks[1]} both write {record.path}",
                    "Write on rank 0 only, or put the rank in the name",
                    record.where,
                )
    return None


def is_meant_to_be_kept(record: Record) -> bool:
    """Ranks may share a log that they append to, and a library's own files, such as locks."""
    if record.kind == "write":
        return record.truncates and (record.checkpoint or not record.by_library)
    return record.kind == "rename" and record.checkpoint


def destroyed_too_early(trial: Trial) -> Verdict | None:
    checkpoints = {write.path for write in trial.all("write") if write.checkpoint}
    on_disk: set[Path] = set()
    emptied_by = None
    for record in trial.records:
        if record.kind == "write" and record.path in checkpoints and record.step > 0:
            if record.overwrites:
                evidence = f"the save of step {record.step} writes straight over {record.path}"
                return fault(
                    f"{evidence}, so a kill during it destroys both saves", ATOMIC, record.where
                )
            if emptied_by:
                return fault(
                    f"{emptied_by.path} is deleted before the next save is written, so a kill in "
                    "between leaves none",
                    "Delete an old save only after the new one is complete",
                    emptied_by.where,
                )
            on_disk.add(Path(record.path))
        elif record.kind == "rename":
            moved = {path for path in on_disk if path.is_relative_to(record.source)}
            on_disk -= moved
            on_disk |= {Path(record.path, path.relative_to(record.source)) for path in moved}
        elif record.kind == "remove" and on_disk:
            on_disk = {path for path in on_disk if not path.is_relative_to(record.path)}
            emptied_by = None if on_disk else record
    return None


def after_kill(trials: Trials) -> Verdict | None:
    """A fault only if a kill just before the same save does no such harm."""
    during = trials.killed_in_save
    before = trials.killed_in_step
    if during is None or before is None or not during.is_repeatable():
        return None
    harms = ("crash", "start", "optimizer state", "weights")
    expected = {difference.kind for difference in before.differences()}
    difference = next(during.differences(), None)
    if difference is None or "start" in expected or "crash" in expected:
        return None
    restored_a_mix = not expected and during.rerun.length and difference.kind == "position"
    if (difference.kind in harms and difference.kind not in expected) or restored_a_mix:
        write = during.killed.all("write")[-1]
        return fault(
            f"after a kill while {write.path} was being written, {difference.evidence}",
            ATOMIC,
            write.where,
        )
    return None


def is_renamed(trial: Trial, write: Record) -> bool:
    sources = [rename.source for rename in trial.all("rename")]
    return write.kind == "rename" or any(map(Path(write.path).is_relative_to, sources))
