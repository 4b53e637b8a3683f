"""llm_finetune survives a kill, stops on a signal, does not hang, and keeps the user's files."""

import json
import os
import re
import signal

import pytest

from harness.checker import check, with_status
from harness.finetuning import (
    DPO,
    FINETUNE,
    FOLDER,
    GRPO,
    IMPORTED,
    chats,
    distance,
    job_for,
    load,
    reference_loss,
    run_many,
    write_model,
    write_rows,
)
from harness.jobs import listening_addresses, until
from harness.results import metrics
from harness.slurm import one_node_cluster

# Rank 1 meets a signal while it writes its part of a snapshot, or at a step.
FAULT = """
import peft, os, signal, torch, torch.distributed.checkpoint as dcp
calls = []
def interrupted(original):
    def call(*args, **kwargs):
        calls.append(1)
        if len(calls) == {count} and os.environ["RANK"] == "1" and not os.path.exists("struck"):
            open("struck", "w").close()
            print("struck", flush=True)
            os.kill(os.getpid(), signal.{name})
        return original(*args, **kwargs)
    return call
{function} = interrupted({function})
"""
IN_A_SAVE = "dcp.FileSystemWriter.write_data"
IN_A_STEP = "torch.nn.utils.clip_grad_norm_"


# The object's end shows Python's tear-down, in which a thread of gloo's can abort the process.
WATCHES_THE_EXIT = """
import atexit, os, peft, sys
class Witness:
    def __del__(self, write=os.write):
        write(2, b"torn down")
if "RANK" in os.environ:
    sys.witness = Witness()
    atexit.register(print, "a logger flushed")
"""


def fault(name, function, count):
    return {"patch": {"code": FAULT.format(name=name, function=function, count=count)}}


@pytest.fixture
def job(tmp_path):
    model = write_model(tmp_path / "base", "llama", attention_dropout=0.1)
    words = ["--model", model, "--data", write_rows(tmp_path / "chats.jsonl", chats(30))]
    return [
        *words,
        "--global_batch_size",
        6,
        "--lr",
        0.003,
        "--save_every_steps",
        3,
        "--eval_every",
        4,
    ]


@pytest.mark.parametrize(
    ("script", "more"),
    [
        pytest.param(FINETUNE, [], id="all"),
        pytest.param(FINETUNE, ["--lora_rank", 2], id="lora"),
        pytest.param(DPO, [], id="dpo"),
        pytest.param(DPO, ["--lora_rank", 2], id="dpo-lora"),
        pytest.param(GRPO, [], id="grpo"),
        pytest.param(GRPO, ["--lora_rank", 2], id="grpo-lora"),
    ],
)
@pytest.mark.ci_cases("lora", "dpo", "grpo-lora")
def test_a_kill_and_a_signal_give_the_same_bits(script, more, job, launch, tmp_path):
    words = [*job[:2], *job[4:], *job_for(script, tmp_path), *more, "--steps", 12]
    words += ["--save_every_steps", 2]
    launch.torchrun(3, script, *words, "--out", "out", **fault("SIGKILL", IN_A_SAVE, 3)).fails()
    assert sorted(path.name for path in tmp_path.glob("out/snapshots/step*")) == [
        "step-2",
        "step-4",
    ]
    (tmp_path / "struck").unlink()
    stopped = launch.torchrun(3, script, *words, "--out", "out", **fault("SIGHUP", IN_A_STEP, 3))
    assert "Stopped by a signal at step 7" in stopped.fails().stdout

    logs = run_many(launch, 3, {"out": words, "unbroken": words}, script=script)
    assert "step-7, with 5 steps to go" in logs["out"] and not list(tmp_path.glob("out/**/*.tmp"))
    assert distance(tmp_path / "out/model", tmp_path / "unbroken/model") == 0
    resumed, unbroken = (
        [row | {"tokens_per_s": 0, "peak_memory_mb": 0} for row in metrics(tmp_path / name)]
        for name in ("out", "unbroken")
    )
    assert resumed == unbroken and [row["step"] for row in resumed] == [0, 4, 8, 12]


@pytest.mark.exhaustive
def test_torchrun_restarts_it(job, launch):
    struck = fault("SIGKILL", IN_A_STEP, 5)
    restarted = launch.restarting(1, 2, FINETUNE, *job, "--steps", 6, **struck).succeeds()
    assert "step-4, with 2 steps to go" in restarted.stdout


def test_a_frozen_rank_ends_the_job_which_stays_on_loopback(job, launch):
    words = [*job, "--steps", 9, "--timeout", 20]
    frozen = launch.torchrun(2, FINETUNE, *words, cold=True, **fault("SIGSTOP", IN_A_STEP, 2))
    frozen.wait_for("struck")
    assert listening_addresses(set(frozen.pids()) - {frozen.pid}) == {"127.0.0.1"}
    frozen.wait_for("Timed out", seconds=20 + 45)
    frozen.signal_workers("SIGCONT")  # Which spares the test torchrun's 30 s before its SIGKILL.
    frozen.fails()


def test_it_runs_exit_handlers_and_leaves_before_the_tear_down(job, launch):
    watched = {"patch": {"code": WATCHES_THE_EXIT}, "env": {"PYTHONUNBUFFERED": None}}
    output = (
        launch.torchrun(1, FINETUNE, *job, "--steps", 1, cold=True, **watched).succeeds().output
    )
    assert "a logger flushed" in output and "torn down" not in output


def test_another_size_mistakes_and_the_users_files(job, launch, tmp_path):
    write_model(tmp_path / "base", "llama")  # Without dropout, which depends on the rank.
    job = [*job, "--optimizer", "sgd", "--schedule", "constant", "--warmup_steps", 0]
    held_out = chats(4, seed=2)
    overfitting = ["--model", tmp_path / "base", "--steps", 30, "--eval_every", 3, "--lr", 0.03]
    overfitting += ["--data", write_rows(tmp_path / "few.jsonl", chats(2))]
    overfitting += ["--test_data", write_rows(tmp_path / "test.jsonl", held_out)]
    run_many(launch, 2, {"out": [*job, "--steps", 4], "overfit": overfitting})
    best = min(metrics(tmp_path / "overfit"), key=lambda row: row["test_loss"])
    loss, _ = reference_loss(load(tmp_path / "overfit/best"), tmp_path / "base", held_out)
    assert 0 < best["step"] < 30 and loss == pytest.approx(best["test_loss"], abs=1e-4)

    for mine in ("out/model/notes.md", "theirs/model/notes.md"):
        (tmp_path / mine).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / mine).write_text("mine")
    for path in tmp_path.glob("overfit/snapshots/*/*_0.distcp"):
        path.write_bytes(b"")
    longer = [*job, "--steps", 8, "--out", "out"]
    refusals = {
        "rate": ([*longer, "--lr", 0.1], "--lr is 0.1, and was 0.003"),
        "data": ([*longer, "--data", "few.jsonl"], "checksum of the data"),
        "fewer": ([*longer, "--steps", 2], "has 4 steps already"),
        "theirs": (job, "not from a run that can be resumed"),
        "overfit": (overfitting, "every snapshot in overfit/snapshots is damaged"),
        "own model": ([*longer, "--model", "out/model"], "--model lies in --out"),
        "no model": (["--model", "missing/model/here"], "cannot load --model"),
        "short": ([*job, "--seq_len", 5], "raise --seq_len"),
        "explodes": ([*job, "--lr", 1e30, "--clip", 0], "not finite"),
        "device": (["--device", "xpu"], "--device xpu is not a type"),
        "flag": (["--steps", 0], "--steps: needs a number from 1"),
    }
    runs = {name: words for name, (words, _) in refusals.items()}
    logs = run_many(launch, 1, runs | {"out": longer, "unbroken": [*job, "--steps", 8]})
    for name, (_, words) in refusals.items():
        errors = [line for line in logs[name].splitlines() if line.startswith("error: ")]
        assert len(errors) == 1 and words in errors[0] and logs[name].endswith("status 1\n"), logs[
            name
        ]
    assert [row["world_size"] for row in metrics(tmp_path / "out")] == [2, 2, 1]
    assert distance(tmp_path / "out/model", tmp_path / "unbroken/model") < 1e-5
    assert {(tmp_path / name / "model/notes.md").read_text() for name in ("out", "theirs")} == {
        "mine"
    }
    assert json.loads((tmp_path / "out/run.json").read_text())["settings"]["steps"] == 8


@pytest.mark.exhaustive
@pytest.mark.parametrize("script", [FINETUNE, DPO, GRPO], ids=lambda script: script.stem)
def test_the_checker_finds_nothing(script, job, launch, tmp_path):
    words = [*job[:2], *job[4:], *job_for(script, tmp_path)]
    words += ["--steps", 14, "--precision", "fp32", "--out", "{out}"]
    checked, report = check(launch, script, *words, **IMPORTED)
    unproven = {"samples"}  # It packs them.
    if script != FINETUNE:
        unproven.add("randomness")  # There is no dropout.
    if script == DPO:
        unproven.add("evaluation")
    assert checked.status == 0 and with_status(report, "not checked") == unproven


@pytest.mark.exhaustive
def test_a_second_job_is_refused_and_chat_takes_turns(job, launch, tmp_path):
    first = launch.torchrun(1, FINETUNE, *job, "--steps", 10**6, "--out", "out", **IMPORTED)
    first.wait_for("step 4 ")
    launch.torchrun(1, FINETUNE, *job, "--out", "out", **IMPORTED).refuses("another job")
    os.kill(first.pid, signal.SIGKILL)
    first.ends()
    command = f'printf "a\\nb\\n" | "$PYTHON" {FOLDER}/chat.py base --tokens 1'
    assert launch.command("bash", "-c", command).succeeds().stdout.count("\n") >= 2
    launch.python(FOLDER / "chat.py", "out").refuses("holds no model")


@pytest.mark.exhaustive
def test_slurms_warning_saves(job, launch, tmp_path):
    log = tmp_path / "slurm.log"
    words = [*job, "--steps", 10**6, "--out", tmp_path / "out"]
    with one_node_cluster(launch) as cluster:
        submit = ["sbatch", "--parsable", "--nodes=1", f"--output={log}", "sbatch_run.sh", *words]
        number = cluster.start(*submit, cwd=FOLDER).succeeds().stdout.strip()
        until(lambda: log.exists() and "step 4 |" in log.read_text(), log.read_text)
        cluster.ask("scancel", "--signal=TERM", number)  # What --signal=TERM@600 sends.
        until(lambda: cluster.state(number) == "FAILED", log.read_text)
    step = re.search(r"Stopped by a signal at step (\d+)", log.read_text())[1]
    assert (tmp_path / f"out/snapshots/step-{step}/progress.json").exists()


@pytest.mark.exhaustive
def test_two_nodes_of_simulated_accelerators_match_the_cpu(launch, tmp_path):
    words = ["--steps", 3, "--optimizer", "sgd", "--precision", "fp32", "--lora_rank", 2]
    words += ["--data", write_rows(tmp_path / "chats.jsonl", chats(30))]
    launch.torchrun(1, FINETUNE, *words, "--out", "cpu", **IMPORTED).succeeds()
    each = [{"simulated": {"devices": 1, "first": node}} for node in range(2)]
    for node in launch.nodes([1, 1], FINETUNE, *words, "--out", "sim", each=each):
        node.succeeds()
    assert distance(tmp_path / "cpu/model", tmp_path / "sim/model") < 1e-5
