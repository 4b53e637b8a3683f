"""The cluster check passes on a healthy job, and names what is wrong with a sick one."""

import json
import os

import pytest

from harness.jobs import LAUNCHER, LESSON_4, all_succeed, free_port, listening_addresses

QUICK = ["--megabytes", 1]


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.quick
def test_cpu_layouts_share_out_the_cores(processes, launch):
    report = json.loads(launch.torchrun(processes, LAUNCHER, *QUICK, "--json").succeeds().stdout)
    assert report["ok"] and list(report["checks"].values()) == [True] * 4
    assert [core for rank in report["ranks"] for core in rank["cores"]] == sorted(
        os.sched_getaffinity(0)
    )
    assert min(report["all_reduce"].values()) > 0


def test_one_machine_stays_on_loopback(launch, tmp_path):
    pause = {"do": ["pause"], "rank": 1, "step": 2}
    job = launch.torchrun(2, LAUNCHER, *QUICK, fault=pause, cold=True)
    job.wait_for("fault")
    assert listening_addresses(set(job.pids()) - {job.pid}) == {"127.0.0.1"}
    (tmp_path / "go").touch()
    job.succeeds()


def test_the_older_launcher(launch):
    flags = ["--nproc-per-node=2", f"--master-port={free_port()}"]
    job = launch.python(
        "-m", "torch.distributed.launch", *flags, LAUNCHER, *QUICK, cold=True
    ).succeeds()
    assert job.stdout.count("ok  ") == 4 and job.stdout.count("local rank") == 1


def test_two_hosts(hosts, launch):
    first, _ = all_succeed(launch.nodes([1, 2], LAUNCHER, *QUICK, "--json", hosts=hosts))
    assert [(r["rank"], r["local_rank"]) for r in json.loads(first.stdout)["ranks"]] == [
        (0, 0),
        (1, 0),
        (2, 1),
    ]


@pytest.mark.parametrize("script", [LAUNCHER, LESSON_4], ids=lambda path: path.stem)
@pytest.mark.ci_cases("example")
def test_a_host_name_that_resolves_to_loopback(script, hosts, launch):
    patch = {"code": "import socket; socket.gethostname = lambda: 'localhost'"}
    each = [{}, {"env": {"GLOO_SOCKET_IFNAME": None}, "patch": patch}]
    for job in launch.nodes([1, 1], script, hosts=hosts, each=each):
        job.refuses("rank 1 would listen on loopback", "set GLOO_SOCKET_IFNAME")


def test_differing_versions(launch):
    older = {"patch": {"code": "import torch; torch.__version__ = '2.9.0'"}}
    jobs = launch.nodes([1, 1], LAUNCHER, "--json", each=[{}, older])
    for job in jobs:
        job.refuses("rank 1", "has 2.9.0", "same version")
    assert json.loads(jobs[0].stdout)["ok"] is False


def test_a_rank_that_never_arrives(launch):
    stuck = {
        "code": "import time, torch; torch.distributed.rendezvous = lambda *a, **k: time.sleep(180)"
    }
    first, _ = launch.nodes([1, 1], LAUNCHER, "--timeout", 2, each=[{}, {"patch": stuck}])
    first.refuses("waited 2 s for rank 1")


@pytest.mark.parametrize(
    ("damage", "check"),
    [
        (
            "real = dist.all_reduce; dist.all_reduce = lambda t: real(t.add_(dist.get_rank()))",
            "all-reduce gives",
        ),
        (
            "torch.nn.parallel.DistributedDataParallel.forward = lambda self, x: self.module(x)",
            "a DDP step",
        ),
        ("torch.nn.parallel.distributed._sync_module_states = lambda **_: None", "DDP gives"),
    ],
)
def test_a_wrong_result_fails_its_check(damage, check, launch):
    job = launch.torchrun(
        2, LAUNCHER, patch={"code": f"import torch, torch.distributed as dist; {damage}"}
    )
    assert f"FAILED {check}" in job.refuses("checks failed").stdout
