"""A real Slurm cluster of one node, in a network namespace of its own."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tools.hosts import Host, ip, namespace

from .jobs import until

CONFIGURATION = """
ClusterName=examples
SlurmctldHost={node}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName={node} NodeAddr=127.0.0.1 CPUs=2
PartitionName=test Nodes=ALL Default=YES
"""


class Cluster:
    def __init__(self, launch, host, home):
        self.launch, self.host, self.env = launch, host, {"SLURM_CONF": home / "slurm.conf"}

    def start(self, *words, **options):
        return self.launch.command(*words, host=self.host, env=self.env, **options)

    def ask(self, *words):
        command = ["ip", "netns", "exec", self.host.name, *words]
        return subprocess.run(
            command, env=os.environ | self.env, capture_output=True, text=True, timeout=60
        ).stdout

    def state(self, job):
        return self.ask(
            "squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}"
        ).strip()


@contextlib.contextmanager
def one_node_cluster(launch):
    if missing := [
        name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)
    ]:
        pytest.skip(f"Slurm is not installed: no {missing[0]}")
    with namespace() as name, tempfile.TemporaryDirectory() as directory:
        # Or getaddrinfo finds no address.
        ip("-n", name, "address", "add", "192.0.2.1/32", "dev", "lo")
        home = Path(directory)
        (home / "slurm.conf").write_text(
            CONFIGURATION.format(node=socket.gethostname().split(".")[0], home=home)
        )
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (home / "munge.key").write_bytes(os.urandom(128))
        cluster = Cluster(launch, Host(name, "127.0.0.1", launch.directory), home)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        cluster.start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        until((home / "munge.socket").exists, "munged", 30)
        daemons = cluster.start("slurmctld", "-D"), cluster.start("slurmd", "-D")
        until(lambda: "idle" in cluster.ask("sinfo"), lambda: f"an idle node: {daemons}", 60)
        try:
            yield cluster
        finally:
            cluster.ask("scancel", "--user=root")
            until(lambda: not cluster.ask("squeue", "--noheader"), "Slurm's jobs to end", 90)
            launch.close()
