"""The hosted model and the batch-update server."""

import re

import pytest

from harness.images import write_folders
from harness.jobs import BATCH_UPDATE, HOSTED, LESSON_1, LESSON_3
from harness.results import assert_close, assert_same_run, metrics, snapshot


def backward_passes(job):
    return "".join(re.findall(r"backward on rank (\d)", job.stdout))


def test_hosted_trainers_overlap_and_every_update_counts_once(launch, tmp_path):
    # At a constant rate, the order of the last few updates moves the hosted score. This schedule
    # ends at zero.
    words, delay = ["--schedule", "onecycle"], {"rank": 1, "seconds": 0.03}
    launch.torchrun(3, LESSON_3, 4, "--out", "ddp").succeeds()
    job = launch.torchrun(4, HOSTED, "--epochs", 4, *words, "--out", "out", delay=delay).succeeds()
    updates = 4 * (5000 // 96) * 3
    assert metrics(tmp_path / "out")[-1]["step"] == len(backward_passes(job)) == updates
    assert {
        int(state["step"])
        for state in snapshot(tmp_path / "out")["OPTIMIZER_STATE"]["state"].values()
    } == {updates}
    assert re.search("1[23]{3,}1", backward_passes(job)), (
        "the others never got ahead of the delayed trainer"
    )
    hosted, ddp = (metrics(tmp_path / out)[-1] for out in ("out", "ddp"))
    assert hosted["test_count"] == 1000 and hosted["test_accuracy"] > ddp["test_accuracy"] - 0.03


@pytest.mark.quick
def test_one_hosted_trainer_equals_one_process_across_a_resume(small, launch, tmp_path):
    words = ["--data", small, "--batch_size", 24, "--dropout", 0]
    launch.python(LESSON_1, 2, *words, "--out", "one").succeeds()
    launch.torchrun(
        2, HOSTED, "--epochs", 2, *words, "--out", "out", fault={"do": ["SIGKILL"], "step": 30}
    ).fails()
    assert (
        "Resuming from"
        in launch.torchrun(2, HOSTED, "--epochs", 2, *words, "--out", "out").succeeds().stdout
    )
    assert_close(tmp_path / "out", tmp_path / "one", 1e-4)
    assert [row["step"] for row in metrics(tmp_path / "out")] == [25, 50]


@pytest.mark.quick
def test_sync_mode_equals_one_process(small, launch, tmp_path):
    words = ["--data", small, "--optimizer", "sgd", "--dropout", 0]
    launch.python(LESSON_1, 2, *words, "--batch_size", 24, "--out", "one").succeeds()
    launch.torchrun(
        4, BATCH_UPDATE, "--epochs", 2, *words, "--batch_size", 8, "--out", "out"
    ).succeeds()
    assert_close(tmp_path / "out", tmp_path / "one", 1e-4)
    for name in ("step", "test_count", "test_accuracy", "test_loss", "train_loss"):
        assert metrics(tmp_path / "out")[-1][name] == pytest.approx(
            metrics(tmp_path / "one")[-1][name], abs=1e-4
        )


def test_sync_mode_resumes_to_the_same_bits(small, launch, tmp_path):
    words = [4, BATCH_UPDATE, "--epochs", 2, "--data", small, "--batch_size", 8]
    launch.torchrun(*words, "--out", "unbroken").succeeds()
    launch.torchrun(*words, "--out", "out", fault={"do": ["SIGKILL"], "step": 30}).fails()
    launch.torchrun(*words, "--out", "out").succeeds()
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


@pytest.mark.parametrize("bound", [0, 5])
def test_async_mode_keeps_its_bound_learns_and_works_around_a_slow_trainer(bound, launch, tmp_path):
    words = [
        "--mode",
        "async",
        "--max_staleness",
        bound,
        "--model",
        "mlp",
        "--epochs",
        2,
        "--out",
        "out",
    ]
    job = launch.torchrun(4, BATCH_UPDATE, *words, delay={"rank": 1, "seconds": 0.05}).succeeds()
    rows, passes = metrics(tmp_path / "out"), backward_passes(job)
    assert max(row["max_staleness"] for row in rows) == bound
    assert (
        rows[-1]["step"] == len(passes) == 2 * (5000 // 96) * 3 and rows[-1]["test_accuracy"] > 0.65
    )
    assert bound == 0 or passes.count("1") < len(passes) / 4


@pytest.mark.parametrize("script", [HOSTED, BATCH_UPDATE], ids=lambda path: path.stem)
def test_class_folders(script, launch, tmp_path):
    write_folders(tmp_path / "data", 10)
    launch.torchrun(
        3, script, "--data", "data", "--batch_size", 4, "--epochs", 1, "--out", "out"
    ).succeeds()
    assert metrics(tmp_path / "out")[0]["test_count"] == 6
