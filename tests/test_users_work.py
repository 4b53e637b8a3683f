"""No run costs its user a file, a better model, a save or a data set."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from harness.jobs import (
    ALL_TO_ALL,
    BATCH_UPDATE,
    FSDP,
    HYBRID,
    LESSON_1,
    LESSON_3,
    LESSON_4,
    LESSON_5,
    LOCAL_SGD,
    ONE_FILE,
    RNN,
    SERIES,
    SPARSE,
    until,
)
from harness.results import contents, metrics, snapshot, weights
from harness.tasks import own_task
from support.runtime import Parser


def scripts(*chosen):
    return pytest.mark.parametrize(
        "script", chosen, ids=lambda path: f"{path.parent.name}/{path.name}"
    )


@pytest.fixture
def words(script, small, small_text, small_table):
    table = ["--data", small_table, "--table_rows", 2048, "--epochs", 2]
    return {
        FSDP: ["--data", small_text, "--seq_len", 16, "--steps", 20, "--log_every", 1],
        RNN: ["--data", small_text, "--hidden_size", 16, "--epochs", 2],
        HYBRID: table,
        ALL_TO_ALL: table,
        LOCAL_SGD: ["--data", small, "--model", "mlp", "--epochs", 2],
        BATCH_UPDATE: ["--data", small, "--model", "mlp", "--epochs", 2],
        SPARSE: ["--table_rows", 500, "--steps", 5],
        ONE_FILE: [2],
    }.get(script, [2, "--data", small, "--model", "mlp"])


@scripts(LESSON_3, ONE_FILE, FSDP, RNN, HYBRID, LOCAL_SGD, SPARSE)
def test_another_programs_file_in_out_is_refused(script, words, launch, tmp_path):
    name = {FSDP: "metrics.jsonl", SPARSE: "benchmark.json"}.get(script, "checkpoint.pt")
    (tmp_path / name).write_text("mine")
    launch.torchrun(2, script, *words, "--out", ".").refuses(name, "another --out")
    assert (tmp_path / name).read_text() == "mine"


def test_only_our_own_files_in_previous_are_replaced(small, launch, tmp_path):
    words, previous = (
        [LESSON_1, "--data", small, "--model", "mlp", "--out", "out"],
        tmp_path / "out/previous",
    )
    previous.mkdir(parents=True)
    for path in (previous / "checkpoint.pt", previous / "notes.md", tmp_path / "out/.probe"):
        path.write_text("mine")
    launch.python(*words, 1).succeeds()
    for epochs in (2, 3):
        assert (
            "an earlier run are now in out/previous"
            in launch.python(*words, epochs).succeeds().stdout
        )
    assert len(metrics(previous)) == 2
    assert [path.read_text() for path in previous.glob("*.earlier-*")] == ["mine"]
    assert (previous / "notes.md").read_text() == (tmp_path / "out/.probe").read_text() == "mine"


def test_a_kill_while_results_move_to_previous(small, launch, tmp_path):
    words = [LESSON_1, 1, "--data", small, "--model", "mlp", "--out", "out"]
    launch.python(*words).succeeds()
    before = contents(tmp_path / "out")
    code = """
import os
def replace(path, target, real=os.replace):
    real(path, target)
    if str(target) == "out/previous/metrics.jsonl":
        os.kill(os.getpid(), 9)
os.replace = replace
"""
    launch.python(*words, "--seed", 1, patch={"code": code}).fails()
    launch.python(*words, "--seed", 1).succeeds()
    assert contents(tmp_path / "out/previous") | {".lock": b""} == before


# Both outputs of each worker become a pipe that nobody reads, at its third step.
CLOSED_OUTPUT = """
import os
from torch.optim.optimizer import register_optimizer_step_post_hook
steps = []
def close(*_):
    steps.append(1)
    if len(steps) == 3:
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1), os.dup2(writer, 2)
register_optimizer_step_post_hook(close)
"""


@scripts(LESSON_3, ONE_FILE, FSDP, RNN, ALL_TO_ALL, BATCH_UPDATE, SPARSE)
def test_a_job_outlives_its_output(script, words, launch, tmp_path):
    job = launch.torchrun(
        2, script, *words, "--out", "out", patch={"code": CLOSED_OUTPUT}
    ).succeeds()
    result = {FSDP: "model/config.json", SPARSE: "benchmark.json"}.get(script, "checkpoint.pt")
    assert (tmp_path / "out" / result).exists() and "test loss" not in job.stdout


@pytest.mark.parametrize(
    "script",
    [pytest.param(FSDP, marks=pytest.mark.quick), LESSON_4, ONE_FILE],
    ids=lambda p: p.name,
)
@pytest.mark.ci_cases("fsdp.py")
def test_ctrl_c_under_tee_saves(script, words, launch, tmp_path):
    """As from a terminal: the signal goes to the pipeline's process group, and ends `tee`."""
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    # If the tests were started in the background, tee would inherit that SIGINT is ignored.
    pipeline = (
        'set -m; "$@" 2>&1 | env --default-signal=INT tee log & jobs -p >group; echo $! >tee; wait'
    )
    command = [*torchrun, "--nproc-per-node=2", script, *words, "--out", "out"]
    job = launch.command(
        "bash", "-c", pipeline, "bash", *command, fault={"do": ["pause"], "step": 3}
    )
    (worker,) = job.wait_for(r"fault in process (\d+)")
    try:
        os.killpg(int((tmp_path / "group").read_text()), signal.SIGINT)
        until(
            lambda: not Path(f"/proc/{(tmp_path / 'tee').read_text().strip()}/fd/1").exists(),
            "tee to end",
        )
        # torchrun passes it on too, but perhaps only after the pause.
        os.kill(int(worker), signal.SIGINT)
    finally:
        (tmp_path / "go").touch()
    job.ends()
    if script == FSDP:
        assert [path.name for path in (tmp_path / "out/snapshots").iterdir()] in (
            ["step-3"],
            ["step-4"],
        )
    else:
        assert snapshot(tmp_path / "out")["STEP"] in (3, 4)


def test_a_print_in_the_task_cannot_cost_a_save(launch, tmp_path):
    chatty = "def schedule(args, done):\n    print(done, flush=True)\n    return 1.0"
    script = own_task(tmp_path, chatty) / LESSON_4.name
    launch.torchrun(2, script, 1, "--out", "out", patch={"code": CLOSED_OUTPUT}).succeeds()
    assert snapshot(tmp_path / "out")["EPOCHS_RUN"] == 1


def assert_best_is(out, expected, name="best.pt"):
    torch.testing.assert_close(torch.load(out / name), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("first", "between"),
    [
        pytest.param(["--best", "accuracy"], [LESSON_4], id="without --best"),
        pytest.param(
            ["--best", "accuracy"], [LESSON_4, "--patience", 9], id="with --patience alone"
        ),
        pytest.param(["--best", "accuracy"], [LESSON_3], id="in lesson 3"),
        pytest.param([], [LESSON_4], id="never with --best"),
    ],
)
@pytest.mark.parametrize("lesson", [LESSON_4, LESSON_5], ids=lambda path: path.stem)
@pytest.mark.ci_cases(
    "multinode-without --best",
    "multinode-in lesson 3",
    "multinode_tuned-with --patience alone",
    "multinode_tuned-never with --best",
)
def test_a_bad_resume_does_not_replace_the_best_model(
    lesson, first, between, small, launch, tmp_path
):
    words, out = ["--data", small, "--model", "mlp", "--out", "out"], tmp_path / "out"
    launch.torchrun(2, lesson, 2, *words, *first).succeeds()
    good = weights(out)
    # With --best at first, the epoch in between is bad too. Without, it changes nothing.
    launch.torchrun(2, *between, 3, *words, "--lr", 30 if first else 1e-30).succeeds()
    launch.torchrun(2, lesson, 4, *words, "--best", "accuracy", "--lr", 30).succeeds()
    assert metrics(out)[-1]["test_accuracy"] < 0.3 < metrics(out)[1]["test_accuracy"]
    torch.testing.assert_close(torch.load(out / "best.pt"), good, atol=1e-20, rtol=0)


def test_a_best_model_by_another_score_is_kept_and_predict_mentions_the_best(
    small, launch, tmp_path
):
    # At this rate, each epoch is better than the last.
    words, out = (
        ["--data", small, "--model", "mlp", "--lr", 0.0002, "--out", "out"],
        tmp_path / "out",
    )
    launch.torchrun(2, LESSON_4, 2, *words, "--best", "accuracy").succeeds()
    first = weights(out)
    job = launch.torchrun(2, LESSON_4, 4, *words, "--best", "loss").succeeds()
    assert "It is kept as out/best.earlier-1.pt" in job.stdout and len(list(out.glob("best*"))) == 2
    assert_best_is(out, first, "best.earlier-1.pt")
    assert_best_is(out, weights(out))

    shutil.copy(SERIES / "sample_data/images/bag.png", tmp_path)
    job = launch.python(SERIES / "predict.py", "out", "bag.png").succeeds()
    assert "and not out/best.pt" in job.output and job.stdout.count("\n") == 1
    assert (
        "note:"
        not in launch.python(SERIES / "predict.py", "out/best.pt", "bag.png").succeeds().output
    )


@scripts(LESSON_1, RNN, HYBRID, LOCAL_SGD)
def test_a_second_data_flag_is_refused(script, launch):
    launch.python(script, "--data", "a.jsonl", "--data", "b.jsonl").refuses(
        "--data", "a.jsonl", "b.jsonl"
    )


def test_the_llama_lessons_read_every_data_flag(small_text, launch):
    for first, second in [(small_text, "missing.txt"), ("missing.txt", small_text)]:
        job = launch.python(FSDP, "--tokenise_only", "--data", first, "--data", second)
        job.refuses("missing.txt")


def test_repeated_flags(monkeypatch):
    def parsed(*words):
        parser = Parser(None)
        parser.add_argument("--columns", nargs="+", default=["all"])
        parser.add_argument("--labels_file", type=Path, default="labels.csv")
        parser.add_run()
        monkeypatch.setattr(sys, "argv", ["script.py", *words])
        monkeypatch.setattr(parser, "error", sys.exit)
        return parser.parse()

    assert parsed().columns == ["all"]
    assert parsed("--columns", "a", "b", "--columns", "c").columns == ["a", "b", "c"]
    assert parsed("--labels_file", "a", "--labels-file=a").labels_file == Path("a")
    with pytest.raises(SystemExit, match="was given a and then b"):
        parsed("--labels_file", "a", "--labels-file=b")
    settings = parsed("--seed", "1", "--seed", "2", "--out", "a", "--out", "b")
    assert (settings.seed, settings.out) == (2, Path("b"))
