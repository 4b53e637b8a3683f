"""Run script_checker on a script, and read its report."""

import json

from .jobs import ROOT

CHECK = ROOT / "script_checker/check.py"


def check(launch, script, *words, flags=(), **options):
    """The ended job, and its report. `--steps` keeps the clock out of it."""
    report = launch.directory / "report.json"
    flags = ["--steps", 60, "--json", report, *flags]
    job = launch.python(CHECK, *flags, script.name, *words, cwd=script.parent, **options).ends()
    print(job.output)  # pytest shows it whole if the test fails.
    assert report.exists()
    return job, json.loads(report.read_text())["checks"]


def with_status(report, status):
    return {name for name, verdict in report.items() if verdict["status"] == status}
