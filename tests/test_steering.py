"""What a person sees of a long job, and how they steer it."""

import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.jobs import (
    BATCH_UPDATE,
    HOSTED,
    HYBRID,
    LESSON_1,
    LESSON_3,
    LESSON_4,
    LESSON_5,
    RNN,
    SERIES,
)
from harness.results import metrics, snapshot, weights
from harness.tasks import own_task

both_lessons = pytest.mark.parametrize("lesson", [LESSON_4.name, LESSON_5.name])
FAST_CLOCK = "import time; real = time.perf_counter; time.perf_counter = lambda: 10_000 * real()"
# The score is the best after the second epoch, whatever was learned.
PEAK = """
def schedule(args, done):
    globals()["epoch"] = int(done * args.total_epochs) + 1
    return 1.0
def scores(totals, count, scores=scores):
    return scores(totals, count) | {"test_gain": -abs(globals().get("epoch", 0) - 2.1)}
"""


@pytest.mark.parametrize(
    "script",
    [LESSON_1, LESSON_3, LESSON_5, RNN, HYBRID, HOSTED, BATCH_UPDATE],
    ids=lambda p: str(p)[-25:],
)
def test_a_log_and_tensorboard_follow_the_steps(
    script, small, small_text, small_table, launch, tmp_path
):
    words = [1] if script.parent == SERIES else ["--epochs", 1]
    words += [
        "--data",
        {RNN: small_text, HYBRID: small_table}.get(script, small),
        "--tensorboard",
        "--out",
        "out",
    ]
    job = launch.torchrun(
        1 + (script != LESSON_1), script, *words, patch={"code": FAST_CLOCK}
    ).succeeds()
    assert re.search(
        r"step \d+, .* \| loss [\d.]+ \| lr [\d.e-]+ \| [\d,]+ samples/s \| .* left", job.stdout
    )
    board = EventAccumulator(str(tmp_path / "out/tensorboard/steps")).Reload()
    steps = [event.step for event in board.Scalars("step/loss")]
    assert steps == list(range(1, metrics(tmp_path / "out")[0]["step"] + 1))
    assert {"step/learning_rate", "step/samples_per_s", "step/seconds_left"} < set(
        board.Tags()["scalars"]
    )


@both_lessons
def test_a_loss_that_is_not_finite_stops_the_job_there(lesson, launch, tmp_path):
    folder = own_task(tmp_path, "losses = lambda *a, each=losses: each(*a) * torch.nan")
    job = launch.torchrun(2, folder / lesson, fault={"do": ["raise"], "step": 4}).refuses(
        "no longer finite"
    )
    assert "fault in" not in job.stdout


@both_lessons
@pytest.mark.ci_cases("multinode.py")
def test_the_best_epoch_and_patience_survive_a_resume(lesson, launch, tmp_path):
    script, out = own_task(tmp_path, PEAK) / lesson, tmp_path / "out"
    words = [script, 9, "--best", "gain:max", "--patience", 2, "--out", out]
    launch.torchrun(2, *words, fault={"do": ["SIGKILL"], "step": 3 * 37 + 5}).fails()
    for _ in range(2):
        assert (
            "best at epoch 2" in launch.torchrun(2, *words).succeeds().stdout
            and len(metrics(out)) == 4
        )
    launch.torchrun(2, script, 2, "--out", "two").succeeds()
    torch.testing.assert_close(
        torch.load(out / "best.pt"), weights(tmp_path / "two"), atol=0, rtol=0
    )
    launch.torchrun(2, *words, "--patience", 3).succeeds()
    assert len(metrics(out)) == 5
    launch.torchrun(2, script, "--best", "gain").refuses("test_gain:min or test_gain:max")
    launch.torchrun(2, script, "--best", "f1").refuses("Choose from test_loss")


def test_prediction_from_the_best_epoch_and_from_a_stopped_run(small, launch, tmp_path):
    words = ["--data", small, "--best", "accuracy", "--out", "out"]
    launch.torchrun(2, LESSON_4, *words, fault={"do": ["SIGTERM"], "step": 15}).fails()
    image = SERIES / "sample_data/images/bag.png"
    best, newest = (
        launch.python(SERIES / "predict.py", run, image, "--probabilities").succeeds()
        for run in ("out/best.pt", "out")
    )
    assert f"from step {snapshot(tmp_path / 'out')['STEP']}" in newest.output
    assert (
        best.stdout.count("\n") == newest.stdout.count("\n") == 1 and best.stdout != newest.stdout
    )


def test_a_long_history_is_neither_rewritten_nor_lost(launch, tmp_path):
    watch = (
        "import os; real = os.replace; os.replace = lambda *paths: (print('renamed', paths[1]), "
        "real(*paths))"
    )
    words = [own_task(tmp_path) / LESSON_4.name, "--batch_size", 600, "--out", "out"]
    job = launch.torchrun(1, *words, 230, patch={"code": watch}).succeeds()
    assert job.stdout.count("renamed out/metrics.jsonl") == 1
    before = metrics(tmp_path / "out")
    (tmp_path / "out/metrics.jsonl").unlink()
    launch.torchrun(1, *words, 231).succeeds()
    assert metrics(tmp_path / "out")[:-1] == before and len(before) == 230
