"""On a real accelerator: ./run_tests.sh -m hardware"""

import json

import pytest
import torch

from harness import jobs
from harness.jobs import BATCH_UPDATE, HOSTED, HYBRID, LAUNCHER, LESSON_3, LESSON_4, LESSON_5, RNN, SPARSE
from harness.results import assert_close, metrics, snapshot

pytestmark = pytest.mark.hardware
PLAIN = ["--model", "mlp", "--optimizer", "sgd", "--dropout", 0]


@pytest.fixture(scope="module")
def kind():
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or found.type == "mps":
        pytest.skip("no accelerator with a distributed backend")
    return found.type


@pytest.fixture
def devices(kind):
    return torch.accelerator.device_count()


def test_the_backend_on_the_devices_present(kind, devices, launch):
    for processes in {1, devices}:
        report = json.loads(launch.torchrun(processes, LAUNCHER, "--json", "--device", kind).succeeds().stdout)
        assert report["ok"] and {rank["backend"] for rank in report["ranks"]} == {
            {"cuda": "nccl", "xpu": "xccl"}[kind]
        }


@pytest.mark.parametrize("lesson", [*jobs.LESSONS, LESSON_5], ids=lambda path: path.stem)
def test_each_lesson_learns(lesson, kind, devices, launch, tmp_path):
    words = [lesson.name, min(devices, 2), "--device", kind, "--out", "out"]
    job = launch.command("bash", lesson.with_name("run_example.sh"), *words).succeeds()
    assert f"device {kind}:0" in job.stdout and metrics(tmp_path / "out")[-1]["test_accuracy"] > 0.8


@pytest.mark.parametrize(
    "option", ["--precision=bf16", "--precision=fp16", "--compile", "--compress=bf16", "--profile"]
)
def test_lesson_5s_options(option, kind, launch, tmp_path):
    launch.torchrun(1, LESSON_5, option, "--device", kind, "--out", "out").succeeds()
    assert metrics(tmp_path / "out")[-1]["test_accuracy"] > 0.8


@pytest.mark.parametrize("script", [HYBRID, HOSTED, BATCH_UPDATE], ids=lambda p: f"{p.parent.name}/{p.name}")
def test_rpc_examples_learn_with_one_device(script, kind, launch, tmp_path):
    job = launch.torchrun(2, script, "--device", kind, "--out", "out").succeeds()
    assert f"device {kind}:0" in job.stdout and metrics(tmp_path / "out")[-1]["test_accuracy"] > 0.7


def test_the_language_model_learns(kind, launch, tmp_path):
    jobs.all_succeed(launch.nodes([1, 1], RNN, "--device", kind, "--out", "out"))  # Both take device 0.
    assert metrics(tmp_path / "out")[-1]["test_perplexity"] < 100


@pytest.mark.parametrize("more", [[], ["--device_rpc"]], ids=["CPU RPC", "device maps"])
def test_the_sparse_hook(more, kind, devices, launch, tmp_path):
    launch.torchrun(
        1 + min(devices, 2), SPARSE, "--device", kind, "--steps", 10, "--out", "out", *more
    ).succeeds()
    assert (
        json.loads((tmp_path / "out/benchmark.json").read_text())["trainers"]["ddp_sparse_rpc"][
            "weight_difference"
        ]
        < 1e-4
    )


def test_a_killed_run_resumes_and_matches_the_cpu(kind, devices, small, launch, tmp_path):
    words = [2, "--data", small, *PLAIN, "--global_batch_size", 24, "--save_every_steps", 7]
    launch.torchrun(1, LESSON_4, *words, "--device", "cpu", "--out", "cpu").succeeds()
    words += ["--device", kind, "--out", "out"]
    launch.torchrun(devices, LESSON_4, *words, fault={"do": ["SIGKILL"], "step": 30}).fails()
    assert "step 28" in launch.torchrun(devices, LESSON_4, *words).succeeds().stdout
    assert_close(tmp_path / "out", tmp_path / "cpu", 1e-4)


def test_a_snapshot_moves_between_the_device_and_the_cpu(kind, small, launch, tmp_path):
    for epochs, device in enumerate([kind, "cpu", kind], start=1):
        launch.torchrun(1, LESSON_3, epochs, "--data", small, "--device", device, "--out", "out").succeeds()
    assert snapshot(tmp_path / "out")["EPOCHS_RUN"] == 3
