"""Snapshots that a released format wrote must open in every later version. See fixtures/README.md."""

import json
import shutil

import pytest
import torch

from harness.jobs import ROOT
from harness.results import assert_close, metrics, snapshot

FIXTURES = ROOT / "tests/fixtures"
JOBS = json.loads((FIXTURES / "jobs.json").read_text())


@pytest.mark.quick
@pytest.mark.parametrize(
    "saved", sorted(FIXTURES.glob("format-*/*.pt")), ids=lambda p: f"{p.parent.name}/{p.stem}"
)
def test_it_opens_whole_and_trains_on(saved, launch, tmp_path):
    job, out, before = JOBS[saved.stem], tmp_path / "out", torch.load(saved, weights_only=True)
    out.mkdir()
    shutil.copy(saved, out / "snapshot.pt")

    def run(epochs):
        words = job["arguments"].format(epochs=epochs).split()
        return launch.torchrun(
            job["processes"], ROOT / job["script"], *words, "--out", out, cwd=FIXTURES
        ).succeeds()

    assert "Nothing to train" in run(1).stdout
    assert_close(out, before["MODEL_STATE"], 0)
    run(2)
    first, second = metrics(out)
    assert first == before["HISTORY"][0] and second["step"] == snapshot(out)["STEP"] == 2 * first["step"]
    # Only with all of the saved state does the second epoch come out as it did in an unbroken run.
    assert second["test_loss"] == pytest.approx(job["second_test_loss"], rel=job.get("within", 1e-4))


def test_the_current_format_has_a_fixture_for_each_job():
    from support.snapshot_format import FORMAT

    assert {path.stem for path in FIXTURES.glob(f"format-{FORMAT}/*.pt")} == JOBS.keys()
