"""Run the checks, and show their verdicts to a person or to a program."""

import json
import re
import shutil
import textwrap
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from .checks import CHECKS, ON_TWO_NODES
from .checks.findings import Finding, not_checked
from .history import Trial
from .plan import Trials
from .records import Missing, Refusal, Step
from .scratch import Scratch
from .waiting import last_pulses

LABELS = {"fault": "FAULT"}


@dataclass
class Verdict:
    headline: Finding
    findings: list[Finding]  # The faults, and then the warnings.

    @property
    def status(self) -> str:
        return "not checked" if self.headline.level == "warning" else self.headline.level


def without_verdict(reason: str) -> Verdict:
    return Verdict(not_checked(reason), [])


def has_fault(findings: list[Finding]) -> bool:
    return any(finding.level == "fault" for finding in findings)


def run_check(name: str, trials: Trials) -> list[Finding]:
    for missing in trials.as_written.all(Missing):
        if name in missing.checks:
            return [not_checked(f"this version of PyTorch has no {missing.name} to watch")]
    findings = list(CHECKS[name](trials))
    if trials.two_nodes and name in ON_TWO_NODES and not has_fault(findings):
        for finding in CHECKS[name](Trials(trials.two_nodes)):
            if finding.level == "fault":
                level, advice = ON_TWO_NODES[name]
                detail = f"on two nodes, {finding.detail}. {advice}"
                findings.append(replace(finding, level=level, detail=detail))
    return findings


def conclude(findings: list[Finding], with_faults: set[str]) -> Verdict:
    """Each cause is reported once: by the check that is nearest to it, and once for each line."""
    distinct: dict[tuple, Finding] = {}
    for finding in findings:
        if causes := with_faults.intersection(finding.follows_from):
            finding = not_checked(
                f"the fault under `{min(causes)}` shows here too. Mend that first"
            )
        distinct.setdefault((finding.level, finding.fix, finding.where), finding)
    order = ["fault", "warning", "not checked", "ok"]
    ranked = sorted(distinct.values(), key=lambda finding: order.index(finding.level))
    headline = next(finding for finding in ranked if not finding.is_harmless)
    return Verdict(headline, [finding for finding in ranked if finding.level in order[:2]])


def judge(trials: Trials, scratch: Scratch, ignored: list[str]) -> dict[str, Verdict]:
    found = {name: run_check(name, trials) for name in CHECKS}
    with_faults = {name for name in found if has_fault(found[name])}
    verdicts = {}
    for name, findings in found.items():
        for finding in findings:
            finding.detail = scratch.shown(finding.detail)
            if finding.level in ("fault", "warning"):
                finding.where = scratch.shown(finding.where or trials.as_written.where(Step) or "")
        verdicts[name] = conclude(findings, with_faults - {name})
    return verdicts | dict.fromkeys(ignored, without_verdict("it was left out by --ignore"))


def could_not_run(trial: Trial, verdicts: dict[str, Verdict]) -> str | None:
    """Why the script as written did not train, unless that is itself a finding."""
    for refusal in trial.all(Refusal):
        line = f" at {refusal.where}" if refusal.where else ""
        return f"the script was stopped{line}, because {refusal.reason}"
    if verdicts["collectives"].status == "fault":
        return None
    if trial.outcome == "hung":
        return f"the job hung after {trial.length} steps"
    if trial.outcome == "crashed" and trial.failed_by_simulation:
        return (
            f"after {trial.length} steps, the checker's simulated GPU could not do what is shown "
            "above. The script may well be right. If a flag turns that part off, give it"
        )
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
    return {name: faults.get(name, without_verdict(reason)) for name in CHECKS}


def as_text(verdicts: dict[str, Verdict]) -> str:
    width = min(shutil.get_terminal_size((100, 24)).columns, 120)
    lines = []
    for name, verdict in verdicts.items():
        others = [finding for finding in verdict.findings if finding is not verdict.headline]
        for finding in [verdict.headline, *others]:
            start = f"{LABELS.get(finding.level, finding.level):13}{name:13}"
            text = re.sub(r"\s+", " ", finding.text)
            lines += textwrap.wrap(
                f"{text} ({finding.where})." if finding.where else f"{text}.",
                width,
                initial_indent=start,
                subsequent_indent=" " * len(start),
                break_long_words=False,
                break_on_hyphens=False,
            )
    return "\n".join(lines)


def summary(verdicts: dict[str, Verdict]) -> str:
    levels = Counter(finding.level for verdict in verdicts.values() for finding in verdict.findings)
    statuses = Counter(verdict.headline.level for verdict in verdicts.values())
    found = [f"{levels[n]} {n}{'' if levels[n] == 1 else 's'}" for n in ("fault", "warning")]
    return f"{', '.join(found)}, {statuses['ok']} ok, {statuses['not checked']} not checked."


def write_json(verdicts: dict[str, Verdict], path: Path) -> None:
    def fields(finding: Finding) -> dict[str, str | None]:
        return {"detail": finding.text, "where": finding.where or None}

    checks = {
        name: {
            "status": verdict.status,
            **fields(verdict.headline),
            "findings": [{"level": found.level, **fields(found)} for found in verdict.findings],
        }
        for name, verdict in verdicts.items()
    }
    path.write_text(json.dumps({"checks": checks}, indent=2) + "\n")
