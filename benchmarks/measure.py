"""Launch one script under torchrun, and measure it from outside and from the results that it writes."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
MOST_SECONDS = 1800


@dataclass
class Run:
    """`script` is in `folder`, or in peers/, from where it can import what that folder has."""

    folder: str
    script: str
    processes: int
    arguments: list[Any]
    samples_a_step: int = 0

    def command(self) -> list[str]:
        home = "benchmarks" if self.script.startswith("peers/") else self.folder
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher += [f"--nproc-per-node={self.processes}"]
        return [sys.executable, *launcher, str(ROOT / home / self.script), *map(str, self.arguments)]


def measure(run: Run) -> dict[str, Any]:
    # One thread a process, for everyone: two ranks then have a core each, and one rank has one core.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / run.folder)}
    with tempfile.TemporaryDirectory() as directory:
        command, log, epochs_done_at = [*run.command(), "--out", directory], [], []
        start = time.perf_counter()
        job = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        alarm = threading.Timer(MOST_SECONDS, job.terminate)
        alarm.start()
        try:
            for line in job.stdout or ():
                log.append(line)
                if re.match(r"epoch \d+ \|", line):
                    epochs_done_at.append(time.perf_counter() - start)
            _, status, usage = os.wait4(job.pid, 0)  # Unlike wait(), this tells the largest process's peak.
        finally:
            alarm.cancel()
            job.terminate()
        if status:
            sys.exit(f"{''.join(log)}\nerror: {run.script} failed. Its output is above.")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        found = {"seconds": time.perf_counter() - start, "peak_mb": peak / 1e6}
        return found | read_results(run, Path(directory), epochs_done_at)


def read_results(run: Run, out: Path, epochs_done_at: list[float]) -> dict[str, Any]:
    if (out / "benchmark.json").exists():
        trainers = json.loads((out / "benchmark.json").read_text())["trainers"]
        medians = {name: {k: v["median"] for k, v in t["metrics"].items()} for name, t in trainers.items()}
        return {"trainers": medians}
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    times = zip(rows, epochs_done_at, strict=True)
    # The first epoch warms up, and counts only if it is the only one.
    speed = statistics.harmonic_mean([row["samples_per_s"] for row in rows[1:] or rows])
    return {
        "samples_per_s": speed,
        "step_ms": 1000 * run.samples_a_step / speed,
        "start_up_s": epochs_done_at[0] - rows[0]["step"] * run.samples_a_step / rows[0]["samples_per_s"],
        "train_loss": rows[-1]["train_loss"],
        "seconds_to_90": next((at for row, at in times if row.get("test_accuracy", 0) >= 0.9), None),
        **{f"{path.stem}_bytes": path.stat().st_size for path in out.glob("*.pt")},
    }
