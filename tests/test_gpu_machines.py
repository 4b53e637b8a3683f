"""What a machine with GPUs, or with another PyTorch, brings.

Each is simulated: no test here needs a device.
"""

import os
import re
import shlex
import signal

import pytest
import torch

from ddp_tutorial_series.support.vision import channels_last
from harness.images import write_folders
from harness.jobs import (
    HYBRID,
    LAUNCHER,
    LESSON_1,
    LESSON_3,
    LESSON_4,
    LESSON_5,
    RNN,
    ROOT,
    SERIES,
)
from harness.results import metrics, snapshot

POSE_AS = """
import os, torch, torch.distributed as dist
torch.accelerator.current_accelerator = lambda check_available=False: torch.device("{kind}")
torch.accelerator.device_count = lambda: 1
torch.accelerator.set_device_index = lambda index: None
dist.is_backend_available = lambda backend: backend == "gloo" or {built}
def stop(backend, **_):
    print("init_process_group with", backend)
    os._exit(1)
dist.init_process_group = stop
"""


@pytest.mark.parametrize(("kind", "backend"), [("cuda", "nccl"), ("xpu", "xccl"), ("mps", "gloo")])
def test_each_kind_of_device_leads_to_its_backend(kind, backend, launch):
    job = launch.torchrun(1, LESSON_3, patch={"code": POSE_AS.format(kind=kind, built=True)}).ends()
    assert f"init_process_group with {backend}" in job.stdout
    assert ("Using the CPU, because" in job.stdout) == (kind == "mps")


def test_a_backend_that_is_not_built(launch):
    patch = {"code": POSE_AS.format(kind="cuda", built=False)}
    launch.torchrun(1, LAUNCHER, patch=patch).refuses("no distributed backend", "--device cpu")
    launch.torchrun(1, LESSON_3, "--device", "cuda", patch=patch).refuses("no distributed backend")
    assert "Using the CPU, because" in launch.torchrun(1, LESSON_3, patch=patch).ends().stdout


UNUSABLE = {
    "old driver": """
import functools, os, torch, warnings
@functools.cache
def warn_once(process):
    warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old.")
def is_available():
    return bool(warn_once(os.getpid()))
torch.cuda.is_available = is_available
torch.cuda.device_count = lambda: 2
torch.accelerator.current_accelerator = lambda check_available=False: is_available() or None
""",
    "CPU wheel": """
import glob, os, torch
torch.accelerator.current_accelerator = lambda check_available=False: None
torch.backends.cuda.is_built, torch.cuda.device_count, real = lambda: False, lambda: 0, glob.glob
glob.glob = lambda name, **k: ["/dev/nvidia0"] if "/dev/nvidia" in name else real(name, **k)
""",
}


@pytest.mark.parametrize("name", UNUSABLE)
@pytest.mark.ci_cases("old driver")
def test_a_gpu_that_cannot_be_used_is_named(name, small, launch):
    patch = {"code": "import os; del os.environ['CUDA_VISIBLE_DEVICES']" + UNUSABLE[name]}
    job = launch.torchrun(2, LESSON_3, 1, "--data", small, patch=patch).succeeds()
    assert "device cpu" in job.stdout and ("is too old" in job.output) == (name == "old driver")
    launch.torchrun(2, LESSON_3, "--device", "cuda", patch=patch).refuses("--device cpu")
    launch.torchrun(2, LAUNCHER, patch=patch).refuses("has a GPU", "--device cpu")
    launch.torchrun(2, LAUNCHER, "--device", "cpu", "--megabytes", 1, patch=patch).succeeds()


@pytest.mark.parametrize(
    "devices",
    [1, pytest.param(2, marks=pytest.mark.slow), pytest.param(16, marks=pytest.mark.slow)],
)
@pytest.mark.exhaustive
def test_the_readmes_first_command_fits_the_machine(devices, launch, tmp_path):
    first = shlex.split(
        re.search(r"(?m)^(bash .*)", (ROOT / "README.md").read_text())[1], comments=True
    )
    probes = {"simulated": {"devices": devices}, "forked": {}}
    job = launch.command(first[0], ROOT / first[1], *first[2:], **probes).succeeds(900)
    assert f"device sim:0 | backend simccl | world size {devices} |" in job.stdout
    assert metrics(tmp_path / "runs/multigpu_torchrun")[-1]["test_accuracy"] > 0.8


@pytest.mark.parametrize(("devices", "trainers"), [(1, 1), (4, 2)])
@pytest.mark.ci_cases("1-1")
def test_local_sgd_fits_the_machine(devices, trainers, small, launch):
    probes = {"simulated": {"devices": devices}, "forked": {}}
    words = ["local_sgd.py", "--epochs", 1, "--data", small]
    job = launch.command("bash", ROOT / "parameter_server/run_example.sh", *words, **probes)
    assert f"device sim:0 | backend simccl | world size {trainers} |" in job.succeeds().stdout


def test_one_channel_reaches_a_convolution_as_channels_last():
    """Or cuDNN gives the weight's gradient other strides than the weight has, and DDP warns."""
    model = channels_last(torch.nn.Conv2d(1, 4, 3))
    strides = []
    model.register_forward_hook(lambda _layer, inputs, _output: strides.append(inputs[0].stride()))
    model(torch.zeros(2, 1, 5, 5))
    model(torch.zeros(1, 5, 5))  # With no batch, there is no such layout.
    assert strides == [(25, 1, 5, 1), (25, 5, 1)]


def test_channels_last_suits_a_convolution_with_two_inputs():
    class Masked(torch.nn.Conv2d):
        def forward(self, pixels, mask):
            return super().forward(pixels * mask)

    pixels = torch.ones(2, 1, 5, 5)
    assert channels_last(Masked(1, 4, 3))(pixels, pixels).shape == (2, 4, 3, 3)


@pytest.mark.parametrize(
    ("words", "batch"),
    [([16], "8"), ([16, "--batch-size=5"], None), ([16, "--data", "x"], None), ([4], None)],
    ids=str,
)
def test_many_processes_share_the_samples_batch(words, batch, launch, tmp_path):
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "$@"')
    python.chmod(0o755)
    job = launch.command(
        "bash", SERIES / "run_example.sh", *words, env={"PYTHON": python}
    ).succeeds()
    assert re.findall(r"--batch_size (\d+)", job.stdout) == [batch] * bool(batch)


@pytest.mark.parametrize("given", [None, 9])
def test_nccls_watchdog_is_told_not_to_linger(given, small, launch):
    env = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": given}
    job = launch.torchrun(
        1, LESSON_3, 1, "--data", small, simulated={"devices": 1}, env=env
    ).succeeds()
    assert f'"dump_ms": "{given or 1000}"' in job.output


@pytest.mark.quick
def test_bf16_compression_on_a_wheel_without_cuda(small, launch):
    patch = {"code": "import torch; torch.version.cuda = None"}
    job = launch.torchrun(
        2, LESSON_5, 1, "--data", small, "--compress", "bf16", patch=patch
    ).succeeds()
    assert "epoch 1 | train" in job.stdout


def starting_with(method):
    return {
        "patch": {"code": f"import multiprocessing; multiprocessing.set_start_method({method!r})"}
    }


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("fork", "SIGTERM"),
        ("forkserver", "SIGTERM"),
        pytest.param("spawn", "SIGUSR1", marks=pytest.mark.slow),
    ],
)
@pytest.mark.ci_cases("fork-SIGTERM")
def test_a_signal_to_every_process_while_loader_workers_start(method, name, launch, tmp_path):
    words = [
        1000,
        "--data",
        write_folders(tmp_path / "data", 20),
        "--workers",
        1,
        "--batch_size",
        4,
    ]
    job = launch.torchrun(1, LESSON_4, *words, cold=True, **starting_with(method))
    job.wait_for(r"epoch 1 \| train")  # The next epoch's worker starts now.
    job.signal_workers(name)
    job.fails()
    step = snapshot(tmp_path / "runs/multinode")["STEP"]
    assert f"Stopped by {name} and saved at step {step}." in job.stdout and step > 12


@pytest.mark.exhaustive
def test_a_fork_servers_workers_end_with_a_killed_rank(launch, tmp_path):
    words = ["--data", write_folders(tmp_path / "data", 20), "--workers", 1, "--batch_size", 4]
    job = launch.python(
        LESSON_1,
        *words,
        cold=True,
        fault={"do": ["pause"], "step": 2},
        **starting_with("forkserver"),
    )
    job.wait_for("fault")
    os.kill(job.pid, signal.SIGKILL)
    assert job.fails(30).pids() == []


@pytest.mark.quick
def test_rpcs_deprecation_is_one_note(small_table, launch):
    job = launch.torchrun(3, HYBRID, "--data", small_table, "--epochs", 1).succeeds()
    notes = ["note: PyTorch has deprecated RPC, and will remove it. See README.md."]
    assert job.output.removeprefix(job.stdout).splitlines() == notes * (torch.__version__ >= "2.16")


def test_where_rpc_is_gone_a_run_says_what_to_install_and_generating_works(small_text, launch):
    launch.torchrun(2, RNN, "--data", small_text, "--epochs", 1, "--out", "out").succeeds()
    gone = {
        "code": "import sys, torch; del torch.distributed.rpc; "
        "sys.modules['torch.distributed.rpc'] = None"
    }
    for script in (
        RNN,
        HYBRID,
        *ROOT.glob("parameter_server/*_server.py"),
        *ROOT.glob("*/sparse_*.py"),
    ):
        launch.python(script, patch=gone).refuses("has no RPC", 'pip install "torch<2.17"')
    assert launch.python(RNN.with_name("generate.py"), "out", patch=gone).succeeds().stdout
