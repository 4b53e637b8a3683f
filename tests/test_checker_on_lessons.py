"""script_checker finds nothing in our own scripts, and finds what their READMEs say to break."""

import shutil

import pytest

from harness.checker import check, with_status
from harness.jobs import (
    ALL_TO_ALL,
    CONTEXT,
    FSDP,
    LESSON_2,
    LESSON_3,
    LESSON_4,
    LESSON_5,
    LOCAL_SGD,
    MINIMAL,
    ONE_FILE,
    PIPELINE,
    TENSOR,
)
from harness.llamas import DROPOUT, edited_series

IMAGES = [3, "--data", "{images}", "--dropout", 0.1]
SAVING = ["--save_every_steps", 2]
# Each script's arguments, and the checks that cannot say "ok" of it.
OURS = {
    MINIMAL: (["--batch_size", "{share:240}"], "randomness"),
    ONE_FILE: (["--global_batch_size", 240, "--dropout", 0.1], ""),
    LESSON_2: ([*IMAGES, "--batch_size", "{share:96}", "--world_size", "{processes}"], "resume"),
    LESSON_3: ([*IMAGES, "--batch_size", "{share:96}"], ""),
    LESSON_4: ([*IMAGES, "--global_batch_size", 96, "--save_every_steps", 4], ""),
    LESSON_5: ([*IMAGES, "--global_batch_size", 96, "--accumulate", 2, "--compile"], ""),
    FSDP: (["{llama}", *SAVING], "randomness"),
    TENSOR: (["{llama}", "--tp", "{processes}", *SAVING], "samples randomness"),
    PIPELINE: (["{llama}", "--pp", "{processes}", *SAVING], "samples randomness"),
    CONTEXT: (["{llama}", "--cp", "{processes}", *SAVING], "randomness"),
    ALL_TO_ALL: (["--epochs", 3, "--batch_size", "{share:512}"], "replicas samples one_process"),
    LOCAL_SGD: (
        ["--epochs", *IMAGES, "--batch_size", "{share:96}", "--sync_every", 2],
        "replicas one_process",
    ),
}


@pytest.fixture
def filled(small, llama_job):
    def fill(words):
        fillings = {"{images}": [small], "{llama}": llama_job()}
        return [new for word in words for new in fillings.get(word, [word])] + ["--out", "{out}"]

    return fill


@pytest.mark.parametrize("script", OURS, ids=lambda path: path.name)
@pytest.mark.ci_cases("minimal.py", "multinode.py", "fsdp.py")
def test_no_alarm(script, filled, launch):
    words, unproven = OURS[script]
    job, report = check(launch, script, *filled(words))
    assert job.status == 0 and with_status(report, "not checked") == set(unproven.split())


def test_no_alarm_with_dropout(filled, launch, tmp_path):
    script = edited_series(tmp_path / "copy", DROPOUT) / FSDP.name
    job, report = check(launch, script, *filled(OURS[FSDP][0]))
    assert job.status == 0 and "randomness" not in with_status(report, "not checked")


@pytest.mark.exhaustive
def test_the_mean_over_a_ranks_own_tokens(filled, launch, tmp_path):
    folder = shutil.copytree(FSDP.parent, tmp_path / "copy", ignore=shutil.ignore_patterns("runs"))
    right = "batch.data_parallel_size / batch.tokens"
    assert right in FSDP.read_text()
    (folder / FSDP.name).write_text(FSDP.read_text().replace(right, "1 / (targets >= 0).sum()"))
    _, report = check(launch, folder / FSDP.name, *filled(["{llama}"]))
    assert with_status(report, "fault") == {"one_process"}


@pytest.mark.exhaustive
def test_a_rate_that_explodes(filled, launch):
    job, report = check(launch, LESSON_3, *filled([*IMAGES, "--optimizer", "sgd", "--lr", 1e30]))
    assert job.status == 2 and with_status(report, "fault") == {"learning"}
