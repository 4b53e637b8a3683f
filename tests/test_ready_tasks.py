"""Each of tasks/ works in every lesson, with only task.py replaced."""

import json

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file

from harness.jobs import LESSON_1, LESSON_2, LESSON_3, LESSON_4, LESSON_5, SERIES
from harness.results import assert_close, assert_same_run, metrics, snapshot, weights
from harness.tasks import READY, ready_task

# BatchNorm's training statistics are those of a rank's own samples, so promise 2 is without them.
FIXED_BATCH_NORM = """
import torch
torch.nn.BatchNorm2d.train = lambda self, mode=True: torch.nn.Module.train(self, False)
"""


@pytest.mark.parametrize("name", READY)
@pytest.mark.ci_cases("regression")
def test_all_five_lessons_agree_and_it_predicts(name, launch, tmp_path):
    folder, words = ready_task(name, tmp_path)
    words, options = (
        [2, *words, "--optimizer", "sgd", "--dropout", 0],
        {"patch": {"code": FIXED_BATCH_NORM}},
    )
    launch.python(
        folder / LESSON_1.name, *words, "--batch_size", 24, "--out", "one", **options
    ).succeeds()
    for lesson in (LESSON_2, LESSON_3, LESSON_4, LESSON_5):
        more = ["--accumulate", 2, "--batch_size", 4] if lesson == LESSON_5 else ["--batch_size", 8]
        command = [
            folder / lesson.name,
            *words,
            *more,
            "--workers",
            int(lesson == LESSON_4),
            "--out",
            lesson.stem,
        ]
        if lesson == LESSON_2:
            launch.python(*command, "--world_size", 3, **options).succeeds()
        else:
            launch.torchrun(3, *command, **options).succeeds()
        assert_close(tmp_path / lesson.stem, tmp_path / "one", 1e-4)
        row, expected = (metrics(tmp_path / out)[-1] for out in (lesson.stem, "one"))
        for score in ("train_loss", "test_loss", "test_count", *READY[name].scores):
            assert row[score] == pytest.approx(expected[score], rel=1e-4, abs=1e-4)
    job = launch.python(folder / "predict.py", LESSON_5.stem, *READY[name].inputs).succeeds()
    assert len(job.stdout.splitlines()) == READY[name].lines and job.output == job.stdout


@pytest.mark.parametrize("name", READY)
@pytest.mark.ci_cases("text")
def test_a_kill_and_a_signal_change_no_bit(name, launch, tmp_path):
    folder, words = ready_task(name, tmp_path)
    words = [2, *words, "--batch_size", 8, "--workers", 0]
    launch.torchrun(3, folder / LESSON_3.name, *words, "--out", "unbroken").succeeds()
    steps = metrics(tmp_path / "unbroken")[0]["step"]
    words += ["--out", "out"]
    launch.torchrun(
        3, folder / LESSON_3.name, *words, fault={"do": ["SIGKILL"], "step": steps + 1}
    ).fails()
    assert "Resuming from" in launch.torchrun(3, folder / LESSON_3.name, *words).succeeds().stdout
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")

    words = [3, folder / LESSON_4.name, *words]
    launch.torchrun(*words, "--out", "whole").succeeds()
    launch.torchrun(
        *words, "--out", "stopped", fault={"do": ["SIGTERM"], "rank": 1, "step": 1}
    ).fails()
    assert (saved := snapshot(tmp_path / "stopped")["STEP"]) in (1, 2)
    assert (
        f"{24 * saved} samples done"
        in launch.torchrun(*words, "--out", "stopped").succeeds().stdout
    )
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.download
def test_finetune_takes_a_name_on_the_hub(launch, tmp_path):
    from huggingface_hub import hf_hub_download

    folder, words = ready_task("finetune", tmp_path)
    words = [2, folder / LESSON_3.name, 1, *words, "--batch_size", 8, "--out", "out", "--weights"]
    launch.torchrun(*words, "timm/resnet18.a1_in1k").succeeds()
    given = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    assert weights(tmp_path / "out")["backbone.conv1.weight"].equal(given["conv1.weight"])


def test_a_name_that_is_no_file_and_not_on_the_hub(launch, tmp_path):
    folder, words = ready_task("finetune", tmp_path)
    words = [folder / LESSON_1.name, *words, "--weights"]
    offline = {"env": {"HF_HUB_OFFLINE": 1}, "cold": True}
    launch.python(*words, "mine/resnet", **offline).refuses("mine/resnet", "cannot load --weights")
    launch.python(*words, "mine/resnet.pth").refuses("No such file")


@pytest.mark.parametrize("file", ["weights.pt", "weights.safetensors"])
@pytest.mark.ci_cases("weights.safetensors")
def test_finetune_starts_from_a_file_keeps_its_stem_and_has_two_rates(file, launch, tmp_path):
    folder, words = ready_task("finetune", tmp_path)
    given = torchvision.models.resnet18().state_dict()
    torch.save(given, tmp_path / file) if file.endswith(".pt") else save_file(
        given, tmp_path / file
    )
    launch.torchrun(
        2, folder / LESSON_3.name, 1, *words, "--batch_size", 8, "--weights", file
    ).succeeds()
    out = tmp_path / "runs/multigpu_torchrun"
    for name, value in weights(out).items():
        if (name := name.removeprefix("backbone.")) in given:
            assert value.equal(given[name]) == name.startswith(("conv1", "bn1", "layer1")), name
    backbone, head = snapshot(out)["OPTIMIZER_STATE"]["param_groups"]
    assert backbone["lr"] == pytest.approx(0.3 * head["lr"])

    launch.python(folder / LESSON_1.name, *words, "--weights", file, "--model", "resnet34").refuses(
        "resnet34"
    )
    (tmp_path / file).write_bytes(b"not weights")
    launch.python(folder / LESSON_1.name, *words, "--weights", file).refuses(file)
    job = launch.python(
        folder / "predict.py", out, "photos/bag/0.png", "--probabilities"
    ).succeeds()
    assert list(json.loads(job.stdout)["probabilities"]) == ["bag", "sneaker é", "trouser"]


def test_text_learns_and_its_macro_f1_is_that_of_its_predictions(launch, tmp_path):
    folder, _ = ready_task("text", tmp_path)
    rows = (SERIES / "tasks/sample_text/topics.csv").read_text().splitlines()
    held_out = [row.rsplit(",", 1) for row in rows[-300:] if '"' not in row]
    (tmp_path / "train.csv").write_text("\n".join(rows[:2500]))
    (tmp_path / "test.csv").write_text(
        "Label;Text\r\n" + "".join(f'{b};"{a}"\r\n' for a, b in held_out), "utf-8-sig"
    )
    words = [3, "--data", "train.csv", "--test_data", "test.csv", "--out", "out"]
    launch.torchrun(2, folder / LESSON_3.name, *words).succeeds()
    texts, true = zip(*held_out, strict=True)
    said = launch.python(folder / "predict.py", "out", *texts).succeeds().stdout.splitlines()
    pairs = list(zip(said, true, strict=True))
    f1 = [
        2 * pairs.count((name, name)) / (said.count(name) + true.count(name))
        for name in {*said, *true}
    ]
    assert (
        metrics(tmp_path / "out")[-1]["test_macro_f1"] == pytest.approx(np.mean(f1))
        and np.mean(f1) > 0.5
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("words,label\na,b\n", "0 columns called text"),
        ("text,label\na,b\nc,d,e\n", "line 3: 3 cells"),
        ("text,label\na,b\nc,\n", "line 3: the label is empty"),
        ('text,label\n"a,b\nc,d\n', "unexpected end"),
        ("text,label\n" + "a,b\n" * 10, "has 1 labels"),
    ],
)
def test_text_refuses_a_bad_table(content, cause, launch, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    launch.python(ready_task("text", tmp_path)[0] / LESSON_1.name, "--data", "t.csv").refuses(
        "t.csv", cause
    )


def test_regression_scores_are_those_of_its_predictions(launch, tmp_path):
    folder, _ = ready_task("regression", tmp_path)
    x = np.random.default_rng(0).normal(size=(900, 3))
    y = np.stack([1000 + 5 * x[:, 0], x[:, 1] * x[:, 2]], axis=1)
    # Beyond float32, and a column that never varies.
    x = np.column_stack([x + [1e9, 0, 0], np.ones(900)])
    np.savez(tmp_path / "train.npz", x=x[:799], y=y[:799])
    np.savez(tmp_path / "test.npz", x=x[799:], y=y[799:])
    launch.torchrun(
        2, folder / LESSON_3.name, "--data", "train.npz", "--test_data", "test.npz"
    ).succeeds()
    predict = [folder / "predict.py", out := tmp_path / "runs/multigpu_torchrun"]
    said = np.loadtxt(
        launch.python(*predict, "test.npz").succeeds().stdout.splitlines(), delimiter=","
    )
    errors, row = np.square(said - y[799:]), metrics(out)[-1]
    assert row["test_rmse"] == pytest.approx(np.sqrt(errors.mean()), 1e-4)
    assert row["test_r2"] == pytest.approx(np.mean(1 - errors.mean(0) / y[799:].var(0)), 1e-4)
    assert row["test_r2"] > 0.9

    launch.python(*predict, "test.npz", "--probabilities").refuses("no probabilities")
    launch.python(SERIES / "predict.py", out, "test.npz").refuses("Use the task.py that trained it")
    for arrays, cause in (
        ({"X": x}, "x is not a file in the archive"),
        ({"x": x[:, :2]}, "2 numbers a row, and 4 in training"),
        ({"x": np.where(np.arange(900)[:, None] == 7, np.nan, x)}, "row 7"),
        ({"x": np.array(["a"])}, "Save numbers"),
    ):
        np.savez(tmp_path / "bad.npz", **arrays)
        launch.python(*predict, "bad.npz").refuses(cause)
    launch.python(*predict, folder / "README.md").refuses("numpy.savez")
