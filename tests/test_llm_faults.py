"""The language-model lessons survive a kill, a signal or a damaged snapshot, and never hang."""

import json
import random
import re
import shutil
import signal
import time

import pytest

from harness.jobs import ALONE, FSDP, PIPELINE, ROOT, all_succeed, listening_addresses, with_value
from harness.llamas import assert_same_model, at_fsync, exported, write_examples
from harness.results import metrics


def snapshots(out):
    return sorted(int(path.name[5:]) for path in out.glob("snapshots/step-*"))


def everything_in(out):
    return {
        path: path.read_bytes()
        for path in out.rglob("*")
        if path.is_file() and "tokens" not in path.parts
    }


@pytest.fixture
def words(llama_job):
    return [*llama_job(), "--save_every_steps", 2, "--out", "out"]


@pytest.fixture(scope="module")
def unbroken(launch_once, llama_job):
    launch_once.torchrun(2, FSDP, *llama_job(), "--save_every_steps", 2, "--out", "out").succeeds()
    return launch_once.directory / "out"


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "out")


def test_a_finished_job_is_left_alone_or_extended(finished, words, launch):
    before = everything_in(finished)
    assert snapshots(finished) == [4, 6] and [row["step"] for row in metrics(finished)] == [3, 6]
    assert "Nothing to train" in launch.torchrun(2, FSDP, *words).succeeds().stdout
    launch.torchrun(2, FSDP, *words, "--seed", 1).refuses("--seed 0, not 1")
    other_data = with_value(words, "--data", write_examples(finished.with_name("b.jsonl"), 99))
    launch.torchrun(2, FSDP, *other_data).refuses("other data")
    assert everything_in(finished) == before
    launch.python(ALONE, *other_data, "--steps", 8, "--allow_changed_data").succeeds()
    assert [row["step"] for row in metrics(finished)] == [3, 6, 8] and (
        finished / "previous/model"
    ).is_dir()


def test_a_fresh_run_keeps_the_results_that_it_finds(finished, unbroken, words, launch):
    shutil.rmtree(finished / "snapshots")
    launch.torchrun(2, FSDP, *words, "--seed", 1).succeeds()
    assert_same_model(finished / "previous", unbroken, 0)
    assert not exported(finished)["model.norm.weight"].equal(
        exported(unbroken)["model.norm.weight"]
    )


@pytest.mark.parametrize(
    "file", ["step-4.tmp/__1", "step-4.tmp/.progress", "model.tmp/model-00002"]
)
def test_a_kill_while_writing(file, unbroken, words, launch, tmp_path):
    launch.torchrun(
        2, FSDP, *words, patch=at_fsync(file, "os.kill(os.getpid(), signal.SIGKILL)")
    ).fails(30)
    assert (
        snapshots(out := tmp_path / "out") == ([2] if "step" in file else [4, 6])
        and not (out / "model").exists()
    )
    launch.torchrun(2, FSDP, *words).succeeds()
    assert_same_model(out, unbroken, 0)
    assert not list(out.rglob("*.tmp"))


def test_a_full_disk_in_the_background_is_one_line(words, launch, tmp_path):
    full = at_fsync("step-4.tmp/__1", "raise OSError(28, 'No space left on device')")
    launch.torchrun(2, FSDP, *words, patch=full).refuses("cannot write", "No space left")
    assert snapshots(tmp_path / "out") == [2]


def test_training_goes_on_during_a_save(words, launch, tmp_path):
    wait = "[__import__('time').sleep(0.05) for _ in range(2000) if not os.path.exists('go')]"
    job = launch.torchrun(2, FSDP, *words, patch=at_fsync("step-2.tmp", wait), cold=True)
    job.wait_for(r"step 3 \| train loss")
    assert snapshots(tmp_path / "out") == [] and listening_addresses(
        set(job.pids()) - {job.pid}
    ) == {"127.0.0.1"}
    (tmp_path / "go").touch()
    job.succeeds()


@pytest.mark.quick
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGHUP"])
def test_a_signal_in_an_evaluation(name, unbroken, words, launch, tmp_path):
    code = f"""
import os, sys, torch
def cat(*a, real=torch.cat, **k):
    if sys._getframe(1).f_code.co_name == "evaluate" and os.environ["RANK"] == "1":
        os.kill(os.getpid(), {getattr(signal, name):d})
    return real(*a, **k)
torch.cat = cat
"""
    job = launch.torchrun(2, FSDP, *words, patch={"code": code}).fails(60)
    assert f"{name} and saved at step 3" in job.stdout and re.search(r"exitcode *: 75", job.output)
    assert metrics(tmp_path / "out") == []
    launch.torchrun(2, FSDP, *words).succeeds()
    assert_same_model(tmp_path / "out", unbroken, 0)


@pytest.mark.quick
def test_a_damaged_snapshot_gives_way_to_the_one_before(finished, unbroken, words, launch):
    def flip_a_bit(step):
        content = bytearray((path := finished / f"snapshots/step-{step}/__1_0.distcp").read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    flip_a_bit(6)
    shutil.rmtree(finished / "model")
    assert "step-6 is damaged" in launch.torchrun(2, FSDP, *words).succeeds().stdout
    assert_same_model(finished, unbroken, 0)
    flip_a_bit(6)
    (finished / "snapshots/step-4/__0_0.distcp").unlink()
    launch.torchrun(2, FSDP, *words).refuses("every snapshot", "damaged")
    assert snapshots(finished) == [4, 6] and list(finished.glob("snapshots/damaged-step-6*"))


@pytest.mark.parametrize("lost", ["__1_0.distcp*", "progress.json*", ".metadata*"])
def test_a_partial_copy_gives_way_to_the_one_before(lost, finished, unbroken, words, launch):
    files = list((finished / "snapshots/step-6").glob(lost))
    assert len(files) == 2  # With its checksum.
    for path in files:
        path.unlink()
    job = launch.torchrun(2, FSDP, *words).succeeds()
    assert "step-6 is damaged" in job.stdout and "Resuming from out/snapshots/step-4" in job.stdout
    assert_same_model(finished, unbroken, 0)


def test_a_shard_of_another_step_is_damage(finished, unbroken, words, launch):
    shutil.copy(finished / "snapshots/step-4/__0_0.distcp", finished / "snapshots/step-6")
    assert "step-6 is damaged" in launch.torchrun(2, FSDP, *words).succeeds().stdout
    assert_same_model(finished, unbroken, 0)


def test_a_loss_that_is_not_finite_is_never_saved(words, launch, tmp_path):
    launch.torchrun(2, FSDP, *words, "--lr", 1e38, "--optimizer", "sgd", "--clip", 0).refuses(
        "no longer finite"
    )
    assert snapshots(tmp_path / "out") == []


@pytest.mark.parametrize(("script", "rank"), [(FSDP, 1), (PIPELINE, 0), (PIPELINE, 1)])
@pytest.mark.parametrize("blow", ["SIGKILL", "SIGSTOP"])
@pytest.mark.ci_cases("SIGKILL-script0-1", "SIGKILL-script2-1", "SIGSTOP-script1-0")
def test_a_dead_or_frozen_rank_on_another_node(script, rank, blow, words, launch):
    jobs = launch.nodes(
        [1, 1], script, *words, "--timeout", 10, fault={"do": [blow], "rank": rank, "step": 1}
    )
    jobs[rank].wait_for("fault in")
    jobs[1 - rank].loses_a_peer(frozen=blow == "SIGSTOP", seconds=30 if blow == "SIGKILL" else 55)


@pytest.mark.exhaustive
def test_two_hosts_need_a_shared_directory(hosts, unbroken, words, launch, tmp_path):
    for job in launch.nodes([1, 1], FSDP, *words, hosts=hosts):
        job.refuses("do not see the same directory", "share")
    all_succeed(launch.nodes([1, 1], FSDP, *words, "--out", tmp_path / "shared", hosts=hosts))
    assert_same_model(tmp_path / "shared", unbroken, 0)


def test_a_snapshot_of_format_1_opens(launch, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/llm-format-1", tmp_path, dirs_exist_ok=True)
    flags = json.loads((tmp_path / "flags.json").read_text())
    job = launch.torchrun(3, FSDP, *flags, "--out", "out").succeeds()
    assert "its data could not be compared" in job.stdout
    expected = json.loads((tmp_path / "last_row.json").read_text())
    assert metrics(tmp_path / "out")[-1]["test_loss"] == pytest.approx(
        expected["test_loss"], abs=1e-5
    )


@pytest.mark.slow
def test_twenty_kills_at_random_moments(words, launch, tmp_path):
    words = [*words, "--steps", 150, "--eval_every", 5, "--save_every_steps", 1, "--log_every", 1]
    chance, out, step, in_a_save = random.Random(0), tmp_path / "out", 0, 0
    for _ in range(20):
        job = launch.torchrun(3, FSDP, *words)
        job.wait_for(r"  step \d+ of")
        began, steps = time.monotonic(), chance.randint(1, 4)
        job.wait_for(r"  step \d+ of", times=1 + steps)
        # Any moment of a step, at any speed.
        time.sleep(chance.random() * (time.monotonic() - began) / steps)
        job.kill()
        assert "damaged" not in job.stdout and (not step or f"step-{step}:" in job.stdout)
        in_a_save += any(out.glob("snapshots/.step*"))
        assert step <= (step := max(snapshots(out), default=0)) < 150
    print(f"By step {step} of 150, {in_a_save} of 20 kills fell during a save.")
    assert in_a_save >= 3 and step >= 20
    launch.torchrun(3, FSDP, *words).succeeds()
    launch.torchrun(3, FSDP, *words, "--out", "unbroken").succeeds()
    assert_same_model(out, tmp_path / "unbroken", 0)
