"""Run one script under torchrun, pause it, and measure it from outside."""

import contextlib
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
MOST_SECONDS = 1800
EPOCHS = "{epochs}"  # In a run's arguments: as many as the rounds need.


@dataclass
class Run:
    """`script` is in `folder`, or in peers/, from where it can import what that folder has."""

    folder: str
    script: str
    processes: int
    arguments: list[Any]
    samples_a_step: int = 0
    # For a script that counts steps, an epoch is the stretch between two evaluations.
    steps_an_epoch: int = 1
    out: Path | None = None  # For a run that resumes another.

    def command(
        self, epochs: int, where: Sequence[str] = ("--standalone", "--local-addr=127.0.0.1")
    ) -> list[str]:
        script = (
            ROOT / ("benchmarks" if self.script.startswith("peers/") else self.folder) / self.script
        )
        launcher = ["-m", "torch.distributed.run", *where]
        words = [
            str(epochs * self.steps_an_epoch if word == EPOCHS else word) for word in self.arguments
        ]
        return [
            sys.executable,
            *launcher,
            f"--nproc-per-node={self.processes}",
            str(script),
            *words,
        ]


class Job(contextlib.AbstractContextManager):
    def __init__(self, run: Run, epochs: int = 0) -> None:
        self.run = run
        self.directory = tempfile.TemporaryDirectory()
        self.out = run.out or Path(self.directory.name)
        self.start = time.perf_counter()
        self.log: list[str] = []
        self.epochs_done_at: list[float] = []
        self.events: queue.Queue[str] = queue.Queue()
        self.workers: list[psutil.Process] = []
        search = os.pathsep.join(
            filter(None, [str(ROOT / run.folder), os.environ.get("PYTHONPATH")])
        )
        self.launcher = subprocess.Popen(
            [*run.command(epochs), "--out", str(self.out)],
            cwd=self.directory.name,
            # One thread a process, for everyone: two ranks then have a core each, and one rank has
            # one core.
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": search},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.listener = threading.Thread(target=self.listen, daemon=True)
        self.listener.start()

    def __exit__(self, *_: object) -> None:
        self.tell_workers("kill")
        self.launcher.terminate()
        self.launcher.wait()
        self.directory.cleanup()

    def listen(self) -> None:
        for line in self.launcher.stdout or ():
            self.log.append(line)
            if re.match(r"(epoch|step) \d+ \|", line):
                self.epochs_done_at.append(time.perf_counter() - self.start)
                self.events.put("epoch")
        self.events.put("end")

    def tell_workers(self, action: str) -> None:
        for worker in self.workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(worker, action)()

    def require(self, condition: bool) -> None:
        if not condition:
            sys.exit(
                f"{''.join(self.log)}\nerror: {self.run.script} failed or hung. Its output is "
                "above."
            )

    def next_event(self, seconds: float) -> str | None:
        try:
            return self.events.get(timeout=seconds)
        except queue.Empty:
            return None

    def warm_up(self) -> None:
        """Run to the end of the first epoch, and pause."""
        # Not launcher.poll(), which would reap a short job before finish() can.
        while not self.workers and self.listener.is_alive():
            # Found beforehand, so that the pause is prompt.
            children = psutil.Process(self.launcher.pid).children()
            self.workers = children if len(children) == self.run.processes else []
            self.require(time.perf_counter() - self.start < MOST_SECONDS)
            time.sleep(0.2)
        self.require(self.next_event(MOST_SECONDS) == "epoch")
        self.tell_workers("suspend")

    def take_turn(self, seconds: float) -> tuple[float, bool]:
        """Run for that long, or to the end of the epoch.

        Returns the time taken, and whether it ended.
        """
        start = time.perf_counter()
        self.tell_workers("resume")
        event = self.next_event(seconds)
        self.tell_workers("suspend")
        self.require(event != "end")
        return time.perf_counter() - start, event == "epoch"

    def rows(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().splitlines()]

    @property
    def samples_an_epoch(self) -> int:
        return self.rows()[0]["step"] * self.run.samples_a_step

    @property
    def first_epoch_seconds(self) -> float:
        # A recipe prints its row before it writes it, and may have been paused in between.
        rows = self.rows() if (self.out / "metrics.jsonl").exists() else []
        row = rows[0] if rows else {}
        rate = row.get("samples_per_s") or row.get("tokens_per_s")
        # A recipe logs no rate, so its start-up counts too.
        return self.samples_an_epoch / rate if rate else self.epochs_done_at[0]

    def finish(self) -> dict[str, Any]:
        self.tell_workers("resume")
        while (event := self.next_event(MOST_SECONDS)) != "end":
            self.require(event is not None)
        # Unlike wait(), it tells the largest process's peak.
        _, status, usage = os.wait4(self.launcher.pid, 0)
        self.require(status == 0)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        found = {"seconds": time.perf_counter() - self.start, "peak_mb": peak / 1e6}
        found |= {f"{path.stem}_bytes": path.stat().st_size for path in self.out.glob("*.pt")}
        if ranks := [json.loads(path.read_text()) for path in self.out.glob("figures-*.json")]:
            return found | {name: sum(figures[name] for figures in ranks) for name in ranks[0]}
        if (self.out / "benchmark.json").exists():
            trainers = json.loads((self.out / "benchmark.json").read_text())["trainers"]
            medians = {
                name: {k: v["median"] for k, v in t["metrics"].items()}
                for name, t in trainers.items()
            }
            return found | {"trainers": medians}
        times = zip(self.rows(), self.epochs_done_at, strict=True)
        return found | {
            "start_up_s": self.epochs_done_at[0] - self.first_epoch_seconds,
            "first_epoch_s": self.first_epoch_seconds,
            "train_loss": self.rows()[-1]["train_loss"],
            "seconds_to_90": next(
                (at for row, at in times if row.get("test_accuracy", 0) >= 0.9), None
            ),
        }
