"""Lesson 3: a kill loses nothing that was saved, and a bad snapshot is never used or replaced."""

import os
import shutil
import signal

import pytest
import torch

from harness.images import write_folders, write_idx
from harness.jobs import LESSON_1, LESSON_3, with_value
from harness.results import assert_same_run, contents, metrics, snapshot


@pytest.fixture(scope="module")
def words(small):
    return ["--data", small, "--batch_size", 8, "--out", "out"]


@pytest.fixture(scope="module")
def unbroken(launch_once, words):
    """Three ranks, where the order of additions matters. Dropout, Adam, 25 steps an epoch."""
    launch_once.torchrun(3, LESSON_3, 3, *words).succeeds()
    return launch_once.directory / "out"


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "out")


@pytest.mark.quick
def test_killed_and_resumed_gives_the_same_bits(unbroken, words, launch, tmp_path):
    launch.torchrun(
        3, LESSON_3, 3, 2, *words, fault={"do": ["SIGKILL"], "rank": 1, "step": 60}
    ).fails()
    job = launch.torchrun(3, LESSON_3, 3, 2, *words).succeeds()
    assert "Resuming from out/snapshot.pt: 2 epochs" in job.stdout and "epoch 2 |" not in job.stdout
    assert_same_run(tmp_path / "out", unbroken)


@pytest.mark.quick
def test_torchrun_restarts_twice_in_a_row(unbroken, words, launch, tmp_path):
    fault = {"do": ["SIGKILL"], "rank": 2, "step": 30, "times": 2}
    job = launch.restarting(2, 3, LESSON_3, 3, *words, fault=fault).succeeds()
    assert job.stdout.count("Resuming from") == 2
    assert_same_run(tmp_path / "out", unbroken)


@pytest.mark.slow
def test_twenty_restarts_in_a_row(words, launch, tmp_path):
    launch.torchrun(3, LESSON_3, 21, *words, "--out", "unbroken").succeeds()
    fault = {"do": ["SIGKILL"], "rank": 1, "step": 30, "times": 20}
    job = launch.restarting(20, 3, LESSON_3, 21, *words, fault=fault).succeeds(seconds=1200)
    assert job.stdout.count("Resuming from") == job.stdout.count("fault in") == 20
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


def test_a_kill_during_a_save_leaves_the_last_snapshot(unbroken, words, launch, tmp_path):
    launch.torchrun(3, LESSON_3, 3, *words, fault={"do": ["SIGKILL"], "save": 4}).fails()
    assert (snapshot(tmp_path / "out")["EPOCHS_RUN"], len(metrics(tmp_path / "out"))) == (1, 2)
    launch.torchrun(3, LESSON_3, 3, *words).succeeds()
    assert_same_run(tmp_path / "out", unbroken)


def test_a_full_disk_leaves_the_last_snapshot(finished, words, launch):
    before = contents(finished)["snapshot.pt"]
    (finished / ".snapshot.pt.tmp").symlink_to("/dev/full")
    launch.torchrun(3, LESSON_3, 4, *words).refuses("snapshot.pt", "No space left")
    assert contents(finished)["snapshot.pt"] == before


def test_a_finished_job_trains_nothing_and_more_epochs_carry_on(unbroken, words, launch, tmp_path):
    launch.torchrun(3, LESSON_3, 2, *words).succeeds()
    before = contents(tmp_path / "out")
    job = launch.torchrun(3, LESSON_3, 2, *words).succeeds()
    assert "Nothing to train" in job.stdout and contents(tmp_path / "out") == before
    launch.torchrun(3, LESSON_3, 3, *words).succeeds()
    assert_same_run(tmp_path / "out", unbroken)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def edited(**changes):
    return lambda path: torch.save(torch.load(path) | changes, path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: os.truncate(path, 1000), "damaged"),
        (lambda path: os.truncate(path, 0), "damaged"),
        (flip_a_bit, "damaged"),
        (lambda path: torch.save({"MODEL_STATE": {}, "EPOCHS_RUN": 3}, path), "not a snapshot"),
        (edited(FORMAT=99), "has format 99"),
        (edited(MODEL_STATE={"weight": torch.zeros(1)}), "another model"),
    ],
    ids=["truncated", "empty", "flipped bit", "foreign", "newer", "edited model"],
)
def test_a_bad_snapshot_is_named_and_kept(spoil, cause, finished, words, launch):
    spoil(finished / "snapshot.pt")
    if cause == "damaged":
        spoil(finished / "snapshot.previous.pt")
    before = contents(finished)
    launch.torchrun(2, LESSON_3, 4, *words).refuses("out/snapshot.pt", cause)
    assert contents(finished) == before


def test_the_snapshot_before_stands_in_for_a_damaged_one(finished, unbroken, words, launch):
    flip_a_bit(finished / "snapshot.pt")
    damaged = contents(finished)["snapshot.pt"]
    job = launch.torchrun(3, LESSON_3, 3, *words).succeeds()
    assert (
        "snapshot.pt is damaged" in job.output
        and "Resuming from out/snapshot.previous.pt" in job.stdout
    )
    assert contents(finished)["snapshot.damaged.pt"] == damaged
    assert_same_run(finished, unbroken)


def test_a_fresh_start_beside_an_older_snapshot_is_announced(finished, words, launch):
    (finished / "snapshot.pt").unlink()
    assert "starts afresh" in launch.torchrun(2, LESSON_3, 1, *words).succeeds().stdout
    assert (finished / "previous/snapshot.previous.pt").exists()


def test_changed_data_is_carried_on_with_only_on_purpose(launch, tmp_path):
    words = ["--data", write_folders(tmp_path / "data", 8), "--batch_size", 3, "--out", "out"]
    launch.torchrun(2, LESSON_3, 1, *words).succeeds()
    spoiled = [tmp_path / "data/bag/4.png", tmp_path / "data/trouser/0.png"]
    for path in spoiled:
        os.truncate(path, 100)
    job = launch.torchrun(2, LESSON_3, 2, *words, "--check_images").refuses(
        "2 of 24", "--allow_changed_data"
    )
    assert [job.stdout.count(str(path)) for path in spoiled] == [1, 1]
    for path in spoiled:
        path.unlink()
    launch.torchrun(2, LESSON_3, 2, *words).refuses("other data", "--allow_changed_data")
    job = launch.torchrun(2, LESSON_3, 2, *words, "--allow_changed_data").succeeds()
    assert "the training data has changed" in job.stdout and "epoch 1 | train" not in job.stdout
    (tmp_path / "data/bag").rename(tmp_path / "data/wallet")
    launch.torchrun(2, LESSON_3, 3, *words, "--allow_changed_data").refuses("other classes")


def test_another_job_cannot_take_over_a_snapshot(finished, words, launch, tmp_path):
    before = contents(finished)
    other = write_idx(tmp_path / "other", 607, 101)
    with open(other / "train-images-idx3-ubyte", "r+b") as file:
        file.seek(100)
        file.write(b"one image differs")
    launch.torchrun(2, LESSON_3, 4, *with_value(words, "--data", other)).refuses(
        "snapshot.pt", "other data"
    )
    launch.torchrun(2, LESSON_3, 4, *words, "--model", "mlp").refuses("snapshot.pt", "--model cnn")
    launch.python(LESSON_1, *words).refuses("snapshot.pt", "another job")
    assert contents(finished) == before


def test_a_loss_that_is_not_finite_replaces_nothing(finished, words, launch):
    before = contents(finished)
    launch.torchrun(2, LESSON_3, 4, *words, "--lr", 1e30).refuses("finite", "--lr")
    assert contents(finished) == before


def test_two_jobs_cannot_share_one_out(unbroken, words, launch, tmp_path):
    first = launch.torchrun(3, LESSON_3, 3, *words, fault={"do": ["pause"], "step": 30})
    first.wait_for("fault")
    launch.torchrun(2, LESSON_3, 3, *words).refuses("another job is writing")
    (tmp_path / "go").touch()
    first.succeeds()
    assert_same_run(tmp_path / "out", unbroken)


def test_workers_end_with_a_killed_torchrun(words, launch):
    job = launch.torchrun(2, LESSON_3, 1000, *words, cold=True)
    job.wait_for(r"epoch 1 \| train")
    os.kill(job.pid, signal.SIGKILL)
    assert job.fails(30).pids() == []
