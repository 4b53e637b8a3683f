"""Run the checks, and show their verdicts to a person or to a program."""

import dataclasses
import json
import re
import shutil
import textwrap
from collections import Counter
from pathlib import Path

from .checks import CHECKS
from .checks.verdict import Verdict, not_checked
from .plan import Trials
from .records import Trial
from .scratch import Scratch
from .waiting import last_pulses

LABELS = {"ok": "ok", "fault": "FAULT", "not checked": "not checked"}


def judge(trials: Trials, scratch: Scratch) -> dict[str, Verdict]:
    verdicts = {name: check(trials) for name, check in CHECKS.items()}
    for verdict in verdicts.values():
        verdict.detail = scratch.shown(verdict.detail)
        if verdict.where:
            verdict.where = scratch.shown(verdict.where)
    return verdicts


def could_not_run(trial: Trial, verdicts: dict[str, Verdict]) -> str | None:
    """Why the script as written did not train, unless that is itself a finding."""
    for refusal in trial.all("refused"):
        line = f" at {refusal.where}" if refusal.where else ""
        return f"the script was stopped{line}, because {refusal.reason}"
    if verdicts["collectives"].status == "fault":
        return None
    if trial.outcome == "crashed":
        return f"the script failed after {trial.length} steps. Its own error is above"
    if trial.outcome == "too slow":
        places = " and ".join(dict.fromkeys(str(pulse.where) for pulse in last_pulses(trial)))
        return (
            f"after {trial.length} steps, the script took none for --timeout seconds. It was at "
            f"{places}. Raise --timeout, or give the script a smaller model or less data"
        )
    if trial.length == 0 and verdicts["learning"].status != "fault":
        return (
            "the script ended without a step of a torch.optim optimizer on every rank. If it found "
            "a finished job to resume, point it at {out}"
        )
    return None


def only_faults(verdicts: dict[str, Verdict], reason: str) -> dict[str, Verdict]:
    """When the script could not be run, no check has passed."""
    faults = {name: verdict for name, verdict in verdicts.items() if verdict.status == "fault"}
    return {name: faults.get(name, not_checked(reason)) for name in CHECKS}


def as_text(verdicts: dict[str, Verdict]) -> str:
    width = min(shutil.get_terminal_size((100, 24)).columns, 120)
    lines = []
    for name, verdict in verdicts.items():
        start = f"{LABELS[verdict.status]:13}{name:13}"
        detail = re.sub(r"\s+", " ", verdict.detail)
        lines += textwrap.wrap(
            f"{detail} ({verdict.where})." if verdict.where else f"{detail}.",
            width,
            initial_indent=start,
            subsequent_indent=" " * len(start),
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def summary(verdicts: dict[str, Verdict]) -> str:
    counts = Counter(verdict.status for verdict in verdicts.values())
    faults = "1 fault" if counts["fault"] == 1 else f"{counts['fault']} faults"
    return f"{faults}, {counts['ok']} ok, {counts['not checked']} not checked."


def write_json(verdicts: dict[str, Verdict], path: Path) -> None:
    checks = {name: dataclasses.asdict(verdict) for name, verdict in verdicts.items()}
    path.write_text(json.dumps({"checks": checks}, indent=2) + "\n")
