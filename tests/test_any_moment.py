"""A signal, an error or a kill costs no finished work, at whatever moment it comes."""

import contextlib
import os
import random
import re
import signal
import time
from pathlib import Path

import pytest

from harness.jobs import (
    ALL_TO_ALL,
    HYBRID,
    LESSON_1,
    LESSON_2,
    LESSON_3,
    LESSON_4,
    LESSON_5,
    LOCAL_SGD,
    RNN,
    until,
)
from harness.results import assert_close, assert_same_run, metrics, snapshot
from harness.tasks import own_task

both_lessons = pytest.mark.parametrize("lesson", [LESSON_4.name, LESSON_5.name])
# A file called hold-NAME keeps a rank in that function, in one long call that runs no signal
# handler. `totals` is also tried before training, and is held only after.
HELD = """
import datetime, os
from torch.optim.optimizer import register_optimizer_step_post_hook
steps = []
register_optimizer_step_post_hook(lambda *_: steps.append(1))
def held(function, after_steps):
    def call(*words):
        if len(steps) >= after_steps and os.path.exists(f"hold-{function.__name__}"):
            os.write(1, f"held {os.getpid()}\\n".encode())
            torch.distributed.HashStore().wait(["never"], datetime.timedelta(seconds=170))
        return function(*words)
    return call
load_data, totals = held(load_data, 0), held(totals, 1)
"""
LONG_EVALUATIONS = """
import os, time
from torch.optim.optimizer import register_optimizer_step_post_hook
line = f"step on rank {os.environ['RANK']}\\n".encode()
register_optimizer_step_post_hook(lambda *_: os.write(1, line))
def load_data(args, load=load_data):
    time.sleep(0.2)
    return load(args)
def totals(model, batch, totals=totals):
    time.sleep(0.05)
    return totals(model, batch)
def build_model(args, facts):
    hidden = [nn.Linear(6, 512), nn.Tanh(), nn.Dropout()]
    return nn.Sequential(*hidden, nn.Linear(512, 512), nn.Linear(512, 2))
"""
# The disk is slow, and rank 1, which writes nothing, fails as soon as it is to score a trained
# model.
LATE_BUG = """
import os, time, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
steps = []
register_optimizer_step_post_hook(lambda *_: steps.append(1))
def eval(module):
    assert not (steps and torch.distributed.get_rank() == 1), "a late bug"
    return module.train(False)
torch.nn.Module.eval, os.fsync = eval, lambda _: time.sleep(0.5)
"""


@pytest.fixture(scope="module")
def unbroken(launch_once):
    """Two epochs of 37 steps."""
    launch_once.torchrun(
        2, own_task(launch_once.directory) / LESSON_4.name, 2, "--out", "out"
    ).succeeds()
    return launch_once.directory / "out"


@pytest.mark.quick
@both_lessons
@pytest.mark.parametrize(("place", "name"), [("totals", "SIGTERM"), ("load_data", "SIGUSR1")])
def test_a_signal_outside_training(lesson, place, name, unbroken, launch, tmp_path):
    words = [own_task(tmp_path, HELD) / lesson, 2, 2, "--out", "out"]
    (hold := tmp_path / f"hold-{place}").touch()
    job = launch.torchrun(2, *words)
    os.kill(int(job.wait_for(r"held (\d+)", times=2)[0]), getattr(signal, name))
    assert re.search(r"exitcode *: 75", job.fails(20).output) and not job.errors
    if place == "totals":
        assert "saved at step 37." in job.stdout and snapshot(tmp_path / "out")["STEP"] == 37
    hold.unlink()
    launch.torchrun(2, *words).succeeds()
    assert_same_run(tmp_path / "out", unbroken)


@pytest.mark.parametrize("lesson", [LESSON_3.name, LESSON_4.name, LESSON_5.name])
@pytest.mark.ci_cases("multigpu_torchrun.py", "multinode.py")
def test_an_error_in_evaluation_costs_no_training(lesson, unbroken, launch, tmp_path):
    words = [own_task(tmp_path) / lesson, 2, "--out", "out"]
    assert "a late bug" in launch.torchrun(2, *words, patch={"code": LATE_BUG}).fails().output
    assert snapshot(tmp_path / "out")["STEP"] == 37
    launch.torchrun(2, *words).succeeds()
    # Lesson 3 adds up its training loss in another order.
    assert_close(tmp_path / "out", unbroken, 0)
    assert [row["test_loss"] for row in metrics(tmp_path / "out")] == [
        row["test_loss"] for row in metrics(unbroken)
    ]


@pytest.mark.parametrize("script", [ALL_TO_ALL, LOCAL_SGD, LESSON_2], ids=lambda path: path.name)
@pytest.mark.ci_cases("all_to_all.py", "local_sgd.py")
def test_an_error_on_another_rank_does_not_cut_a_save_short(
    script, small, small_table, launch, tmp_path
):
    data = [small_table, "--table_rows", 2048] if script == ALL_TO_ALL else [small]
    words, bug = [script, "--data", *data, "--out", "out"], {"code": LATE_BUG}
    if script == LESSON_2:
        job, saved = launch.python(*words, "--world_size", 2, patch=bug), "checkpoint.pt"
    else:
        job, saved = launch.torchrun(2, *words, patch=bug), "snapshot.pt"
    assert "a late bug" in job.fails().output and (tmp_path / "out" / saved).exists()


@pytest.mark.parametrize("lesson", [LESSON_1.name, LESSON_3.name, LESSON_5.name])
def test_a_bug_in_the_score_shows_before_training(lesson, launch, tmp_path):
    folder = own_task(tmp_path, "scores = lambda totals, count: totals['misspelt']")
    job = launch.torchrun(1, folder / lesson, fault={"do": ["raise"], "step": 1}).fails()
    assert "KeyError: 'misspelt'" in job.output and "fault in" not in job.stdout


@pytest.mark.parametrize("script", [RNN, HYBRID], ids=lambda path: path.parent.name)
def test_an_rpc_job_finishes_an_evaluation_that_failed(
    script, small_text, small_table, launch, tmp_path
):
    words = {RNN: [small_text, "--hidden_size", 16], HYBRID: [small_table, "--table_rows", 2048]}[
        script
    ]
    words = [script, "--epochs", 2, "--data", *words, "--out", "out"]
    launch.torchrun(2, *words, "--out", "unbroken").succeeds()
    launch.torchrun(2, *words, patch={"code": "import torch; torch.nn.Module.eval = None"}).fails()
    assert snapshot(tmp_path / "out")["STEP"] == metrics(tmp_path / "unbroken")[0]["step"]
    launch.torchrun(2, *words).succeeds()
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


def ranks_in_main(job):
    """The workers that handle SIGUSR1 already, which is the first thing that main sets up."""
    found = []
    for pid in job.pids():
        with contextlib.suppress(OSError):
            status = dict(
                line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
            )
            if (
                int(status["PPid"]) == job.pid
                and int(status["SigCgt"], 16) >> (signal.SIGUSR1 - 1) & 1
            ):
                found.append(pid)
    return found


@pytest.mark.slow
def test_fifty_kills_and_fifty_signals_at_random_moments(launch, tmp_path):
    script = own_task(tmp_path, LONG_EVALUATIONS) / LESSON_4.name
    words = ["--lr", 0.01, "--workers", 1, "--save_every_steps", 3, "--out", "out"]
    chance, out, step, places = random.Random(0), tmp_path / "out", 0, []
    for blow in chance.sample(["kill", "signal"], counts=[50, 50], k=100):
        (out / ".snapshot.pt.tmp").unlink(missing_ok=True)
        job = launch.torchrun(3, script, 10_000, *words)  # More epochs than any machine reaches.
        if blow == "signal" or chance.random() < 0.9:
            until(lambda job=job: len(ranks_in_main(job)) == 3, "the start of main")
        if chance.random() < 0.7:
            job.wait_for("step on rank 0|epoch ")
        time.sleep(chance.uniform(0, 1))  # The random moment itself, not a wait for something.
        if blow == "kill":
            pids, deadline = job.pids(), time.monotonic() + 30
            if chance.random() < 0.4:
                while not (out / ".snapshot.pt.tmp").exists():
                    assert time.monotonic() < deadline
        else:  # One rank, or like a scheduler every process but torchrun.
            pids = chance.choice(
                [chance.sample(ranks_in_main(job), 1), set(job.pids()) - {job.pid}]
            )
        name = "SIGKILL" if blow == "kill" else chance.choice(["SIGTERM", "SIGINT", "SIGUSR1"])
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, getattr(signal, name))
        job.kill() if blow == "kill" else job.fails(30)
        saved = snapshot(out) if (out / "snapshot.pt").exists() else {"STEP": 0, "TRAINED": False}
        trained = job.stdout.count("step on rank 0")
        assert step <= saved["STEP"]
        if blow == "signal":
            assert saved["STEP"] == step + trained and re.search(r"exitcode *: 75", job.output), job
        where = (
            "a save"
            if (out / ".snapshot.pt.tmp").exists()
            else "training"
            if trained
            else "start-up"
        )
        places.append(f"{blow} in {'an evaluation' if saved['TRAINED'] and trained else where}")
        step = saved["STEP"]
    print(f"By step {step}:", {place: places.count(place) for place in sorted(places)})
    assert all(
        places.count(f"signal in {where}") >= 3
        for where in ("start-up", "training", "an evaluation")
    )
    assert places.count("kill in a save") >= 3
    epochs = saved["EPOCHS_RUN"] + 2
    launch.torchrun(3, script, epochs, *words).succeeds()
    launch.torchrun(3, script, epochs, *words, "--out", "unbroken").succeeds(600)
    assert_same_run(out, tmp_path / "unbroken")
