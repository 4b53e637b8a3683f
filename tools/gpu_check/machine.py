"""Find this machine's accelerators, and run bounded jobs on them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SERIES = ROOT / "ddp_tutorial_series"
MOST_SECONDS = 300
AS_ITS_OWN_NODE = Path(__file__).with_name("as_its_own_node.py")
# Run in another process, so that this one holds no device while the jobs do.
DESCRIBE = """
import json, platform, torch, torch.distributed as dist
from support.runtime import has_backend
kind = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
found = {"problem": None}
if kind is None:
    found["problem"] = "PyTorch finds no accelerator here that it can use"
elif not has_backend(kind):
    found["problem"] = f"this PyTorch has no distributed backend for {kind}"
if not found["problem"]:
    backend, module = dist.get_default_backend_for_device(kind), torch.get_device_module(kind)
    version = ".".join(map(str, torch.cuda.nccl.version())) if backend == "nccl" else ""
    found["kind"], found["backend"] = kind, backend
    found["names"] = [module.get_device_name(i) for i in range(torch.accelerator.device_count())]
    cards = map(module.get_device_properties, range(len(found["names"])))
    found["least_memory"] = min(getattr(card, "total_memory", 0) for card in cards)
    found["software"] = (
        f"torch {torch.__version__}, {f'{backend} {version}'.strip()}, "
        f"Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}"
    )
print(json.dumps(found))
"""


class Failed(Exception):
    """A check did not hold."""


class NotRun(Exception):
    """A check needs something that this machine lacks."""


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise Failed(problem)


def wait(ready: Callable[[], Any], what: str, seconds: float = MOST_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not ready():
        require(time.monotonic() < deadline, f"waited {seconds:g} s for {what}")
        time.sleep(0.05)


class Job:
    def __init__(self, words: list[Any], log: Path, environment: dict[str, str]) -> None:
        self.out = log.with_suffix(".out")
        self.err = log.with_suffix(".err")
        with open(self.out, "w") as out, open(self.err, "w") as err:
            command = [sys.executable, *map(str, words)]
            self.process = subprocess.Popen(
                command, cwd=log.parent, env=environment, stdout=out, stderr=err
            )

    @property
    def printed(self) -> str:
        return self.out.read_text(errors="replace")

    @property
    def output(self) -> str:
        return self.printed + self.err.read_text(errors="replace")

    def workers(self) -> list[int]:
        """The live processes that write to this job's log, other than its launcher."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (process / "fd/2").readlink() == self.err and int(
                    process.name
                ) != self.process.pid:
                    found.append(int(process.name))
        return sorted(found)

    def prints(self, text: str) -> None:
        wait(
            lambda: text in self.printed or self.process.poll() is not None,
            f"{text!r} in {self.out.name}",
        )
        require(text in self.printed, self.cause())

    def prints_more_or_ends(self) -> None:
        size = self.out.stat().st_size
        wait(
            lambda: self.out.stat().st_size > size or self.process.poll() is not None,
            f"more output in {self.out.name}",
        )

    def ends(self, seconds: float) -> int:
        wait(lambda: self.process.poll() is not None, f"the end of {self.out.stem}", seconds)
        wait(lambda: not self.workers(), f"the workers of {self.out.stem} to go", 30)
        return self.process.returncode

    def succeeds(self) -> str:
        """Only silence counts as a hang, because a slow device may need any time to finish."""
        while self.process.poll() is None:
            self.prints_more_or_ends()
        require(self.ends(0) == 0, self.cause())
        return self.printed

    def warnings(self) -> list[str]:
        lines = self.err.read_text(errors="replace").splitlines()
        return [line for line in lines if re.search(r"\wWarning: ", line)]

    def cause(self) -> str:
        lines = re.findall(
            r"^(?:\[rank\d+\]: )?(error: .*|[\w.]*Error: .+)", self.output, re.MULTILINE
        )
        return (
            f"{lines[0][:200] if lines else f'exit status {self.process.poll()}'} ({self.err.name})"
        )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        for pid in self.workers():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


class Machine:
    def __init__(self) -> None:
        asked = subprocess.run(
            [sys.executable, "-c", DESCRIBE],
            cwd=SERIES,
            capture_output=True,
            text=True,
            timeout=MOST_SECONDS,
        )
        require(
            asked.returncode == 0,
            f"PyTorch cannot describe this machine: {asked.stderr.strip()[-300:]}",
        )
        found = json.loads(asked.stdout.splitlines()[-1])
        if found["problem"]:
            raise NotRun(found["problem"])
        self.kind, self.backend, self.names, self.software = (
            found[k] for k in ("kind", "backend", "names", "software")
        )
        self.devices = len(self.names)
        self.ranks = max(2, self.devices)  # With one rank, no collective would send anything.
        self.least_memory = found["least_memory"]
        self.directory = Path.cwd()
        self.jobs: list[Job] = []

    def python(self, *words: Any, **variables: str) -> Job:
        threads = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        script = next(w for w in words if isinstance(w, Path) and w != AS_ITS_OWN_NODE)
        log = self.directory / f"{len(self.jobs):02}-{script.stem}"
        self.jobs.append(Job(list(words), log, threads | dict(os.environ) | variables))
        return self.jobs[-1]

    def torchrun(self, processes: int, script: Path, *words: Any, **variables: str) -> Job:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        return self.python(*launcher, f"--nproc-per-node={processes}", script, *words, **variables)

    def on_devices(self, ranks: int, script: Path, *words: Any, **variables: str) -> Job:
        """Each rank has its own device, unless there is only one, which they then share."""
        words += ("--device", self.kind)
        if ranks > self.devices:
            return self.torchrun(ranks, AS_ITS_OWN_NODE, script, *words, **variables)
        return self.torchrun(ranks, script, *words, **variables)

    def metrics(self, out: str) -> list[dict[str, Any]]:
        return [
            json.loads(line)
            for line in (self.directory / out / "metrics.jsonl").read_text().splitlines()
        ]

    def end_jobs(self) -> None:
        for job in self.jobs:
            job.kill()
