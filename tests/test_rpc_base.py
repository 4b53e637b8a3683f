"""However an RPC script is started: no hang, no false success, and nothing off the machine."""

import os
import re
import signal
import socket
import time
from pathlib import Path

import pytest

from harness.jobs import (
    BATCH_UPDATE,
    HOSTED,
    HYBRID,
    RNN,
    SPARSE,
    all_succeed,
    free_port,
    listening_addresses,
)
from harness.results import assert_same_run, metrics

TIMEOUT = 6
PROCESSES = {RNN: 2, HYBRID: 3, HOSTED: 3, BATCH_UPDATE: 3, SPARSE: 3}
SERVER = {RNN: 1, HYBRID: 2, HOSTED: 0, BATCH_UPDATE: 0, SPARSE: 0}
TRAINER = {RNN: 0, HYBRID: 1, HOSTED: 2, BATCH_UPDATE: 2, SPARSE: 2}


def scripts(*chosen):
    return pytest.mark.parametrize(
        "script", chosen or PROCESSES, ids=lambda p: f"{p.parent.name}/{p.name}"
    )


@pytest.fixture
def words(script, small, small_text, small_table):
    images = ["--data", small, "--model", "mlp", "--epochs", 2]
    return {
        RNN: ["--data", small_text, "--hidden_size", 16, "--bptt", 5, "--epochs", 2],
        HYBRID: ["--data", small_table, "--table_rows", 2048, "--epochs", 2],
        HOSTED: images,
        BATCH_UPDATE: images,
        SPARSE: ["--table_rows", 500, "--steps", 20],
    }[script] + ["--out", "out"]


def by_hand(launch, script, *words, **options):
    """Rank 0 is started last."""
    words = [*words, "--world_size", 3, "--master_port", free_port()]
    return [launch.python(script, *words, "--rank", rank, **options) for rank in (2, 1, 0)][::-1]


def at_a_call(rank, *do):
    return {"fault": {"do": do, "rank": rank, "call": 16}}


@scripts()
@pytest.mark.parametrize("role", [SERVER, TRAINER], ids=["server", "trainer"])
@pytest.mark.parametrize("action", ["SIGKILL", "raise", "SIGSTOP"])
@pytest.mark.ci_cases(
    "SIGKILL-server-rnn_rpc/main.py",
    "SIGSTOP-trainer-rnn_rpc/main.py",
    "raise-trainer-ddp_rpc/main.py",
    "SIGSTOP-server-ddp_rpc/main.py",
    "SIGKILL-trainer-parameter_server/rpc_parameter_server.py",
    "SIGSTOP-server-parameter_server/batch_update_server.py",
)
def test_survivors_fail_with_no_launcher_to_end_them(script, role, action, words, launch):
    """Each process is alone on its node, or started by hand, so it must notice for itself."""
    words, fault = (
        [*words, "--timeout", TIMEOUT if action == "SIGSTOP" else 300],
        at_a_call(role[script], action),
    )
    if script in (RNN, HYBRID):
        jobs = launch.nodes([1] * PROCESSES[script], script, *words, **fault)
    else:
        jobs = by_hand(launch, script, *words, **fault)
    victim = jobs.pop(role[script])
    victim.wait_for("fault")
    deadline = time.monotonic() + (TIMEOUT + 45 if action == "SIGSTOP" else 30)
    for job in jobs:
        job.fails(deadline - time.monotonic())
        assert re.search("Connection (closed|reset)|[Tt]imed? ?out|EOF|ECONN|a bug", job.output), (
            job
        )
    if action != "SIGSTOP":
        victim.fails(deadline - time.monotonic())
    assert action != "raise" or "a bug" in "".join(job.output for job in launch.jobs)


@scripts(RNN)
@pytest.mark.parametrize("action", ["SIGKILL", "SIGSTOP"])
def test_plain_python_fails_and_leaves_nothing(script, action, words, launch):
    job = launch.python(script, *words, "--timeout", TIMEOUT, **at_a_call(1, action))
    job.wait_for("fault")
    assert re.search("rank 1" if action == "SIGKILL" else "Timed out|timeout", job.fails(30).output)


@scripts(RNN)
def test_killing_plain_python_ends_its_workers(script, words, launch):
    job = launch.python(script, *words, **at_a_call(0, "pause"))
    job.wait_for("fault")
    os.kill(job.pid, signal.SIGKILL)
    assert job.fails(30).pids() == []


@scripts(RNN, HYBRID, HOSTED, BATCH_UPDATE)
@pytest.mark.ci_cases("ddp_rpc/main.py")
def test_a_lone_trainer_that_loops_for_ever(script, words, launch):
    code = """
import time, torch.distributed.autograd
torch.distributed.autograd.backward = lambda *_, **__: [time.sleep(0.05) for _ in range(3600)]
torch.autograd.grad = torch.distributed.autograd.backward
"""
    job = launch.torchrun(2, script, *words, "--timeout", TIMEOUT, patch={"code": code})
    job.wait_for("no progress", seconds=TIMEOUT + 45)
    assert ("autograd.grad(" if script == BATCH_UPDATE else "backward") in job.fails(30).output


def cpu_seconds(pids):
    fields = [Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split() for pid in pids]
    return sum(int(f[11]) + int(f[12]) for f in fields) / os.sysconf("SC_CLK_TCK")


@scripts()
@pytest.mark.ci_cases(
    "rnn_rpc/main.py", "ddp_rpc/main.py", "parameter_server/batch_update_server.py"
)
def test_plain_python_stays_on_loopback_and_idles_quietly(script, words, launch, tmp_path):
    job = launch.python(script, *words, **at_a_call(SERVER[script], "pause"))
    job.wait_for("fault")
    assert listening_addresses(job.pids()) == {"127.0.0.1"}
    before = cpu_seconds(job.pids())
    time.sleep(2)  # The span that is measured. One spinning thread would use all of it.
    assert cpu_seconds(job.pids()) - before < 1
    (tmp_path / "go").touch()
    assert job.succeeds().output == job.stdout and any((tmp_path / "out").glob("*.json"))


@scripts(RNN, BATCH_UPDATE)
@pytest.mark.ci_cases("parameter_server/batch_update_server.py")
def test_an_epoch_may_outlast_the_timeout(script, words, launch, tmp_path):
    words = [*words, "--epochs", 1, "--timeout", 3]
    launch.torchrun(
        PROCESSES[script], script, *words, delay={"rank": TRAINER[script], "seconds": 0.5}
    ).succeeds()
    assert metrics(tmp_path / "out")[0]["step"] * 0.5 > 3


@scripts(HYBRID)
def test_torchrun_restarts_it(script, words, launch, tmp_path):
    launch.torchrun(3, script, *words, "--out", "unbroken").succeeds()
    job = launch.restarting(
        1, 3, script, *words, fault={"do": ["SIGKILL"], "rank": 2, "step": 12}
    ).succeeds()
    assert "Resuming from" in job.stdout
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


@scripts(RNN, HYBRID)
@pytest.mark.ci_cases("ddp_rpc/main.py")
def test_two_hosts_equal_one(script, words, hosts, launch, tmp_path):
    launch.torchrun(PROCESSES[script], script, *words).succeeds()
    all_succeed(launch.nodes([PROCESSES[script] - 1, 1], script, *words, hosts=hosts))
    assert_same_run(hosts[0].directory / "out", tmp_path / "out")


@scripts(HOSTED)
def test_by_hand_on_two_hosts(script, words, hosts, launch):
    words = [*words, "--world_size", 2, "--master_addr", hosts[0].address]
    env = {"GLOO_SOCKET_IFNAME": "eth0"}
    all_succeed(
        [
            launch.python(script, *words, "--rank", rank, host=hosts[rank], env=env)
            for rank in (1, 0)
        ]
    )
    assert len(metrics(hosts[0].directory / "out")) == 2


@scripts(HOSTED, BATCH_UPDATE, SPARSE)
def test_by_hand_in_any_order_on_loopback(script, words, launch, tmp_path):
    jobs = by_hand(launch, script, *words, **at_a_call(0, "pause"))
    jobs[0].wait_for("fault")
    assert listening_addresses([job.pid for job in jobs]) == {"127.0.0.1"}
    (tmp_path / "go").touch()
    all_succeed(jobs)


def test_mistakes_in_starting(launch):
    launch.python(HOSTED, "--world_size", 2, "--rank", 2).refuses("--rank 2", "0 to 1")
    for rank in range(2):
        job = launch.python(
            HOSTED, "--world_size", 2, "--rank", rank, "--timeout", 1, "--master_port", free_port()
        )
        job.refuses(f"waited 1 s for rank {1 - rank}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        launch.python(HOSTED, "--rank", 0, "--master_port", taken.getsockname()[1]).refuses(
            "--master_port"
        )
    launch.torchrun(3, RNN).refuses("not 3 processes")
    launch.torchrun(2, HYBRID, "--servers", 2).refuses("no trainer")
    launch.torchrun(2, SPARSE, "--servers", 2).refuses("no trainer")
    for script in (HOSTED, BATCH_UPDATE):
        launch.torchrun(1, script).refuses("Start 2 or more")
        launch.torchrun(3, script, "--batch_size", 3000).refuses("only 5000 training samples")
    for script in (RNN, HYBRID, HOSTED, BATCH_UPDATE):
        launch.torchrun(PROCESSES[script], script, "--data", "nowhere").refuses("nowhere")


# Take RPC out of the compiled core as it loads, which is how a build without it looks to Python.
WITHOUT_RPC = """
import runpy, sys
from importlib.machinery import ExtensionFileLoader as Loader
load = Loader.exec_module
def without_rpc(self, module):
    load(self, module)
    if module.__name__ == "torch._C":
        del module._rpc_init, module._dist_autograd_init
Loader.exec_module = without_rpc
folder, *scripts = sys.argv[1:]
sys.path.insert(0, folder)
for words in [[script, "--help"] for script in scripts] + [scripts[:1]]:
    sys.argv = words
    try:
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as end:
        assert end.code == 0
"""


@pytest.mark.parametrize(
    "group", [[RNN], [HYBRID], [HOSTED, BATCH_UPDATE, SPARSE]], ids=lambda g: g[0].parent.name
)
@pytest.mark.ci_cases("parameter_server")
def test_without_rpc_help_works_and_a_run_explains(group, launch):
    job = launch.python("-c", WITHOUT_RPC, group[0].parent, *group, cold=True).refuses("has no RPC")
    assert job.stdout.count("usage:") == len(group)
