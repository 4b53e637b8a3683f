"""check_gpu.sh fails when it should. `.ci/run --all` runs all of it on the simulated device."""

import re

import pytest

from harness.jobs import ROOT

IGNORE_SNAPSHOTS = "import os.path; os.path.lexists = lambda path: False"


def test_without_an_accelerator_it_fails_and_says_so(launch, tmp_path):
    launch.command(ROOT / "check_gpu.sh").refuses("no accelerator", "nothing was checked")
    assert not (tmp_path / "runs").exists()


@pytest.mark.exhaustive
def test_ignored_snapshots_fail_it_and_one_device_is_enough(launch, tmp_path):
    words = ["--only", "launcher_example/example.py", "resume", "layout"]
    probes = {"simulated": {"devices": 1}, "patch": {"code": IGNORE_SNAPSHOTS}, "forked": {}}
    launch.command(ROOT / "check_gpu.sh", *words, **probes).fails()
    report = next(tmp_path.glob("runs/gpu-check-*/report.md")).read_text()
    assert (
        report.startswith("1 x simulated accelerator; torch")
        and "1 passed, 1 failed, 1 skipped" in report
    )
    assert "| resume | FAILED | the run on cpu ignored the snapshot |" in report


@pytest.mark.exhaustive
def test_a_warning_fails_a_scripts_row(launch):
    patch = {"code": "import warnings; warnings.warn('mind the strides')"}
    probes = {"simulated": {"devices": 1}, "patch": patch, "forked": {}}
    job = launch.command(ROOT / "check_gpu.sh", "--only", "launcher_example/example.py", **probes)
    assert re.search(r"\| FAILED \| warned: .*mind the strides", job.fails().stdout)


def test_a_job_has_hung_when_it_falls_silent_however_long_it_ran(launch, tmp_path):
    (tmp_path / "row.py").write_text(f"""
import os, pathlib, sys, types
sys.path.insert(0, {str(ROOT)!r})
from tools.gpu_check import machine

job = machine.Job(["-c", "import signal; signal.pause()"], pathlib.Path("job"), dict(os.environ))
clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)

def pass_a_minute(_):
    clock.now += 60
    if clock.now <= 3600:
        job.out.write_text("." * clock.now)

clock.sleep, machine.time = pass_a_minute, clock
try:
    job.succeeds()
except machine.Failed as problem:
    print(clock.now, problem)
job.kill()
""")
    printed = launch.python("row.py", cold=True).succeeds().stdout
    assert printed == "3900 waited 300 s for more output in job.out\n"


@pytest.mark.exhaustive
def test_the_llama_row_on_a_small_model(launch, tmp_path):
    (tmp_path / "row.py").write_text(f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from tools.gpu_check.main import Machine, llama_speed
print(llama_speed(Machine(), "tiny", length=32, steps=2))
""")
    job = launch.python("row.py", simulated={"devices": 2}, forked={}, cold=True).succeeds()
    assert job.stdout.count("tokens/s") == job.stdout.count("TFLOP/s") == 2
