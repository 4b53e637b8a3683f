"""All ranks make the same collectives in the same order, and the job ends."""

from .. import waiting
from ..plan import Trials
from ..records import Record, Trial
from .verdict import Verdict, fault, not_checked, ok

FIX = (
    "Every rank must make the same calls in the same order. Look for one under `if rank == 0`, and "
    "for ranks with different numbers of batches"
)


def check(trials: Trials) -> Verdict:
    trial = trials.as_written
    if calls := waiting.first_mismatch(trial) or swapped(trial):
        evidence = ", while ".join(describe(calls[rank]) for rank in sorted(calls))
        return fault(evidence, FIX, calls[min(calls)].where)

    waits = waiting.unanswered(trial)
    if trial.outcome == "hung" or (trial.outcome == "crashed" and waiting.is_deadlocked(trial)):
        places = [place_of(trial, rank, waits) for rank in trial.ranks]
        fix = FIX
        if not waiting.is_deadlocked(trial):
            fix = "If a rank was only waiting for something slow, raise the checker's --timeout"
        where = next(
            (record.where for record in [*waits.values(), *waiting.last_pulses(trial)]), None
        )
        return fault("the job cannot go on: " + ", while ".join(places), fix, where)

    if trial.outcome == "too slow":
        return not_checked("the script took no step for --timeout seconds. Raise that")
    if trial.outcome == "crashed":
        return not_checked("the script failed")
    if trial.processes == 1 or not trial.all("collective"):
        return not_checked("no two processes made a collective")
    count = len(trial.all("collective", 0))
    if trial.outcome == "finished":
        return ok(f"all ranks made the same {count:,} collective calls, and the job ends")
    return ok(
        f"all ranks made the same {count:,} collective calls. The job was stopped before its end"
    )


def swapped(trial: Trial) -> dict[int, Record] | None:
    """Two all-reduces of one size, in another order on each rank, mix their values in silence."""
    crossings = set()
    for calls in waiting.rounds(trial):
        lines = tuple(calls[rank].where for rank in sorted(calls))
        if calls[min(calls)].what.startswith("all_reduce") and len(set(lines)) == 2:
            first, second = dict.fromkeys(lines)
            if (second, first) in crossings:
                return calls
            crossings.add((first, second))
    return None


def describe(call: Record) -> str:
    text = f"rank {call.rank} was in {call.what} at {call.where} after step {call.step}"
    return f"{text}, handling {call.handling}" if call.handling else text


def place_of(trial: Trial, rank: int, waits: dict[int, Record]) -> str:
    if rank in waits:
        return describe(waits[rank])
    if rank in waiting.ended_well(trial):
        return f"rank {rank} had ended after step {len(trial.all('step', rank))}"
    for pulse in waiting.last_pulses(trial):
        if pulse.rank == rank:
            doing = f"in {pulse.call}" if pulse.call else "idle"
            return f"rank {rank} was {doing} at {pulse.where}"
    return f"rank {rank} had not joined the group"
