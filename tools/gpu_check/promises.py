"""The promises and options that only an accelerator and its backend can put to the test."""

import json
import os
import re
import signal
import time
from collections.abc import Callable
from typing import Any

from .machine import ROOT, SERIES, Job, Machine, NotRun, require

LESSON_4 = SERIES / "multinode.py"
LESSON_5 = SERIES / "multinode_tuned.py"
ENDLESS = [100_000, "--model", "mlp", "--global_batch_size", 256]
TIMEOUT = 15


def one_process_with_every_device(machine: Machine) -> str:
    if machine.devices == 1:
        raise NotRun("needs 2 devices")
    machine.torchrun(1, ROOT / "launcher_example/example.py", "--device", machine.kind).succeeds()
    return f"a model split over {machine.devices} devices"


def equals_one_cpu_process(machine: Machine) -> str:
    import torch

    # 50 steps. With the cnn, a rounding that tips one maximum can grow past the bound on any
    # hardware.
    words = [1, "--model", "mlp", "--optimizer", "sgd", "--dropout", 0, "--global_batch_size", 100]
    jobs = [
        machine.torchrun(
            processes, LESSON_4, *words, "--device", kind, "--out", kind, NVIDIA_TF32_OVERRIDE="0"
        )
        for processes, kind in ((1, "cpu"), (machine.devices, machine.kind))
    ]
    for job in jobs:
        job.succeeds()
    cpu, device = (
        torch.load(machine.directory / kind / "checkpoint.pt") for kind in ("cpu", machine.kind)
    )
    difference = max((cpu[name] - device[name]).abs().max().item() for name in cpu)
    result = f"weights {difference:.1e} apart after 50 steps, without TF32 (needs 1e-4)"
    require(difference <= 1e-4, result)
    return result


def a_snapshot_moves_between_the_device_and_the_cpu(machine: Machine) -> str:
    """Signalled on the devices, then resumed and killed on the CPU, and again on the devices."""
    before: list[dict[str, Any]] = []
    for processes, kind in (
        (machine.devices, machine.kind),
        (1, "cpu"),
        (machine.devices, machine.kind),
    ):
        job = machine.torchrun(processes, LESSON_4, *ENDLESS, "--device", kind, "--out", "moved")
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
    if machine.devices == 1:
        raise NotRun("needs 2 devices")
    job = machine.torchrun(
        2, LESSON_4, *ENDLESS, "--timeout", TIMEOUT, "--device", machine.kind, "--out", "frozen"
    )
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
        machine.torchrun(
            machine.devices, LESSON_5, *words, "--device", machine.kind, "--out", out
        ).succeeds()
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
    "resume": a_snapshot_moves_between_the_device_and_the_cpu,
    "frozen_rank": a_frozen_rank_ends_the_job,
    "bf16": tuned("--precision=bf16", "--compress=bf16", "--profile"),
    "fp16": tuned("--precision=fp16", "--accumulate=2", "--clip=1"),
    "device_rpc": device_tensors_cross_rpc,
}
