"""ddp_rpc: any number of trainers and servers computes what one process does."""

import csv
import re

import pytest
import torch

from harness.jobs import HYBRID
from harness.results import assert_close, assert_same_run, metrics, snapshot
from harness.tables import in_one_process

PREDICT = HYBRID.with_name("predict.py")
SAVE_HEADS = """
import torch, torch.distributed as dist
DDP = torch.nn.parallel.DistributedDataParallel
forward = DDP.forward
heads, leave = set(), dist.destroy_process_group
DDP.forward = lambda self, *inputs: heads.add(self) or forward(self, *inputs)
def save_and_leave():
    for head in heads:
        torch.save(head.state_dict(), f"head{dist.get_rank()}")
    leave()
dist.destroy_process_group = save_and_leave
"""


@pytest.fixture(scope="module")
def words(small_table):
    return ["--data", small_table, "--table_rows", 4099, "--embedding_dim", 16, "--out", "out"]


@pytest.mark.parametrize(("trainers", "servers"), [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1)])
@pytest.mark.ci_cases("2-2", "3-1")
def test_it_equals_one_process(trainers, servers, words, launch, tmp_path):
    words = [
        *words,
        "--servers",
        servers,
        "--batch_size",
        24 // trainers,
        "--epochs",
        2,
        "--dropout",
        0,
    ]
    launch.torchrun(
        trainers + servers, HYBRID, *words, "--optimizer", "sgd", patch={"code": SAVE_HEADS}
    ).succeeds()
    assert_close(tmp_path / "out", in_one_process(tmp_path / "out").state_dict(), 1e-4)
    assert (metrics(tmp_path / "out")[-1]["step"], metrics(tmp_path / "out")[-1]["test_count"]) == (
        50,
        151,
    )
    for trainer in range(trainers):
        torch.testing.assert_close(
            torch.load(tmp_path / f"head{trainer}"), torch.load(tmp_path / "head0"), atol=0, rtol=0
        )


def test_adagrad_takes_one_step_with_the_mean_gradient(words, launch, tmp_path):
    """Adagrad scales a tiny gradient up to a full step, so a few weights may round differently."""
    launch.torchrun(3, HYBRID, *words, "--batch_size", 12, "--epochs", 2, "--dropout", 0).succeeds()
    ours, alone = snapshot(tmp_path / "out"), in_one_process(tmp_path / "out").state_dict()
    assert ours["OPTIMIZER_STATE"]["table.weight"]["step"] == 50
    assert (ours["MODEL_STATE"]["table.weight"] - alone["table.weight"]).abs().mean() < 1e-4


@pytest.fixture(scope="module")
def unbroken(launch_once, words):
    launch_once.torchrun(3, HYBRID, *words, "--epochs", 3).succeeds()
    return launch_once.directory / "out"


@pytest.mark.parametrize("rank", [1, 2], ids=["trainer", "server"])
def test_killed_and_resumed_gives_the_same_bits(rank, unbroken, words, launch, tmp_path):
    launch.torchrun(
        3, HYBRID, *words, "--epochs", 3, fault={"do": ["SIGKILL"], "rank": rank, "step": 12}
    ).fails()
    assert (
        "epoch 1 | train" not in launch.torchrun(3, HYBRID, *words, "--epochs", 3).succeeds().stdout
    )
    assert_same_run(tmp_path / "out", unbroken)


@pytest.mark.quick
def test_three_trainers_resume_to_the_same_bits(words, launch, tmp_path):
    launch.torchrun(4, HYBRID, *words, "--epochs", 2, "--out", "unbroken").succeeds()
    for epochs in (1, 2):
        launch.torchrun(4, HYBRID, *words, "--epochs", epochs).succeeds()
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


def test_a_resume_may_change_the_number_of_servers(words, launch, tmp_path):
    words = [*words, "--optimizer", "sgd"]
    launch.torchrun(3, HYBRID, *words, "--epochs", 2, "--out", "unbroken").succeeds()
    for epochs, servers in ((1, 3), (2, 2)):
        launch.torchrun(
            2 + servers, HYBRID, *words, "--epochs", epochs, "--servers", servers
        ).succeeds()
    assert [row["epoch"] for row in metrics(tmp_path / "out")] == [1, 2]
    assert_close(tmp_path / "out", tmp_path / "unbroken", 1e-5)


def test_optimizer_state_survives_resharding(unbroken, words, launch, tmp_path):
    launch.torchrun(3, HYBRID, *words, "--epochs", 2).succeeds()
    launch.torchrun(4, HYBRID, *words, "--epochs", 3, "--servers", 2).succeeds()
    states = [snapshot(out)["OPTIMIZER_STATE"] for out in (tmp_path / "out", unbroken)]
    torch.testing.assert_close(*states, atol=1e-6, rtol=1e-3)


def test_predict_gives_the_reported_accuracy(words, launch, tmp_path):
    with open(HYBRID.parent / "sample_data/topics.csv") as file:
        rows = [*list(csv.reader(file))[-100:], ["a label that training never saw", "novel"]]

    def write(name, table, **dialect):
        with open(tmp_path / name, "w", newline="") as file:
            csv.writer(file, **dialect).writerows(table)

    write("test.csv", [["Label", "Definition"], *(row[::-1] for row in rows)], delimiter=";")
    write("unlabelled.csv", [["definition"], *(row[:1] for row in rows)])
    write("bare.csv", [row[:1] for row in rows])
    launch.torchrun(3, HYBRID, *words, "--test_data", "test.csv").succeeds()
    labels = launch.python(PREDICT, "out", "test.csv").succeeds().stdout.splitlines()
    right, last = (
        sum(label == row[1] for label, row in zip(labels, rows, strict=True)),
        metrics(tmp_path / "out")[-1],
    )
    assert (last["test_count"], last["test_accuracy"]) == (101, right / 101) and right > 35
    for more in (["unlabelled.csv"], ["bare.csv", "--no_header"]):
        assert launch.python(PREDICT, "out", *more).succeeds().stdout.splitlines() == labels
    launch.python(PREDICT, "out", "bare.csv").refuses("no column 'definition'")


def test_a_ragged_row_is_one_line_with_its_number(launch, tmp_path):
    (tmp_path / "t.csv").write_text('text,label\n"two\nlines",a\nb,b,b\n')
    launch.torchrun(3, HYBRID, "--data", "t.csv").refuses("t.csv, line 4", "3 cells")


def test_each_process_is_sent_only_its_part_of_a_snapshot(small_table, launch):
    code = """
import os, torch.distributed as dist
def counted(real):
    def call(tensor, *words, **options):
        os.write(1, f"got {os.environ['RANK']} {tensor.nbytes}\\n".encode())
        return real(tensor, *words, **options)
    return call
dist.recv, dist.broadcast = counted(dist.recv), counted(dist.broadcast)
"""
    words = [HYBRID, "--data", small_table, "--table_rows", 16384, "--servers", 2, "--epochs", 1]
    launch.torchrun(4, *words).succeeds()
    job = launch.torchrun(4, *words, patch={"code": code}).succeeds()
    state = 2 * 4 * 16384 * 64  # With Adagrad's sums.
    shares = [
        sum(map(int, re.findall(rf"got {rank} (\d+)", job.stdout))) / state for rank in (1, 2, 3)
    ]
    assert shares == pytest.approx([0, 0.5, 0.5], abs=0.01)
