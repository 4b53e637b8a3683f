"""A run whose loss explodes says so, keeps its last good snapshot, and gives advice that works."""

import re
import shutil
from argparse import Namespace

import pytest
import torch

from harness.jobs import (
    ALL_TO_ALL,
    BATCH_UPDATE,
    FSDP,
    HOSTED,
    HYBRID,
    LESSON_1,
    LESSON_3,
    LESSON_4,
    LOCAL_SGD,
    RNN,
)
from harness.llamas import assert_same_model
from harness.results import assert_close, assert_same_run, metrics, snapshot, weights
from support.reporting import Divergence

WARNING = "note: this run is far worse than it was"


def follow_the_advice(job, directory):
    good, newest = re.findall(r"first copy (\S+) over (\S+)\.", job.output)[-1]
    shutil.copyfile(directory / good, directory / newest)


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(LESSON_3, marks=pytest.mark.quick),
        LOCAL_SGD,
        RNN,
        HYBRID,
        ALL_TO_ALL,
        BATCH_UPDATE,
        HOSTED,
    ],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
@pytest.mark.ci_cases("ddp_rpc/all_to_all.py", "rnn_rpc/main.py")
def test_a_resume_at_a_huge_rate(script, small, small_text, small_table, launch, tmp_path):
    table = [small_table, "--table_rows", 2048]
    data = {RNN: [small_text, "--hidden_size", 16], HYBRID: table, ALL_TO_ALL: table}
    words = ["--data", *data.get(script, [small, "--model", "mlp"]), "--dropout", 0]

    def run(epochs, *more, out="out"):
        length = [epochs] if script == LESSON_3 else ["--epochs", epochs]
        return launch.torchrun(2, script, *length, *words, *more, "--out", out).succeeds()

    assert WARNING not in run(2).stdout
    good = weights(tmp_path / "out")
    for epochs in (4, 5):  # The second launch starts from a snapshot that has diverged.
        job = run(epochs, "--lr", 30)
        assert job.stdout.splitlines()[-1].startswith(WARNING)
        torch.testing.assert_close(
            torch.load(tmp_path / "out/snapshot.good.pt")["MODEL_STATE"], good, atol=0, rtol=0
        )
    follow_the_advice(job, tmp_path)
    assert WARNING not in run(3).stdout
    run(3, out="unbroken")
    assert_close(tmp_path / "out", tmp_path / "unbroken", 0)
    assert [row["epoch"] for row in metrics(tmp_path / "out")] == [1, 2, 3]


def test_local_sgd_saves_an_outer_step_before_it_finds_the_loss_infinite(small, launch, tmp_path):
    words = [2, LOCAL_SGD, "--data", small, "--model", "mlp", "--sync_every", 100, "--epochs"]
    launch.torchrun(*words, 1, "--out", "out").succeeds()
    job = launch.torchrun(*words, 2, "--out", "out", "--outer_lr", 1e30).refuses(
        "not finite", "--outer_lr"
    )
    # No rate can help.
    launch.torchrun(*words, 2, "--out", "out", "--lr", 1e-9).refuses("not finite")
    follow_the_advice(job, tmp_path)
    launch.torchrun(*words, 2, "--out", "out").succeeds()
    launch.torchrun(*words, 2, "--out", "unbroken").succeeds()
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")
    launch.torchrun(*words, 1, "--out", "new", "--outer_lr", 1e30).refuses(
        "not finite", "start afresh"
    )


def test_a_job_that_was_stopped_in_its_first_epoch(small, launch, tmp_path):
    words = [
        2,
        LESSON_4,
        2,
        "--data",
        small,
        "--model",
        "mlp",
        "--batch_size",
        8,
        "--save_every_steps",
        5,
    ]
    launch.torchrun(*words, "--out", "out", fault={"do": ["SIGTERM"], "step": 20}).fails()
    stopped = snapshot(tmp_path / "out")["STEP"]
    assert WARNING in launch.torchrun(*words, "--out", "out", "--lr", 30).succeeds().stdout
    assert torch.load(tmp_path / "out/snapshot.good.pt")["STEP"] == stopped


def test_a_fresh_run_that_explodes_at_once(small, launch):
    job = launch.python(LESSON_1, 1, "--data", small, "--model", "mlp", "--lr", 30).succeeds()
    assert job.stdout.count(WARNING) == 1 and "snapshot" not in job.stdout


@pytest.mark.parametrize("eval_every", [3, 100], ids=["evaluated", "stopped before any evaluation"])
@pytest.mark.ci_cases("evaluated")
def test_the_language_model_series(eval_every, llama_job, launch, tmp_path):
    words = [
        2,
        FSDP,
        *llama_job(),
        "--save_every_steps",
        1,
        "--eval_every",
        eval_every,
        "--steps",
        8,
    ]
    launch.torchrun(*words, "--out", "out", fault={"do": ["SIGTERM"], "step": 4}).fails()
    good = max((tmp_path / "out/snapshots").glob("step-*"))
    for steps in (12, 16):
        job = launch.torchrun(*words, "--out", "out", "--lr", 30, "--steps", steps).succeeds()
        assert (
            job.stdout.count(WARNING) >= 1
            and f"To resume from out/snapshots/{good.name}," in job.stdout
        )
    later = set(good.parent.iterdir()) - {good}
    assert {path.name for path in later} == {"step-15", "step-16"}
    for path in later:
        shutil.rmtree(path)
    for out in ("out", "unbroken"):
        assert WARNING not in launch.torchrun(*words, "--out", out).succeeds().stdout
    assert_same_model(tmp_path / "out", tmp_path / "unbroken", 0)


@pytest.mark.parametrize(
    ("losses", "good_step"),
    [
        pytest.param([1.0, 0.5, 0.9, 0.4], 4, id="noise"),
        pytest.param([1.0, 0.001, 0.01], 3, id="noise near zero"),
        pytest.param([-1.0, -3.0, -2.5], 3, id="negative losses"),
        pytest.param([-1.0, -3.0, 5.0], 2, id="negative losses that explode"),
        pytest.param([1.0, 0.5, 0.9, 1.6], 3, id="a gradual rise"),
        pytest.param([1.5, 900.0, 2.3, 2.3], 1, id="a collapse to guessing"),
        pytest.param([1.0, 900.0, 2.3, 0.9], 4, id="a recovery"),
        pytest.param([900.0, 2.29, 2.29], 0, id="never good"),
    ],
)
def test_what_counts_as_far_worse(losses, good_step):
    divergence = Divergence(Namespace())
    divergence.first_loss = 2.3
    divergence.follow(
        [{"step": n, "train_loss": x, "test_loss": x} for n, x in enumerate(losses, 1)]
    )
    assert (divergence.good_step, bool(divergence.problem)) == (good_step, good_step < len(losses))
