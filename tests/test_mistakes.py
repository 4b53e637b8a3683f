"""A mistake gets one line that names the cause and the fix. A bug keeps its traceback."""

import gzip
import struct
from argparse import Namespace

import pytest

from ddp_tutorial_series.support.runtime import UsageError
from ddp_tutorial_series.support.vision import load_images
from harness.images import write_folders, write_idx
from harness.jobs import HOSTED, LESSON_1, LESSON_2, LESSON_3, LESSON_4, RNN, SERIES

IMAGES = "train-images-idx3-ubyte"
HUGE_HEADER = struct.pack(">4I", 0x803, 2**31, 2**15, 2**15) + bytes(100)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([0], "total_epochs: needs a whole number above 0"),
        ([1, -1], "save_every: needs"),
        (["--batch_size", 0], "needs a whole number above 0"),
        (["--lr", "nan"], "needs a number above 0"),
        (["--dropout", 1], "needs a number from 0"),
        (["--data", "nowhere"], "nowhere: No such file"),
        (["--data", "."], "no IDX files"),
        (["--batch_size", 3000], "global batch is 6000, but there are only 5000"),
        (["--device", "xpu"], "Use --device cpu"),
        (["--out", "/proc/results"], "cannot write to /proc/results"),
    ],
    ids=str,
)
def test_bad_arguments(words, cause, launch):
    launch.torchrun(2, LESSON_3, *words).refuses(cause)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: b"", "not an IDX file"),
        (lambda content: content[:9], "claims 0 bytes"),
        (lambda content: content[:-1], "it has 50,175"),
        (lambda content: content + b"x", "it has 50,177"),
        (lambda content: gzip.compress(content)[:-100], "ended before"),
        (lambda content: HUGE_HEADER, "it has 100"),
        (lambda content: gzip.compress(HUGE_HEADER), "Over 4 GiB"),
        (lambda content: struct.pack(">4I", 0x803, 0, 28, 28), "claims 0 bytes"),
        (
            lambda content: struct.pack(">4I", 0x803, 1, 28, 28) + bytes(784),
            "one label for each image",
        ),
    ],
)
def test_bad_idx_files(spoil, cause, tmp_path):
    path = write_idx(tmp_path, 64, 8) / IMAGES
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(UsageError) as caught:
        load_images(Namespace(data=str(tmp_path)))
    assert IMAGES in str(caught.value) and cause in str(caught.value)


def test_an_image_that_only_a_loader_worker_finds_unreadable(launch, tmp_path):
    path = write_folders(tmp_path / "data", 8) / "bag/4.png"
    path.write_bytes(path.read_bytes()[:100])  # The header is whole.
    launch.torchrun(2, LESSON_3, "--data", "data", "--batch_size", 3).refuses(
        "bag/4.png", "damaged"
    )


def test_wrong_launchers(launch):
    launch.python(LESSON_3).refuses("needs torchrun")
    launch.torchrun(2, LESSON_1).refuses("2 copies")
    launch.torchrun(2, LESSON_2).refuses("2 copies", "--world_size")
    launch.torchrun(3, LESSON_4, "--global_batch_size", 2).refuses(
        "--global_batch_size 2", "3 ranks"
    )
    launch.command("bash", SERIES / "run_example.sh", "lesson.py").refuses("no lesson.py")
    launch.command("bash", SERIES / "run_example.sh", 0).refuses("PROCESSES is 0")


def test_one_line_from_real_interpreters_too(launch):
    launch.torchrun(2, LESSON_3, "--data", "nowhere", cold=True).refuses("nowhere")
    launch.python(LESSON_2, "--data", "nowhere").refuses("nowhere")


def test_a_bug_keeps_its_traceback(launch, small):
    job = launch.torchrun(
        2, LESSON_3, "--data", small, fault={"do": ["raise"], "rank": 1, "step": 2}
    ).fails()
    assert "ZeroDivisionError: a bug" in job.output and "optimizer.step()" in job.output


@pytest.mark.quick
def test_torchruns_closing_summary_carries_the_line(launch):
    job = launch.torchrun(2, LESSON_3, "--data", "nowhere", cold=True).refuses("nowhere")
    assert job.errors[0] in job.output.partition("Root Cause")[2]


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"])
def test_copies_by_mpirun_or_srun_are_refused(variable, launch):
    """With the variables that those launchers set, and not the launchers themselves."""
    env = {variable: 2}
    for script in (LESSON_1, LESSON_2, LESSON_3, RNN, HOSTED):
        launch.python(script, env=env).refuses("started 2 copies")
    launch.torchrun(1, LESSON_3, env=env).refuses("started 2 copies", "--rdzv-endpoint")


def test_a_notebook_shows_the_error_and_lives_on(launch):
    cells = f"""
from IPython import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%run {LESSON_1} --data missing")
shell.run_cell("%run {LESSON_1} --lr 0")
shell.run_cell("print('alive')")
"""
    job = launch.python("-c", cells, cold=True, env={"IPYTHONDIR": "."}).succeeds()
    assert (
        len(job.errors) == 2 and "missing: No such file" in job.errors[0] and "alive" in job.stdout
    )


def test_a_tilde_that_the_shell_left(small, launch, tmp_path):
    launch.python(
        LESSON_1, 1, "--data", small, "--out=~/x", env={"HOME": tmp_path / "home"}
    ).succeeds()
    assert (tmp_path / "home/x/checkpoint.pt").exists() and not (tmp_path / "~").exists()
