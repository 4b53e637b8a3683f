"""Start commands, wait for what they print, and account for every process that they start."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tools.sync_support import FOLDERS as FOLDERS
from tools.sync_support import WITH_SUPPORT as WITH_SUPPORT

from . import warm

ROOT = Path(__file__).resolve().parents[2]
SERIES = ROOT / "ddp_tutorial_series"
LESSONS = [SERIES / f"{n}.py" for n in ("single_gpu", "multigpu", "multigpu_torchrun", "multinode")]
LESSON_1, LESSON_2, LESSON_3, LESSON_4 = LESSONS
LESSON_5 = SERIES / "multinode_tuned.py"
MINIMAL = SERIES / "minimal.py"
ONE_FILE = SERIES / "one_file.py"
RECIPES = [SERIES / f"recipes/{name}.py" for name in ("stream", "contrastive", "gan", "plateau")]
STREAM, CONTRASTIVE, GAN, PLATEAU = RECIPES
LAUNCHER = ROOT / "launcher_example/example.py"
RNN, HYBRID = ROOT / "rnn_rpc/main.py", ROOT / "ddp_rpc/main.py"
HOSTED = ROOT / "parameter_server/rpc_parameter_server.py"
BATCH_UPDATE = ROOT / "parameter_server/batch_update_server.py"
ALL_TO_ALL, LOCAL_SGD = ROOT / "ddp_rpc/all_to_all.py", ROOT / "parameter_server/local_sgd.py"
SPARSE = ROOT / "parameter_server/sparse_rpc_benchmark.py"
LLM = ROOT / "llm_tutorial_series"
LLM_LESSONS = [LLM / f"{name}.py" for name in ("single_gpu", "fsdp", "tensor_parallel", "pipeline")]
ALONE, FSDP, TENSOR, PIPELINE = LLM_LESSONS
CONTEXT = LLM / "context_parallel.py"
EXPERT = LLM / "expert_parallel.py"
LIMIT = 400  # It only ends a test that hangs. Each promise's own bound is given where it is tested.
# A port that the kernel chose could go to another job before ours listens on it. So each of
# pytest's workers has its own, below those that the kernel hands out.
FIRST_PORT = 10_000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
PORTS = iter(range(FIRST_PORT, FIRST_PORT + 500))


def until(condition, what, seconds=LIMIT):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"waited {seconds} s for {what() if callable(what) else what}"
        )
        time.sleep(0.03)
    return result


def free_port():
    for port in PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("this worker has no port left")


def first_lines(source, lines, directory):
    (path := directory / source.name).write_text(
        "".join(source.read_text().splitlines(keepends=True)[:lines])
    )
    return path


def with_value(words, flag, value):
    """The same flags, with another value for one that may not be given twice."""
    place = words.index(flag) + 1
    return [*words[:place], value, *words[place + 1 :]]


class Job:
    def __init__(self, command, environment, cwd, log, cold):
        self.command = [str(word) for word in command]
        self.files = log.with_suffix(".out"), log.with_suffix(".err")
        for path in self.files:
            path.touch()
        if cold:
            with open(self.files[0], "ab") as out, open(self.files[1], "ab") as err:
                self.process = subprocess.Popen(
                    self.command,
                    env=environment,
                    cwd=cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                )
        else:
            self.process = warm.start(self.command[1:], environment, cwd, *self.files)
        self.pid = self.process.pid

    def __repr__(self):
        return f"{' '.join(self.command)}\n{self.output}"

    @property
    def status(self):
        return (
            self.process.poll()
            if isinstance(self.process, subprocess.Popen)
            else self.process.exitcode
        )

    @property
    def stdout(self):
        return self.files[0].read_text(errors="replace")

    @property
    def output(self):
        return self.stdout + self.files[1].read_text(errors="replace")

    @property
    def errors(self):
        return re.findall(r"^error: .*", self.output, re.MULTILINE)

    def pids(self):
        """The job's live processes, orphans too: those that write to its log."""
        found = []
        for link in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(link / "fd/2") == str(self.files[1]):
                    found.append(int(link.name))
        return found

    def wait_for(self, pattern, times=1, seconds=LIMIT):
        def printed():
            ended = self.status is not None
            matches = re.findall(pattern, self.output)
            assert len(matches) >= times or not ended, f"ended without printing {pattern!r}: {self}"
            return matches if len(matches) >= times else None

        return until(printed, lambda: f"{pattern!r} from {self}", seconds)

    def ends(self, seconds=LIMIT):
        until(lambda: self.status is not None, lambda: f"the end of {self}", seconds)
        until(lambda: not self.pids(), lambda: f"the processes left behind by {self}", 15)
        return self

    def succeeds(self, seconds=LIMIT):
        assert self.ends(seconds).status == 0, self
        return self

    def fails(self, seconds=LIMIT):
        assert self.ends(seconds).status != 0, self
        return self

    def refuses(self, *phrases, seconds=LIMIT):
        """One `error:` line with these phrases, a non-zero status, and no traceback of ours."""
        assert len(self.fails(seconds).errors) == 1, self
        assert all(str(phrase) in self.errors[0] for phrase in phrases), self
        assert not re.search(rf'File ".*/({"|".join(FOLDERS)})/.*", line', self.output), self
        return self

    def loses_a_peer(self, frozen=False, seconds=LIMIT):
        """A non-zero status, with gloo's own message."""
        message = "Timed out" if frozen else "Connection (closed|reset) by peer|Broken pipe"
        assert re.search(message, self.fails(seconds).output), self
        return self

    def signal_workers(self, name):
        for pid in set(self.pids()) - {self.pid}:
            os.kill(pid, getattr(signal, name))

    def kill(self):
        """kill -9 of every process, as when the machine is lost."""

        def gone():
            pids = self.pids()
            for pid in pids + ([self.pid] if self.status is None else []):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids and self.status is not None

        until(gone, "killed processes to go", 30)


class Launcher:
    """Starts jobs in one directory.

    They are warm (see warm.py) unless `cold`, or on a test host.
    """

    def __init__(self, directory, hardware=False):
        self.directory, self.jobs = directory, []
        self.environment = os.environ | {
            "OMP_NUM_THREADS": "1",
            # Promise 2 needs full float32, and convolutions default to TF32.
            "NVIDIA_TF32_OVERRIDE": "0",
            "PYTHON": sys.executable,
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # Or every process compiles support/ anew.
            "PYTHONPATH": str(ROOT / "tests/probes"),
        }
        if not hardware:
            self.environment |= warm.WITHOUT_GPUS
        self.always_cold = hardware

    def command(self, *words, cold=True, env=None, cwd=None, host=None, **probes):
        environment = (
            self.environment | {"TEST_PROBES": json.dumps(probes, default=str)} | (env or {})
        )
        environment = {name: str(value) for name, value in environment.items() if value is not None}
        if host:
            words, cwd = ("ip", "netns", "exec", host.name, *words), cwd or host.directory
        log = self.directory / f"job-{len(self.jobs)}"
        cold = cold or bool(host) or self.always_cold
        self.jobs.append(Job(words, environment, cwd or self.directory, log, cold))
        return self.jobs[-1]

    def python(self, *words, cold=False, **options):
        return self.command(sys.executable, *words, cold=cold, **options)

    def torchrun(
        self, processes, script, *words, flags=("--standalone", "--local-addr=127.0.0.1"), **options
    ):
        launcher = ("-m", "torch.distributed.run", f"--nproc-per-node={processes}", *flags)
        return self.python(*launcher, script, *words, **options)

    def restarting(self, restarts, processes, script, *words, **options):
        flags = ("--standalone", "--local-addr=127.0.0.1", f"--max-restarts={restarts}")
        return self.torchrun(processes, script, *words, flags=flags, cold=True, **options)

    def nodes(self, processes, script, *words, hosts=None, each=None, **options):
        """A launcher for each count in `processes`, on loopback or on test hosts.

        `each` adds options.
        """
        address, port, jobs = hosts[0].address if hosts else "127.0.0.1", free_port(), []
        for node, count in enumerate(processes):
            flags = [f"--nnodes={len(processes)}", f"--node-rank={node}"]
            flags += [f"--master-addr={address}", f"--master-port={port}"]
            interface = "eth0" if hosts else "lo"
            own = options | (each[node] if each else {})
            own["env"] = {"GLOO_SOCKET_IFNAME": interface} | own.get("env", {})
            more, host = own.pop("words", ()), hosts[node] if hosts else None
            jobs.append(self.torchrun(count, script, *words, *more, flags=flags, host=host, **own))
        return jobs

    def close(self):
        for job in self.jobs:
            job.kill()


def all_succeed(jobs):
    return [job.succeeds() for job in jobs]


def listening_addresses(pids):
    """Where these processes accept TCP connections."""
    connections = [each for each in psutil.net_connections("tcp") if each.pid in pids]
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}
