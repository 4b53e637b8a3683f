"""A node that dies, freezes, is cut off or never comes ends the job, with the cause."""

import os
import signal

import pytest

from harness.jobs import LESSON_2, LESSON_4, RNN, free_port, until
from harness.tasks import own_task

TIMEOUT = 5
PAUSE = {"do": ["pause"], "rank": 1, "step": 3}


@pytest.mark.quick
def test_a_killed_node(small, launch):
    first, second = launch.nodes([1, 1], LESSON_4, "--data", small, fault=PAUSE)
    second.wait_for("fault")
    second.kill()
    assert "backward" in first.loses_a_peer(seconds=30).output


@pytest.mark.quick
def test_a_frozen_worker(small, launch):
    fault = {"do": ["SIGSTOP"], "rank": 1, "step": 3}
    job = launch.torchrun(
        2, LESSON_4, "--data", small, "--timeout", TIMEOUT, fault=fault, cold=True
    )
    job.wait_for("fault")
    assert "backward" in job.loses_a_peer(frozen=True, seconds=TIMEOUT + 45).output


def test_a_cut_link(small, hosts, launch):
    jobs = launch.nodes([1, 1], LESSON_4, 1000, "--data", small, "--timeout", TIMEOUT, hosts=hosts)
    jobs[0].wait_for(r"epoch 1 \| train")
    hosts[1].unplug()
    for job in jobs:
        job.wait_for("Timed out", seconds=TIMEOUT + 15)
    for job in jobs:
        job.loses_a_peer(frozen=True, seconds=30)


def test_a_worker_that_never_arrives(launch, tmp_path):
    (tmp_path / "stuck.py").write_text("import threading; threading.Event().wait(180)")
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launch.torchrun(1, tmp_path / "stuck.py", flags=[*flags, "--node-rank=1"])
    job = launch.torchrun(2, LESSON_4, "--timeout", 2, flags=[*flags, "--node-rank=0"])
    job.refuses("waited 2 s for rank 2 to join", seconds=2 + 45)


def test_a_launcher_that_never_arrives(launch):
    """torchrun starts no worker until all nodes are there, so only its own limit ends this."""
    flags = [
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--rdzv-conf=timeout=2",
    ]
    assert "1/2 clients joined" in launch.torchrun(1, LESSON_4, flags=flags).fails(2 + 45).output


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "cause"), [("SIGSTOP", "gave no batch"), ("SIGKILL", "DataLoader worker")]
)
def test_a_frozen_or_killed_loader_worker(name, cause, launch, tmp_path):
    fault = f"""
import os, signal
def fetch(self, index, fetch=Points.__getitem__):
    if torch.utils.data.get_worker_info() and os.path.exists("out/snapshot.pt"):
        os.kill(os.getpid(), signal.{name})
    return fetch(self, index)
Points.__getitem__ = fetch
"""
    words = [
        own_task(tmp_path, fault) / LESSON_4.name,
        "--workers",
        1,
        "--timeout",
        TIMEOUT,
        "--out",
        "out",
    ]
    assert cause in launch.torchrun(1, *words).fails(TIMEOUT + 45).output


@pytest.mark.parametrize("launcher", ["python", "spawn", "torchrun"])
@pytest.mark.ci_cases("torchrun")
def test_a_launcher_that_is_killed_while_its_workers_import(launcher, launch):
    words = {
        "python": [RNN, "--epochs", 1000],
        "spawn": [LESSON_2, 1000],
        "torchrun": [LESSON_4, 1000],
    }[launcher]
    job = (
        launch.torchrun(2, *words, cold=True)
        if launcher == "torchrun"
        else launch.python(*words, cold=True)
    )
    until(lambda: len(job.pids()) >= 3 + (launcher == "spawn"), "the workers to start")
    os.kill(job.pid, signal.SIGKILL)
    until(lambda: not job.pids(), lambda: f"the workers of {job} to go", 60)
    assert "epoch 2 |" not in job.stdout
