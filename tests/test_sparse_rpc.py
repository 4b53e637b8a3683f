"""The communication hook computes what a dense all-reduce does."""

import json
import re
import shutil

import pytest
import torch

from harness.jobs import SPARSE

SMALL = ["--table_rows", 300, "--batch_size", 16, "--steps", 20, "--warm_up", 2, "--out", "out"]
# Runs the benchmark on chosen ids, and keeps the weights. Steps cycle through repeated ids, ids
# that no other trainer has, none on one trainer, and none at all.
WITH_CHOSEN_IDS = """
import torch
import sparse_rpc_benchmark as benchmark
usual_batch, usual_findings = benchmark.make_batch, benchmark.findings
def make_batch(args, trainer, step):
    ids, labels = usual_batch(args, trainer, step)
    empty = [bags[:, :0] for bags in ids]
    repeated, disjoint = [bags % 3 for bags in ids], [bags % 50 * 3 + trainer for bags in ids]
    return [repeated, disjoint, ids if trainer else empty, empty][step % 4], labels
def findings(trainers):
    weights = {name: trainer.module.state_dict() for name, trainer in trainers.items()}
    torch.save(weights, f"rank{torch.distributed.get_rank()}")
    return usual_findings(trainers)
benchmark.make_batch, benchmark.findings = make_batch, findings
benchmark.main(benchmark.arguments().parse())
"""
WATCH_SERVER = """
import itertools, os, torch
answers, set_result = itertools.count(1), torch.futures.Future.set_result
def watched(future, result):
    if isinstance(result, tuple) and next(answers) in (200, 1000):
        os.write(1, f"resident pages {open('/proc/self/statm').read().split()[1]}\\n".encode())
    set_result(future, result)
torch.futures.Future.set_result = watched
"""


def report(tmp_path):
    return json.loads((tmp_path / "out/benchmark.json").read_text())


@pytest.mark.parametrize(("trainers", "servers"), [(2, 1), (3, 2)])
@pytest.mark.quick
def test_the_hook_equals_dense_all_reduce(trainers, servers, launch, tmp_path):
    script = shutil.copytree(SPARSE.parent, tmp_path / "copy") / "chosen.py"
    script.write_text(WITH_CHOSEN_IDS)
    words = [
        *SMALL,
        "--tables",
        2,
        "--servers",
        servers,
        "--lr",
        0.1,
        "--trainer",
        "ddp",
        "ddp_sparse_rpc",
    ]
    launch.torchrun(trainers + servers, script, *words).succeeds()
    for rank in range(servers, servers + trainers):
        saved = torch.load(tmp_path / f"rank{rank}")
        torch.testing.assert_close(saved["ddp_sparse_rpc"], saved["ddp"], atol=1e-6, rtol=0)
        assert saved["ddp"]["tables.1.weight"].abs().max() > 1e-3


def test_more_trainers_than_handler_threads(launch, tmp_path):
    code = "import torch.distributed.rpc as rpc\n"
    code += "rpc.TensorPipeRpcBackendOptions.__init__.__kwdefaults__['num_worker_threads'] = 2"
    job = launch.torchrun(5, SPARSE, *SMALL, patch={"code": code}).succeeds()
    trainers, servers = report(tmp_path)["trainers"], report(tmp_path)["servers"]
    assert list(trainers) == ["ddp", "ddp_sparse", "ddp_sparse_rpc"] and "p95" in job.stdout
    hook = trainers["ddp_sparse_rpc"]["metrics"]
    assert set(hook) == {"forward_ms", "backward_ms", "hook_ms", "step_ms", "bytes_sent"}
    assert hook["bytes_sent"]["mean"] < trainers["ddp"]["metrics"]["bytes_sent"]["mean"]
    assert 0 < servers["straggler_wait_ms"]["median"] <= servers["straggler_wait_ms"]["p95"]


@pytest.mark.exhaustive
def test_the_servers_memory_is_flat_over_1000_steps(launch):
    words = ["--trainer", "ddp_sparse_rpc", "--steps", 1000, "--warm_up", 0, "--batch_size", 128]
    job = launch.torchrun(3, SPARSE, *words, patch={"code": WATCH_SERVER}).succeeds()
    early, late = map(int, re.findall(r"resident pages (\d+)", job.stdout))
    # Keeping the steps between the two readings would take 400 MB.
    assert (late - early) * 4096 < 30e6


def test_device_maps(monkeypatch):
    monkeypatch.syspath_prepend(SPARSE.parent)
    from sparse_rpc.device_maps import device_maps

    store, gpu = torch.distributed.HashStore(), lambda index: torch.device("cuda", index)
    assert [device_maps(store, rank, 2, gpu(rank + 1)) for rank in range(2)] == [{}, {}]
    options = torch.distributed.rpc.TensorPipeRpcBackendOptions(
        device_maps=device_maps(store, 2, 2, gpu(0))
    )
    assert options.device_maps == {"server0": {gpu(0): gpu(1)}, "server1": {gpu(0): gpu(2)}}


@pytest.mark.exhaustive
def test_experiment_scripts_without_a_gpu(launch, tmp_path):
    scripts = SPARSE.parent / "experiment_scripts"
    for name, trainer in (("ddp", "ddp"), ("ddp_cpu_sparse_rpc", "ddp_sparse_rpc")):
        job = launch.command(
            "bash", scripts / f"{name}_nccl_allreduce.sh", 2, *SMALL, forked={}
        ).succeeds()
        assert "backend gloo" in job.stdout and list(report(tmp_path)["trainers"]) == [trainer]
    launch.command("bash", scripts / "ddp_cuda_sparse_rpc_nccl_allreduce.sh", 2).refuses(
        "needs a CUDA GPU"
    )
