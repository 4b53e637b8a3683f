"""Each recipe equals one process, survives a kill, and passes the checker until it is broken."""

import os
import re
import signal

import pytest
import torch
from PIL import Image

from harness.checker import check, with_status
from harness.jobs import CONTRASTIVE, GAN, PLATEAU, RECIPES, STREAM
from harness.results import assert_close, contents, metrics, snapshot, weights
from harness.tasks import copy_of

each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
# What each README section says to break, and the check that then finds it.
BREAKS = {
    STREAM: ("basics.share(args.global_batch_size, dist.get_rank())\n    edges", "samples"),
    CONTRASTIVE: ("dist.all_reduce(gradient)", "one_process"),
    GAN: ("discriminator(both)", "replicas"),
    PLATEAU: ("dist.all_reduce(totals)", "replicas"),
}
BROKEN = {
    STREAM: "basics.share(args.global_batch_size, 0)\n    edges",
    CONTRASTIVE: "pass",
    GAN: "discriminator.module(both)",
    PLATEAU: "pass",
}
CHECKED = ["--eval_every", 4, "--out", "{out}"]


def assert_same_scores(out, reference, within):
    for ours, theirs in zip(metrics(out), metrics(reference), strict=True):
        assert ours | {"world_size": 0} == pytest.approx(theirs | {"world_size": 0}, abs=within)


@each_recipe
@pytest.mark.ci_cases("contrastive", "gan", "plateau")
def test_three_ranks_equal_one_process_and_resume_at_two(recipe, launch, tmp_path):
    # 100 gives the ranks unequal shares, and makes an epoch of 50 steps.
    words = ["--optimizer", "sgd", "--global_batch_size", 100, "--eval_every", 20, "--steps"]
    launch.torchrun(1, recipe, *words, 60, "--out", "one").succeeds()
    launch.torchrun(3, recipe, *words, 40, "--out", "out").succeeds()
    launch.torchrun(2, recipe, *words, 60, "--out", "out", "--workers", 1).succeeds()
    assert_close(tmp_path / "out", tmp_path / "one", 1e-4)
    assert_same_scores(tmp_path / "out", tmp_path / "one", 2e-3)
    assert [row["world_size"] for row in metrics(tmp_path / "out")] == [3, 3, 2]


@each_recipe
@pytest.mark.ci_cases("gan")
def test_kills_give_the_same_bits(recipe, launch, tmp_path):
    words = [3, recipe, "--steps", 60, "--eval_every", 10, "--out"]
    launch.torchrun(*words, "unbroken").succeeds()
    launch.torchrun(*words, "out", fault={"do": ["SIGKILL"], "save": 2}).fails()
    assert snapshot(tmp_path / "out")["STEP"] == 10
    launch.torchrun(*words, "out", fault={"do": ["SIGKILL"], "rank": 1, "step": 25}).fails()
    assert "Resuming" in launch.torchrun(*words, "out").succeeds().stdout
    assert_close(tmp_path / "out", tmp_path / "unbroken", 0)
    assert metrics(tmp_path / "out") == metrics(tmp_path / "unbroken")


# The file `hold` keeps every rank in its evaluation.
HELD = """
import datetime, os, torch
def eval(module):
    if os.path.exists("hold"):
        os.write(1, f"held {os.getpid()}\\n".encode())
        torch.distributed.HashStore().wait(["never"], datetime.timedelta(seconds=170))
    return module.train(False)
torch.nn.Module.eval = eval
"""


@each_recipe
@pytest.mark.ci_cases("stream", "plateau")
def test_a_signal_loses_no_step(recipe, launch, tmp_path):
    words = [2, recipe, "--steps", 30, "--eval_every", 10, "--workers", 1, "--out"]
    launch.torchrun(*words, "unbroken").succeeds()
    job = launch.torchrun(*words, "out", fault={"do": ["pause"], "step": 5})
    job.wait_for("fault")
    launch.torchrun(*words, "out").refuses("another job is writing")
    job.signal_workers("SIGHUP")  # Loader workers too.
    (tmp_path / "go").touch()
    assert re.search(r"exitcode *: 75", job.fails().output)
    assert 0 < snapshot(tmp_path / "out")["STEP"] == int(job.wait_for(r"saved at step (\d)\.")[0])

    if recipe != GAN:  # Its average is never in training mode.
        (tmp_path / "hold").touch()
        job = launch.torchrun(*words, "out", patch={"code": HELD})
        os.kill(int(job.wait_for(r"held (\d+)", times=2)[0]), signal.SIGTERM)
        assert "saved at step 10." in job.fails(20).stdout
    launch.torchrun(*words, "out").succeeds()
    assert_close(tmp_path / "out", tmp_path / "unbroken", 0)
    assert metrics(tmp_path / "out") == metrics(tmp_path / "unbroken")


@pytest.mark.exhaustive
def test_torchrun_restarts_a_recipe(launch, tmp_path):
    words = [2, PLATEAU, "--steps", 30, "--eval_every", 10, "--out", "out"]
    job = launch.restarting(1, *words, fault={"do": ["SIGKILL"], "rank": 1, "step": 15})
    assert "step 10." in job.succeeds().stdout
    assert [row["step"] for row in metrics(tmp_path / "out")] == [10, 20, 30]


@each_recipe
@pytest.mark.ci_cases("gan")
def test_the_checker_finds_nothing(recipe, launch):
    job, report = check(launch, recipe, *CHECKED)
    assert job.status == 0
    assert with_status(report, "ok") > {"learning", "replicas", "one_process", "saving", "resume"}


@each_recipe
@pytest.mark.exhaustive
def test_the_checker_finds_what_the_readme_breaks(recipe, launch, tmp_path):
    script = copy_of(recipe, tmp_path)
    right, finding = BREAKS[recipe]
    assert recipe.read_text().count(right) == 1
    script.write_text(recipe.read_text().replace(right, BROKEN[recipe]))
    words = ["--eval_every", 1, "--patience", 99] if recipe == PLATEAU else []
    _, report = check(launch, script, *CHECKED, *words)
    assert finding in with_status(report, "fault")


def test_plateau_decisions_survive_a_resume(launch, tmp_path):
    words = [2, PLATEAU, "--lr", 0.03, "--eval_every", 4, "--patience", 4, "--out"]
    assert "Stopping" in launch.torchrun(*words, "unbroken").succeeds().stdout
    rows = metrics(tmp_path / "unbroken")
    best = min(rows, key=lambda row: row["test_loss"])
    assert rows[-1]["step"] == best["step"] + 16 and rows[-1]["lr"] < 0.03

    # To the best step; on to just after one bad score; to the stop; and past it.
    launch.torchrun(*words, "out", "--steps", best["step"]).succeeds()
    at_its_best = weights(tmp_path / "out")
    launch.torchrun(*words, "out", "--steps", best["step"] + 5).succeeds()
    for _ in range(2):
        assert "Stopping" in launch.torchrun(*words, "out").succeeds().stdout
        assert_close(tmp_path / "out", tmp_path / "unbroken", 0)
    for out in ("out", "unbroken"):
        kept = torch.load(tmp_path / out / "best.pt", weights_only=True)
        torch.testing.assert_close(kept, at_its_best, atol=0, rtol=0)


def test_the_gan_exports_and_draws_the_average(launch, tmp_path):
    words = [2, GAN, "--average_steps", 4, "--out", "out", "--steps"]
    launch.torchrun(*words, 3).succeeds()
    before = weights(tmp_path / "out")
    launch.torchrun(*words, 4).succeeds()
    newest = snapshot(tmp_path / "out")["MODEL_STATE"]
    assert_close(tmp_path / "out", {n: before[n].lerp(newest[n], 0.25) for n in newest}, 1e-7)
    assert Image.open(tmp_path / "out/samples.png").size == (242, 242)


@pytest.mark.exhaustive
def test_a_score_from_numpy_resumes(launch, tmp_path):
    script = copy_of(GAN, tmp_path)
    script.write_text(GAN.read_text().replace("+ spread).item()", "+ spread).numpy()[()]"))
    for steps in (1, 2):
        launch.torchrun(1, script, "--steps", steps, "--out", "out").succeeds()
    assert [row["step"] for row in metrics(tmp_path / "out")] == [1, 2]


def test_mistakes_get_one_line_and_leave_results_alone(launch, tmp_path):
    words = [2, PLATEAU, "--out", "out", "--steps"]
    launch.torchrun(*words, 2).succeeds()
    before = contents(tmp_path / "out")
    launch.torchrun(*words, 4, "--lr", 0.5).refuses("--lr was 0.005, not 0.5")
    launch.torchrun(2, GAN, "--out", "out").refuses("plateau.py, not gan.py")
    launch.torchrun(*words, 0).refuses("--steps", "above 0")
    launch.torchrun(*words, 4, "--device", "cuda").refuses("--device cuda")
    launch.python(PLATEAU).refuses("torchrun")
    assert contents(tmp_path / "out") == before

    (tmp_path / "out/snapshot.pt").write_bytes(before["snapshot.pt"][:999])
    launch.torchrun(*words, 4).refuses("snapshot.pt is damaged")
    (tmp_path / "out/snapshot.pt").unlink()
    launch.torchrun(*words, 4).refuses("checkpoint.pt is in the way")
    launch.torchrun(2, PLATEAU, "--global_batch_size", 1).refuses("from 2 to 5000")
    launch.torchrun(2, PLATEAU, "--optimizer", "sgd", "--lr", 1e30).refuses("no longer finite")
    assert not (tmp_path / "runs/plateau/snapshot.pt").exists()
