"""Run each of the runner's scripts on the devices, and time the lessons against a plain loop."""

import gzip
import os
import statistics
import subprocess
import sys

from tools.run_examples import LLM, Example, has_rpc

from .machine import ROOT, SERIES, Failed, Job, Machine, NotRun, require

TIMED = ("multigpu", "multigpu_torchrun", "multinode", "multinode_tuned")


def batch_size(machine: Machine) -> list[object]:
    """As run_example.sh does, keep an epoch of the sample to enough steps."""
    return ["--batch_size", max(1, min(32, 128 // machine.devices))]


# The flags whose default is 2, which an odd number of devices cannot serve.
SPLIT_IN_TWO = {
    "tensor_parallel": "--tp",
    "pipeline": "--pp",
    "context_parallel": "--cp",
    "expert_parallel": "--ep",
}


def require_packages(folder: str) -> None:
    requirements = ROOT / folder / "requirements.txt"
    command = [sys.executable, str(ROOT / "tools/has_requirements.py"), str(requirements)]
    if subprocess.run(command, capture_output=True).returncode:
        raise NotRun(f"it needs {folder}/requirements.txt")


def launch(example: Example, machine: Machine, words: list[object]) -> Job:
    script = ROOT / example.folder / example.script
    name = script.stem
    device = ["--device", "auto" if name == "chat" else machine.kind]
    if not example.distributed or name in ("single_gpu", "multigpu"):
        return machine.python(script, *words, *device)
    # The sample is too small for more ranks of local_sgd.py, and rnn_rpc has just two roles.
    if name == "local_sgd" or example.folder == "rnn_rpc":
        return machine.on_devices(2, script, *words)
    if example.rpc:  # A server, and its trainers.
        return machine.torchrun(1 + min(2, machine.devices), script, *words, *device)
    # Sharing a device would spoil a speed, and the launcher's check refuses it.
    if name in TIMED or example.folder == "launcher_example":
        return machine.on_devices(machine.devices, script, *words)
    return machine.on_devices(machine.ranks, script, *words)


def run_example(example: Example, machine: Machine) -> str:
    if example.rpc and not has_rpc():
        raise NotRun("this PyTorch has no RPC")
    script = ROOT / example.folder / example.script
    name = script.stem
    out = machine.directory / example.folder / "runs" / name
    words: list[object] = [
        out.parents[1] / w if w.startswith("runs/") else w for w in example.words()
    ]
    words += ["--out", out] if example.distributed and example.folder != "launcher_example" else []
    words += batch_size(machine) if name in ("minimal", *TIMED) else []
    # That beats unigrams already.
    words += ["--epochs", 1] if script == ROOT / "rnn_rpc/main.py" else []
    if example.folder == LLM and example.distributed:
        require_packages(LLM)
        words += ["--steps", 40, "--global_batch_size", max(16, 4 * machine.ranks)]
        if name in SPLIT_IN_TWO and machine.ranks % 2:
            words += [SPLIT_IN_TWO[name], 1]
    elif example.folder == LLM and not out.with_name("fsdp").exists():
        raise NotRun("fsdp.py must have run first")
    if example.folder == "llm_finetune":
        require_packages(example.folder)
        if name == "chat" and not (out.with_name("finetune") / "model").exists():
            raise NotRun("finetune.py must have run first")

    job = launch(example, machine, words)
    printed = job.succeeds()
    require(
        not example.distributed or f"{machine.kind}:0" in printed,
        f"it did not run on {machine.kind}:0",
    )
    passed, result = example.check(out, printed)
    require(passed, result)
    if warnings := job.warnings():
        raise Failed(f"warned: {warnings[0][:300]}")
    return result


def speed(machine: Machine) -> str:
    # torchvision's layout, for the plain loop's data set.
    raw = machine.directory / "FashionMNIST/raw"
    raw.mkdir(parents=True)
    for path in SERIES.glob("sample_data/*.gz"):
        (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    words = [
        5,
        "--data",
        machine.directory,
        *batch_size(machine),
        "--device",
        machine.kind,
        "--out",
        "plain",
    ]
    search = os.pathsep.join([str(SERIES), *filter(None, [os.environ.get("PYTHONPATH")])])
    machine.torchrun(
        machine.devices, ROOT / "benchmarks/peers/usual.py", *words, PYTHONPATH=search
    ).succeeds()

    def rate(out: str) -> float:
        # After a warm-up.
        return statistics.median(row["samples_per_s"] for row in machine.metrics(out)[1:])

    try:
        plain = rate("plain")
        lessons = [rate(f"{SERIES.name}/runs/{name}") for name in TIMED]
    except FileNotFoundError as error:
        raise NotRun("lessons 2 to 5 must have run first") from error
    except statistics.StatisticsError as error:
        raise Failed("a lesson stopped in its first epoch") from error
    ratios = ", ".join(f"{lesson / plain:.2f}" for lesson in lessons)
    return f"plain DDP loop {plain:,.0f} samples/s; lessons 2 to 5 at {ratios} times that"
