"""Run each job as two nodes, in network namespaces that a slow cable joins.

It needs root and iproute2.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from job import MOST_SECONDS, Run
from rounds import Findings

from tools.hosts import Host, two_hosts


def epochs_of(run: Run, hosts: list[Host], out: Path) -> list[dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        jobs = []
        for node, host in enumerate(hosts):
            where = ["--nnodes=2", f"--node-rank={node}", f"--master-addr={hosts[0].address}"]
            command = ["ip", "netns", "exec", host.name, *run.command(0, where), "--out", str(out)]
            environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0"}
            jobs.append(subprocess.Popen(command, env=environment, cwd=host.directory))
            stack.callback(jobs[-1].kill)
        if any(job.wait(MOST_SECONDS) for job in jobs):
            sys.exit(f"error: {run.script} failed. Its output is above.")
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def tokens_over_a_slow_link(runs: dict[str, Run], _rounds: int) -> Findings:
    """Each run's speed after its first evaluation."""
    with tempfile.TemporaryDirectory() as directory, two_hosts(Path(directory)) as hosts:
        for host in hosts:
            host.limit("100mbit")
        last = {
            name: epochs_of(run, hosts, Path(directory, name))[-1] for name, run in runs.items()
        }
    return {name: [{"tokens_per_s": row["tokens_per_s"]}] for name, row in last.items()}


def over_a_slow_link(runs: dict[str, Run], _rounds: int) -> Findings:
    """Each epoch's accuracy, and the seconds of training up to its end."""
    found: Findings = {}
    with tempfile.TemporaryDirectory() as directory, two_hosts(Path(directory)) as hosts:
        for host in hosts:
            host.limit("100mbit")
        for name, run in runs.items():
            rows = epochs_of(run, hosts, Path(directory, name))
            seconds = 0
            found[name] = []
            for row in rows:
                seconds += rows[0]["step"] * run.samples_a_step / row["samples_per_s"]
                found[name].append({"accuracy": row["test_accuracy"], "seconds": seconds})
    return found
