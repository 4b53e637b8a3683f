"""script_checker finds each planted fault under the right check, and raises no other alarm."""

import pytest

from harness.checker import check, with_status
from harness.planted import FAULTS, RIGHT, write_script

IN_CI = [
    "device by RANK",
    "barrier on rank 0 only",
    "uneven shards",
    "gradients never cleared",
    "layer missing from the optimizer",
    "loss through model.module",
    "sampler seeded by rank, with padding",
    "no set_epoch",
    "same dropout masks",
    "gather that drops its gradient",
    "evaluation in training mode",
    "DistributedSampler in evaluation",
    "every rank writes one file",
    "save straight to the final name",
    "newest save is half written",
    "repeated epoch",
    "scheduler not restored",
    "GPU's random state not restored",
]


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.ci_cases("images", "spawned", "windows", "sharded", "adversarial", "stream", "padded")
def test_a_right_script_raises_no_alarm(name, launch, tmp_path):
    words, proven = RIGHT[name]
    job, report = check(launch, write_script(tmp_path / "project", name), *words)
    assert job.status == 0
    assert with_status(report, "ok") == set(proven.split())


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.ci_cases(*IN_CI)
def test_a_planted_fault_is_found(name, launch, tmp_path):
    fault = FAULTS[name]
    script = write_script(tmp_path / "project", fault.script, fault.edits)
    job, report = check(launch, script, *RIGHT[fault.script][0])
    assert job.status == 1
    assert with_status(report, "fault") == {fault.check, *fault.also.split()}
    assert fault.evidence in report[fault.check]["detail"]
    file, line = report[fault.check]["where"].split(":")
    assert file == "train.py" and fault.line in script.read_text().splitlines()[int(line) - 1]
