"""Promise 2 for each folder, with each worker in an interpreter of its own.

Most tests fork their workers, which then share the seed of `hash`. That would hide an order that
depends on a set. rnn_rpc's test of this kind is in test_rnn.py, beside its reference.
"""

import pytest

from harness.jobs import ALONE, BATCH_UPDATE, FSDP, HYBRID, LAUNCHER, LESSON_1, LESSON_3
from harness.llamas import assert_same_model
from harness.results import assert_close, metrics
from harness.tables import in_one_process

PLAIN = ["--optimizer", "sgd", "--dropout", 0]
COLD = {"cold": True, "env": {"PYTHONHASHSEED": None}}
DRAW = """
import os, random, numpy, torch
first = torch.rand((), dtype=torch.float64).item()
os.write(1, f"{first} {numpy.random.rand()} {random.random()}\\n".encode())
"""


def test_forked_workers_do_not_share_random_state(launch, tmp_path):
    (script := tmp_path / "draw.py").write_text(DRAW)
    jobs = [launch.torchrun(2, script), launch.python(script), launch.python(script)]
    assert len({number for job in jobs for number in job.succeeds().stdout.split()}) == 4 * 3


@pytest.mark.parametrize(
    "command",
    [(2, LESSON_3, 2), (3, BATCH_UPDATE, "--epochs", 2)],
    ids=["ddp_tutorial_series", "parameter_server"],
)
def test_images(command, small, launch, tmp_path):
    launch.python(
        LESSON_1, 2, "--data", small, *PLAIN, "--batch_size", 24, "--out", "one"
    ).succeeds()
    launch.torchrun(
        *command, "--data", small, *PLAIN, "--batch_size", 12, "--out", "out", **COLD
    ).succeeds()
    assert_close(tmp_path / "out", tmp_path / "one", 1e-4)
    assert metrics(tmp_path / "out")[-1]["step"] == 50


def test_llm_tutorial_series(small_text, launch, tmp_path):
    # From new weights.
    words = ["--data", small_text, "--seq_len", 32, "--steps", 6, "--optimizer", "sgd"]
    launch.python(ALONE, *words, "--out", "one").succeeds()
    launch.torchrun(2, FSDP, *words, "--out", "out", **COLD).succeeds()
    assert_same_model(tmp_path / "out", tmp_path / "one", 1e-4)


def test_ddp_rpc(small_table, launch, tmp_path):
    words = [
        "--data",
        small_table,
        "--table_rows",
        4099,
        "--embedding_dim",
        16,
        "--epochs",
        2,
        *PLAIN,
    ]
    launch.torchrun(3, HYBRID, *words, "--batch_size", 12, "--out", "out", **COLD).succeeds()
    assert_close(tmp_path / "out", in_one_process(tmp_path / "out").state_dict(), 1e-4)


def test_launcher_example(launch):
    job = launch.torchrun(2, LAUNCHER, "--megabytes", 1, **COLD).succeeds()
    assert job.stdout.count("ok  ") == 4 and "ok     a DDP step" in job.stdout
