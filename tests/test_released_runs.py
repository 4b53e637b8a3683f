"""Runs of the release resume, predict and repeat as they did then. See fixtures/README.md."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from harness.jobs import (
    ALL_TO_ALL,
    CONTRASTIVE,
    GAN,
    LESSON_1,
    LESSON_3,
    LOCAL_SGD,
    PLATEAU,
    ROOT,
    STREAM,
)
from harness.results import assert_close
from harness.tasks import copy_of, edited, with_task

FIXTURES = ROOT / "tests/fixtures"
NUMBER = re.compile(r"-?\d+\.\d+(?:e-?\d+)?|\d+e-\d+")


class Job(NamedTuple):
    script: Path
    words: str  # {} is the length: 1 for the stored run, and 2 for the final weights.
    edits: dict  # They make the model small: the task's if there is one, or else the script's.
    task: str = ""
    predict: str = ""


RECIPE = "--steps {}0 --eval_every 5 --global_batch_size 12"
JOBS = {
    "class_folders": Job(
        LESSON_3,
        "{} --data class-folders --model mlp --batch_size 2 --workers 0",
        {},
        "task",
        "class-folders/a --probabilities",
    ),
    "text": Job(
        LESSON_3,
        "{} --data table.csv --batch_size 4 --most_words 4 --optimizer sgd",
        {"WIDTH = 128": "WIDTH = 8", "one_cycle(done)": "1.0"},
        "text",
        "hen elm --probabilities",
    ),
    "regression": Job(
        LESSON_3,
        "{} --data arrays.npz --batch_size 4 --hidden_size 4",
        {"one_cycle(done)": "1.0"},
        "regression",
        "arrays.npz",
    ),
    "local_sgd": Job(
        LOCAL_SGD,
        "--epochs {} --data images --model mlp --batch_size 2 --sync_every 2 --outer_momentum 0.5",
        {},
    ),
    "all_to_all": Job(
        ALL_TO_ALL,
        "--epochs {} --data ledger.csv --table_rows 1024 --embedding_dim 2 --batch_size 4",
        {},
        predict="ledger.csv --probabilities",
    ),
    "stream": Job(STREAM, RECIPE, {"128": "2"}),
    "contrastive": Job(CONTRASTIVE, RECIPE, {"256": "2"}),
    "gan": Job(GAN, f"{RECIPE} --optimizer sgd", {"128": "4", "256": "4"}),
    "plateau": Job(PLATEAU, f"{RECIPE} --lr_patience 0", {"128": "2"}),
}


def script_of(job, directory):
    """Today's, with the release's own task file."""
    if not job.task:
        return copy_of(job.script, directory, job.edits)
    source = (FIXTURES / f"released-tasks/{job.task}.py").read_text()
    return with_task(directory, edited(source, job.edits)) / job.script.name


def assert_same_lines(ours, theirs):
    assert NUMBER.sub("#", ours) == NUMBER.sub("#", theirs)
    numbers = [[float(number) for number in NUMBER.findall(text)] for text in (ours, theirs)]
    assert numbers[0] == pytest.approx(numbers[1], abs=1e-4)


@pytest.mark.parametrize("name", JOBS)
def test_it_predicts_resumes_and_repeats(name, launch, tmp_path):
    job = JOBS[name]
    stored = FIXTURES / "released-runs" / name
    script = script_of(job, tmp_path)
    out = shutil.copytree(stored, tmp_path / "out")
    if job.predict:
        words = [script.with_name("predict.py"), out, *job.predict.split()]
        said = launch.python(*words, cwd=FIXTURES).succeeds().stdout
        assert_same_lines(said, (stored / "predictions.txt").read_text())

    for directory in (out, tmp_path / "afresh"):
        words = [*job.words.format(2).split(), "--out", directory]
        said = launch.torchrun(2, script, *words, cwd=FIXTURES).succeeds().stdout
        assert ("Resuming from" in said) == (directory == out)
        assert_close(directory, torch.load(stored / "final.pt", weights_only=True), 1e-4)


def test_a_run_on_a_guessed_encoding_resumes_when_it_is_named(launch, tmp_path):
    job = JOBS["all_to_all"]
    stored = FIXTURES / "released-runs/all_to_all"
    out = shutil.copytree(stored, tmp_path / "out")
    (tmp_path / "ledger.csv").write_text((FIXTURES / "ledger.csv").read_text("utf-8"), "cp1252")
    words = [2, job.script, *job.words.format(2).split(), "--out", out]
    launch.torchrun(*words).refuses("not valid UTF-8", "--encoding cp1252")
    launch.torchrun(*words, "--encoding", "cp1252").succeeds()
    assert_close(out, torch.load(stored / "final.pt", weights_only=True), 1e-4)


def test_the_releases_task_for_fine_tuning_runs(launch, tmp_path):
    folder = with_task(tmp_path, (FIXTURES / "released-tasks/finetune.py").read_text())
    pictures = FIXTURES / "class-folders"
    words = [1, "--data", pictures, "--image_size", 32, "--batch_size", 4, "--out", "out"]
    launch.python(folder / LESSON_1.name, *words).succeeds()
    said = launch.python(folder / "predict.py", "out", pictures / "a/0.png").succeeds().stdout
    assert said.strip() in ("a", "b", "c")
