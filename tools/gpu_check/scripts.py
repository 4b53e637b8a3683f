"""Run each of the runner's scripts on the devices, and time the lessons against a plain loop."""

import gzip
import os
import socket
import statistics
import subprocess
import sys

from tools.run_examples import LLM, Example, has_rpc

from .machine import ROOT, SERIES, Failed, Machine, NotRun, require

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


def run_example(example: Example, machine: Machine) -> str:
    if example.rpc and not has_rpc():
        raise NotRun("this PyTorch has no RPC")
    script = ROOT / example.folder / example.script
    name = script.stem
    out = machine.directory / example.folder / "runs" / name
    words: list[object] = [
        out.parents[1] / w if w.startswith("runs/") else w for w in example.words()
    ]
    words += ["--device", "auto" if name == "chat" else machine.kind]
    words += ["--out", out] if example.distributed and example.folder != "launcher_example" else []
    words += batch_size(machine) if name in ("minimal", *TIMED) else []
    # That beats unigrams already.
    words += ["--epochs", 1] if script == ROOT / "rnn_rpc/main.py" else []
    if example.folder == LLM and example.distributed:
        require_packages(LLM)
        words += ["--steps", 40, "--global_batch_size", max(16, 4 * machine.devices)]
        if name in SPLIT_IN_TWO and machine.devices % 2:
            words += [SPLIT_IN_TWO[name], 1]
    elif example.folder == LLM and not out.with_name("fsdp").exists():
        raise NotRun("fsdp.py must have run first")
    if example.folder == "llm_finetune":
        require_packages(example.folder)
        if name == "chat" and not (out.with_name("finetune") / "model").exists():
            raise NotRun("finetune.py must have run first")

    if not example.distributed or name in ("single_gpu", "multigpu"):
        job = machine.python(script, *words)
    elif example.folder == "rnn_rpc" and machine.devices == 1:
        # As two nodes, its two processes both take device 0.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = [
                "--master-addr=127.0.0.1",
                f"--master-port={probe.getsockname()[1]}",
                "--nnodes=2",
            ]
        job, server = (
            machine.python(
                "-m",
                "torch.distributed.run",
                *address,
                f"--node-rank={node}",
                script,
                *words,
                GLOO_SOCKET_IFNAME="lo",
            )
            for node in range(2)
        )
        server.succeeds()
    else:
        with_a_server = 1 + min(2, machine.devices)
        counts = {"rnn_rpc": 2, "ddp_rpc": with_a_server, "parameter_server": with_a_server}
        every_device = (
            min(2, machine.devices) if name == "local_sgd" else machine.devices
        )  # The sample is small.
        job = machine.torchrun(
            counts[example.folder] if example.rpc else every_device, script, *words
        )

    printed = job.succeeds()
    require(
        not example.distributed or f"{machine.kind}:0" in printed,
        f"it did not run on {machine.kind}:0",
    )
    passed, result = example.check(out, printed)
    require(passed, result)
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
