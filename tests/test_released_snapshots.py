"""Snapshots that a released format wrote must open in every later version.

See fixtures/README.md.
"""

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

    epochs = before["EPOCHS_RUN"]
    assert "Nothing to train" in run(epochs).stdout
    assert_close(out, before["MODEL_STATE"], 0)
    run(epochs + 1)
    *earlier, last = rows = metrics(out)
    assert earlier[-1] == before["HISTORY"][-1] and last["step"] == snapshot(out)["STEP"]
    assert [row["step"] for row in rows] == [
        rows[0]["step"] * (1 + epoch) for epoch in range(epochs + 1)
    ]
    # Only with all of the saved state does the next epoch come out as it did in an unbroken run.
    assert last["test_loss"] == pytest.approx(job["next_test_loss"], rel=job.get("within", 1e-4))


def test_every_format_and_every_job_has_a_fixture():
    from support.saving import FORMAT

    paths = list(FIXTURES.glob("format-*/*.pt"))
    assert {torch.load(path)["FORMAT"] for path in paths} == set(range(1, FORMAT + 1))
    assert {path.stem for path in paths} == JOBS.keys()
