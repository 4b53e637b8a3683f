"""What script_checker costs: its time beside one plain launch, and the watcher's memory."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from job import MOST_SECONDS, ROOT, Run
from rounds import Findings

CHECK = [sys.executable, str(ROOT / "script_checker/check.py")]


def timed(command: list[str], directory: str, status: int = 0) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(
        command,
        cwd=directory,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=MOST_SECONDS,
    )
    if done.returncode != status:
        sys.exit(f"{done.stdout}\nerror: {' '.join(command)} failed. Its output is above.")
    return time.perf_counter() - start, done.stdout


def check_and_launch(run: Run) -> dict[str, Any]:
    """A script with one process is one that starts two of its own."""
    script = ROOT / run.folder / run.script
    words = [str(word) for word in run.arguments]
    shares = [re.sub(r"\{share:(\d+)\}", lambda m: str(int(m[1]) // 2), word) for word in words]
    with tempfile.TemporaryDirectory() as directory:
        check_seconds, _ = timed([*CHECK, str(script), *words], directory)
        # The sample is written for CUDA, so its plain launch is of the same text for the CPU.
        if run.folder == "script_checker":
            text = script.read_text().replace('"nccl"', '"gloo"').replace('"cuda"', '"cpu"')
            text = re.sub(r"torch.cuda.set_device.*|\.cuda\([^)]*\)|\.to\(gpu\)", "", text)
            script = Path(directory, script.name)
            script.write_text(text.replace(", device_ids=[gpu]", ""))
        launcher = [sys.executable]
        if run.processes > 1:
            launcher += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            launcher += [f"--nproc-per-node={run.processes}"]
        launch_seconds, _ = timed([*launcher, str(script), *shares], directory)
    return {"check_s": check_seconds, "launch_s": launch_seconds}


def watcher_memory(steps: int) -> dict[str, Any]:
    """The peer fails on purpose at its end, so that the checker shows what it printed."""
    script = str(ROOT / "benchmarks/peers/watched.py")
    with tempfile.TemporaryDirectory() as directory:
        _, printed = timed([*CHECK, "--steps", str(steps + 1), script, str(steps)], directory, 2)
    peak, records = re.findall(r"peak (\d+) KiB, records (\d+) bytes", printed)[0]
    record_bytes = int(records) / steps / 2
    return {"steps": steps, "peak_mb": int(peak) * 1024 / 1e6, "record_bytes": record_bytes}


def checks_and_launches(runs: dict[str, Run], rounds: int) -> Findings:
    found = {name: [check_and_launch(run) for _ in range(rounds)] for name, run in runs.items()}
    return found | {"memory": [watcher_memory(200), watcher_memory(2000)]}
