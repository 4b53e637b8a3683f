"""Lessons 1 to 3: they learn, agree with each other, and write what they promise."""

import json
import os
import shutil

import pytest
import torch

from harness.images import write_idx
from harness.jobs import (
    LESSON_1,
    LESSON_2,
    LESSON_3,
    LESSON_4,
    LESSON_5,
    SERIES,
    listening_addresses,
)
from harness.results import assert_close, metrics, snapshot, weights

PLAIN = ["--optimizer", "sgd", "--dropout", 0]


@pytest.fixture(scope="module")
def default_run(launch_once):
    job = launch_once.torchrun(2, LESSON_3, cold=True, flags=["--standalone"]).succeeds()
    return job, launch_once.directory / "runs/multigpu_torchrun"


@pytest.fixture(scope="module")
def one_process(launch_once, small):
    launch_once.python(LESSON_1, 2, "--data", small, "--batch_size", 24, *PLAIN).succeeds()
    return launch_once.directory / "runs/single_gpu"


@pytest.mark.quick
def test_the_main_job_learns_and_writes_its_results(default_run):
    job, out = default_run
    rows = metrics(out)
    assert rows[-1]["test_accuracy"] >= 0.8 and rows[-1]["train_loss"] < rows[0]["train_loss"] / 2
    assert [(r["epoch"], r["step"], r["world_size"], r["test_count"]) for r in rows] == [
        (epoch, 5000 // 64 * epoch, 2, 1000) for epoch in range(1, 6)
    ]
    assert all(row["samples_per_s"] > 0 and row["test_loss"] > 0 for row in rows)
    # In a slow epoch only.
    lines = [line for line in job.stdout.splitlines() if not line.startswith("  step")]
    if torch.__version__ < "2.10":  # Its gloo announces every connection, and cannot be silenced.
        lines = [
            line for line in lines if " | " in line or " images of " in line or " classes " in line
        ]
    assert lines[0] == "device cpu | backend gloo | world size 2 | global batch 64"
    assert lines[1] == "5000 + 1000 images of 1x28x28" and lines[2].endswith("Ankle boot 500+100")
    assert len(lines) == 8 and job.output == job.stdout
    assert (snapshot(out)["FORMAT"], snapshot(out)["EPOCHS_RUN"]) == (1, 5)
    assert not any(name.startswith("module.") for name in weights(out))
    assert json.loads((out / "run.json").read_text())["classes"][9] == "Ankle boot"


@pytest.mark.quick
def test_predict_takes_a_directory_and_gives_probabilities(default_run, launch, tmp_path):
    predict = [
        SERIES / "predict.py",
        default_run[1],
        shutil.copytree(SERIES / "sample_data/images", tmp_path / "a/b").parent,
    ]
    (tmp_path / "a/notes.txt").touch()
    expected = {
        f"{tmp_path}/a/b/{name.lower()}.png": name for name in ("Bag", "Sneaker", "Trouser")
    }
    assert (
        dict(line.split("\t") for line in launch.python(*predict).succeeds().stdout.splitlines())
        == expected
    )
    rows = list(
        map(json.loads, launch.python(*predict, "--probabilities").succeeds().stdout.splitlines())
    )
    assert {row["input"]: row["label"] for row in rows} == expected
    for row in rows:
        assert (
            len(shares := row["probabilities"]) == 10
            and max(shares, key=shares.get) == row["label"]
        )
        assert sum(shares.values()) == pytest.approx(1, abs=1e-4)
    launch.python(*predict[:2], default_run[1]).refuses("no images in")


def test_predict_names_each_image_and_draws_them(default_run, launch, tmp_path):
    images = [SERIES / f"sample_data/images/{name}.png" for name in ("trouser", "bag", "sneaker")]
    job = launch.python(
        SERIES / "predict.py", default_run[1], *images, "--picture", "p.png"
    ).succeeds()
    assert job.stdout.splitlines() == ["Trouser", "Bag", "Sneaker"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    launch.python(SERIES / "predict.py", default_run[1], "missing.png").refuses("missing.png")
    launch.python(SERIES / "predict.py", tmp_path, images[0]).refuses("run.json")


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize(
    "lesson", [LESSON_2, LESSON_3, LESSON_4, LESSON_5], ids=lambda path: path.stem
)
@pytest.mark.ci_cases("multigpu-3", "multigpu_torchrun-3", "multinode-3", "multinode_tuned-3")
def test_any_number_of_processes_equals_one(
    lesson, processes, one_process, small, launch, tmp_path
):
    words = [2, "--data", small, "--batch-size", 24 // processes, *PLAIN, "--out", "out"]
    if lesson == LESSON_2:
        launch.python(lesson, *words, "--world_size", processes).succeeds()
    else:
        launch.torchrun(processes, lesson, *words).succeeds()
    assert_close(tmp_path / "out", one_process, 1e-4)
    row, expected = metrics(tmp_path / "out")[-1], metrics(one_process)[-1]
    assert (row["step"], row["test_count"], row["world_size"]) == (50, 101, processes)
    for name in ("test_accuracy", "test_loss", "train_loss"):
        assert row[name] == pytest.approx(expected[name], abs=1e-4)


@pytest.mark.quick
def test_fewer_test_images_than_ranks(launch, tmp_path):
    words = [1, "--data", write_idx(tmp_path / "data", 120, 2), *PLAIN]
    launch.python(LESSON_1, *words, "--batch_size", 24, "--out", "one").succeeds()
    launch.torchrun(3, LESSON_3, *words, "--batch_size", 8, "--out", "three").succeeds()
    (one,), (three,) = metrics(tmp_path / "one"), metrics(tmp_path / "three")
    assert (three["test_count"], three["test_accuracy"]) == (2, one["test_accuracy"])
    assert three["test_loss"] == pytest.approx(one["test_loss"], abs=1e-4)


def test_each_epoch_is_a_new_order_that_drops_only_its_tail():
    from support.data import shuffled_batches

    first, second = (shuffled_batches(103, 10, 0, epoch) for epoch in (1, 2))
    assert len(set(first.flatten().tolist())) == 100 and not first.equal(second)
    assert shuffled_batches(103, 10, 0, 1, start=30).equal(first[3:])


@pytest.mark.quick
def test_copied_alone_two_runs_share_a_host_and_stay_on_loopback(launch, small, tmp_path):
    copy = shutil.copytree(SERIES, tmp_path / "a path with spaces")
    words = ["bash", copy / "run_example.sh", LESSON_3.name, 2, 1, "--data", small]
    pause = {"do": ["pause"], "step": 3, "rank": "all", "times": 2}
    jobs = [launch.command(*words, "--out", f"out {i}", fault=pause) for i in range(2)]
    for job in jobs:
        job.wait_for("fault in process", times=2)
        assert listening_addresses(job.pids()) == {"127.0.0.1"}  # torchrun too.
    (tmp_path / "go").touch()
    for job in jobs:
        job.succeeds()
    assert_close(tmp_path / "out 0", tmp_path / "out 1", 0)


@pytest.mark.parametrize(("processes", "pinned"), [(2, True), (3, False)])
def test_ranks_are_pinned_only_if_each_has_its_own_core(processes, pinned, small, launch):
    cores = sorted(os.sched_getaffinity(0))[:2]
    patch = {"code": f"import os; os.sched_setaffinity(0, {cores})"}
    pause = {"do": ["pause"], "step": 1, "rank": "all", "times": processes}
    job = launch.torchrun(processes, LESSON_3, "--data", small, patch=patch, fault=pause)
    pids = job.wait_for(r"fault in process (\d+)", times=processes)
    found = sorted(sorted(os.sched_getaffinity(int(pid))) for pid in pids)
    assert found == ([cores[:1], cores[-1:]] if pinned else [cores] * processes)


def test_tensorboard_gets_the_scores(launch, small, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    launch.python(LESSON_1, 1, "--data", small, "--out", "out", "--tensorboard").succeeds()
    (point,) = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload().Scalars("test_accuracy")
    assert point.value == pytest.approx(metrics(tmp_path / "out")[0]["test_accuracy"])


@pytest.mark.quick
def test_a_second_run_of_lesson_1_keeps_the_first(launch, small, tmp_path):
    for epochs in (2, 1):
        launch.python(
            LESSON_1, epochs, "--data", small, "--model", "mlp", "--out", "out"
        ).succeeds()
    assert (len(metrics(tmp_path / "out")), len(metrics(tmp_path / "out/previous"))) == (1, 2)


@pytest.mark.quick
def test_lesson_2_fails_when_a_process_is_killed(launch, small):
    fault = {"do": ["SIGKILL"], "rank": 1, "step": 3}
    job = launch.python(LESSON_2, "--data", small, fault=fault)
    job.wait_for("fault")
    job.refuses("process 1", "SIGKILL", seconds=30)
