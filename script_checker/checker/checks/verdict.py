"""What a check concludes, and the reasons for not concluding that several checks share."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..records import Trial


@dataclass
class Verdict:
    status: str
    detail: str
    where: str | None = None


def ok(detail: str) -> Verdict:
    return Verdict("ok", detail)


def fault(evidence: str, fix: str, where: str | None) -> Verdict:
    return Verdict("fault", f"{evidence}. {fix}", where)


def not_checked(reason: str, where: str | None = None) -> Verdict:
    return Verdict("not checked", reason, where)


def some(names: Sequence[str]) -> str:
    if len(names) <= 2:
        return " and ".join(names)
    return f"{names[0]}, {names[1]} and {len(names) - 2} more"


def cannot_compare_ranks(trial: Trial) -> Verdict | None:
    """For the checks that take each rank for a copy of the model, with samples of its own."""
    if trial.processes == 1:
        return not_checked("there was one process. Give --processes 2")
    if trial.all("model parallel"):
        return not_checked(
            "ranks share samples under tensor or pipeline parallelism. Turn that off"
        )
    if trial.length < 2:
        return not_checked("the job took fewer than two optimizer steps")
    return None


def did_not_see(trial: Trial, what: str) -> str:
    """That something never happened, and which flag would get there."""
    if trial.outcome == "finished":
        return f"the job ended without {what}"
    if trial.outcome != "stopped":
        return f"the job did not get as far as {what}"
    calls = trial.training_calls(0)
    steps = 10 * trial.length
    epoch = ""
    if calls and calls[-1].loader and calls[-1].loader["batches"]:
        batches = calls[-1].loader["batches"]
        steps = max(2 * batches + 10, 2 * trial.length)
        epoch = f", where an epoch has {batches} batches"
    return (
        f"{trial.length} steps went by without {what}{epoch}. If it has one, give the checker "
        f"--steps {steps}, or give the script less data or shorter intervals"
    )
