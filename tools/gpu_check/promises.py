"""The promises and options that only an accelerator and its backend can put to the test."""

import functools
import json
import os
import re
import signal
import time
from collections.abc import Callable
from typing import Any

from tools.run_examples import LLM

from .machine import ROOT, SERIES, Job, Machine, NotRun, require
from .scripts import SPLIT_IN_TWO, require_packages

LESSON_4 = SERIES / "multinode.py"
LESSON_5 = SERIES / "multinode_tuned.py"
ENDLESS = [100_000, "--model", "mlp", "--global_batch_size", 256]
TIMEOUT = 15
NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0"}


def one_process_with_every_device(machine: Machine) -> str:
    if machine.devices == 1:
        raise NotRun("needs 2 devices")
    machine.torchrun(1, ROOT / "launcher_example/example.py", "--device", machine.kind).succeeds()
    return f"a model split over {machine.devices} devices"


def largest_difference(expected: dict[str, Any], found: dict[str, Any]) -> float:
    import torch

    # Unlike Python's max, this keeps a NaN.
    each = [(expected[name] - found[name]).abs().max() for name in expected]
    return torch.stack(each).max().item()


def equals_one_cpu_process(machine: Machine) -> str:
    import torch

    # 50 steps. With the cnn, a rounding that tips one maximum can grow past the bound on any
    # hardware.
    words = [1, "--model", "mlp", "--optimizer", "sgd", "--dropout", 0, "--global_batch_size", 100]
    jobs = [
        machine.torchrun(1, LESSON_4, *words, "--device", "cpu", "--out", "cpu"),
        machine.on_devices(machine.ranks, LESSON_4, *words, "--out", machine.kind, **NO_TF32),
    ]
    for job in jobs:
        job.succeeds()
    cpu, device = (
        torch.load(machine.directory / kind / "checkpoint.pt") for kind in ("cpu", machine.kind)
    )
    difference = largest_difference(cpu, device)
    result = f"weights {difference:.1e} apart after 50 steps, without TF32 (needs 1e-4)"
    require(difference <= 1e-4, result)
    return result


def every_llama_layout_equals_one_cpu_process(machine: Machine) -> str:
    require_packages(LLM)
    from safetensors.torch import load_file

    words = ["--steps", 6, "--warmup_steps", 0, "--optimizer", "sgd"]

    def weights(job: Job, out: str) -> dict[str, Any]:
        job.succeeds()
        files = (machine.directory / out / "model").glob("*.safetensors")
        return {name: weight for file in files for name, weight in load_file(file).items()}

    @functools.cache
    def on_the_cpu(lesson: str, *flags: str) -> dict[str, Any]:
        out = f"{lesson}-cpu"
        script = ROOT / LLM / f"{lesson}.py"
        job = machine.torchrun(1, script, *words, *flags, "--device", "cpu", "--out", out)
        return weights(job, out)

    differences = {}
    for lesson in ("fsdp", *SPLIT_IN_TWO):
        is_sparse = lesson == "expert_parallel"
        expected = on_the_cpu(lesson, "--ep=1") if is_sparse else on_the_cpu("single_gpu")
        job = machine.on_devices(2, ROOT / LLM / f"{lesson}.py", *words, "--out", lesson)
        differences[lesson] = largest_difference(expected, weights(job, lesson))
    listed = ", ".join(f"{lesson} {found:.1e}" for lesson, found in differences.items())
    result = f"weights apart after 6 steps on 2 ranks: {listed} (needs 1e-4)"
    require(all(found <= 1e-4 for found in differences.values()), result)
    return result


def a_snapshot_moves_between_the_device_and_the_cpu(machine: Machine) -> str:
    """Signalled on the devices, then resumed and killed on the CPU, and again on the devices."""
    before: list[dict[str, Any]] = []
    words = [*ENDLESS, "--out", "moved"]
    for kind in (machine.kind, "cpu", machine.kind):
        if kind == "cpu":
            job = machine.torchrun(1, LESSON_4, *words, "--device", "cpu")
        else:
            job = machine.on_devices(machine.ranks, LESSON_4, *words)
        job.prints(f"epoch {len(before) + 3} |")
        job.process.send_signal(signal.SIGKILL if before else signal.SIGTERM)
        job.ends(30)
        require(
            before or "Stopped by SIGTERM and saved" in job.printed, "SIGTERM did not end in a save"
        )
        # A row holds a measured speed, so an epoch that was trained again would not be equal.
        require(
            machine.metrics("moved")[: len(before)] == before,
            f"the run on {kind} ignored the snapshot",
        )
        before = machine.metrics("moved")[:-1]  # The last may not have been saved.
    return "saved on SIGTERM, resumed on the CPU, killed, and resumed on the devices"


def a_frozen_rank_ends_the_job(machine: Machine) -> str:
    job = machine.on_devices(2, LESSON_4, *ENDLESS, "--timeout", TIMEOUT, "--out", "frozen")
    job.prints("epoch 1 |")
    os.kill(job.workers()[-1], signal.SIGSTOP)
    frozen = time.monotonic()
    require(job.ends(TIMEOUT + 45) != 0, "it exited with 0")
    require(re.search("time(d )?out", job.output, re.IGNORECASE), "nothing named the cause")
    return (
        f"after {time.monotonic() - frozen:.0f} s, with --timeout {TIMEOUT} (needs {TIMEOUT + 45})"
    )


def tuned(*options: str) -> Callable[[Machine], str]:
    def check(machine: Machine) -> str:
        out = options[0].strip("-")
        words = [2, "--model", "mlp", "--global_batch_size", 128, *options]
        machine.on_devices(machine.ranks, LESSON_5, *words, "--out", out).succeeds()
        score = machine.metrics(out)[-1]["test_accuracy"]
        require(score >= 0.7, result := f"{' '.join(options)}: accuracy {score:.1%} (needs 70%)")
        return result

    return check


def device_tensors_cross_rpc(machine: Machine) -> str:
    if machine.kind != "cuda":
        raise NotRun("needs CUDA")
    script = ROOT / "parameter_server/sparse_rpc_benchmark.py"
    words = ["--device_rpc", "--steps", 10]
    job: Job = machine.torchrun(1 + min(2, machine.devices), script, *words, "--out", "device_rpc")
    job.succeeds()
    hook = json.loads((machine.directory / "device_rpc/benchmark.json").read_text())["trainers"][
        "ddp_sparse_rpc"
    ]
    require(
        hook["weight_difference"] < 1e-4,
        result := f"{hook['weight_difference']:.1e} from dense all-reduce",
    )
    return result


CHECKS: dict[str, Callable[[Machine], str]] = {
    "layout": one_process_with_every_device,
    "equality": equals_one_cpu_process,
    "llama_equality": every_llama_layout_equals_one_cpu_process,
    "resume": a_snapshot_moves_between_the_device_and_the_cpu,
    "frozen_rank": a_frozen_rank_ends_the_job,
    "bf16": tuned("--precision=bf16", "--compress=bf16", "--profile"),
    "fp16": tuned("--precision=fp16", "--accumulate=2", "--clip=1"),
    "device_rpc": device_tensors_cross_rpc,
}
