"""slurm/sbatch_run.sh under real Slurm on one node, and with stand-ins for Slurm on two."""

import contextlib
import os
import shutil

import pytest

from harness.jobs import FSDP, LESSON_4, LLM, SERIES, until
from harness.llamas import after, assert_same_model, edited_series
from harness.results import assert_same_run, metrics
from harness.slurm import one_node_cluster
from harness.tokens import stored


def test_a_warned_job_saves_is_requeued_and_finishes(small, launch, tmp_path):
    folder = shutil.copytree(SERIES, tmp_path / "my folder")
    words = [12, "--data", small, "--out", "out $1 'x'"]
    with one_node_cluster(launch) as cluster:
        submit = cluster.start(
            "sbatch", "--parsable", "--nodes=1", "slurm/sbatch_run.sh", *words, cwd=folder
        )
        job = submit.succeeds().stdout.strip()
        log = folder / f"slurm-{job}.out"
        until(
            lambda: log.exists() and "epoch 1 | train" in log.read_text(),
            lambda: f"training: {launch.jobs}",
        )

        cluster.ask("scancel", "--batch", "--signal=USR1", job)  # What --signal=B:USR1@600 sends.
        until(lambda: cluster.state(job) == "PENDING", log.read_text, 90)
        assert "Stopped by SIGTERM and saved at step" in log.read_text()
        # Cut Slurm's two-minute delay short. Not to nothing: it takes a launch in the same second
        # as the requeue for the old one, and refuses it with "Job credential revoked".
        cluster.ask("scontrol", "update", f"JobId={job}", "StartTime=now+5")
        until(lambda: cluster.state(job) in ("COMPLETED", "FAILED"), log.read_text)
        assert cluster.state(job) == "COMPLETED", launch.jobs
    assert log.read_text().count("Resuming from") == 1
    launch.torchrun(2, LESSON_4, *words, "--out", "unbroken").succeeds()
    assert_same_run(folder / words[-1], tmp_path / "unbroken")


@pytest.mark.exhaustive
def test_a_llama_job_with_a_slow_save_is_requeued(llama_job, launch, tmp_path):
    slow_save = after("if vote.should_stop():", "    __import__('time').sleep(35)", FSDP.name)
    folder = edited_series(tmp_path / "copy", slow_save)
    words = [*llama_job(), "--steps", 300, "--eval_every", 100, "--save_every_steps", 1000]
    with one_node_cluster(launch) as cluster:
        script = ["sbatch", "--parsable", "--nodes=1", "slurm/sbatch_run.sh"]
        job = cluster.start(*script, *words, "--out=out", cwd=folder).succeeds().stdout.strip()
        log = folder / f"slurm-{job}.out"
        until(lambda: log.exists() and "  step 10 " in log.read_text(), lambda: f"{launch.jobs}")
        cluster.ask("scancel", "--batch", "--signal=USR1", job)
        until(lambda: cluster.state(job) == "PENDING", log.read_text, 120)
        cluster.ask("scontrol", "update", f"JobId={job}", "StartTime=now+5")
        until(lambda: cluster.state(job) in ("COMPLETED", "FAILED"), log.read_text)
    assert "Stopped by SIGTERM and saved" in log.read_text() and "Resuming" in log.read_text()
    launch.torchrun(2, FSDP, *words, "--out", "unbroken").succeeds()
    assert_same_model(folder / "out", tmp_path / "unbroken", 0)


@pytest.mark.parametrize("is_progress", [False, True], ids=["nothing new", "new tokens"])
@pytest.mark.ci_cases("nothing new")
def test_only_progress_leads_to_a_requeue(is_progress, launch, tmp_path):
    """Each job is held up by a record in the cache, which is a pipe. One first makes a part."""
    folder = shutil.copytree(LLM, tmp_path / "copy", ignore=shutil.ignore_patterns("runs"))
    cache = tmp_path / "the cache"
    stored([LLM / "sample_data/sentences.txt"], cache)
    (record,) = cache.glob("*.json")
    record.unlink()
    os.mkfifo(record)
    words = ["--cache_dir", cache, "--data", *["README.md"] * is_progress, "sample_data"]

    def is_being_read():
        with contextlib.suppress(OSError):
            held.callback(os.close, os.open(record, os.O_WRONLY | os.O_NONBLOCK))
            return True

    with contextlib.ExitStack() as held, one_node_cluster(launch) as cluster:
        script = ["sbatch", "--parsable", "--nodes=1", "slurm/sbatch_run.sh"]
        job = cluster.start(*script, *words, cwd=folder).succeeds().stdout.strip()
        log = folder / f"slurm-{job}.out"
        until(is_being_read, lambda: f"{launch.jobs}")
        cluster.ask("scancel", "--batch", "--signal=USR1", job)
        until(lambda: cluster.state(job) in ("PENDING", "FAILED"), log.read_text, 90)
        assert (cluster.state(job) == "PENDING") == is_progress
    assert ("saved nothing new" in log.read_text()) != is_progress


@pytest.mark.exhaustive
def test_two_nodes_whose_names_resolve_to_loopback(small, hosts, launch, tmp_path):
    first, second = hosts
    stand_ins = {
        "hostname": "echo localhost",
        "scontrol": f"""
case $2-$3 in
  hostnames-*) printf 'a\\nb\\n' ;;
  node-a) echo "NodeAddr={first.address} State=IDLE" ;;
  node-b) echo "NodeAddr={second.address} State=IDLE" ;;
esac""",
        "srun": f"""
echo "srun $1 $2 $3"
shift 4
SLURMD_NODENAME=b nsenter --net=/run/netns/{second.name} "$@" &
"$@" && wait $!""",
    }
    (tmp_path / "bin").mkdir()
    for name, script in stand_ins.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    slurm = dict(JOB_ID=1, JOB_NUM_NODES=2, JOB_NODELIST="a,b", NTASKS_PER_NODE=2)
    slurm["JOB_CPUS_PER_NODE"] = "12,6(x1)"
    env = {f"SLURM_{name}": value for name, value in slurm.items()}
    env |= {
        "SLURMD_NODENAME": "a",
        "SCRIPT": LESSON_4,
        "PATH": f"{tmp_path}/bin:{launch.environment['PATH']}",
    }
    patch = {"code": "import socket; socket.gethostname = socket.getfqdn = lambda *_: 'localhost'"}
    words = ["bash", SERIES / "slurm/sbatch_run.sh", 1, "--data", small, "--out", "out"]
    job = launch.command(*words, host=first, env=env, patch=patch).succeeds()
    assert "srun --ntasks=2 --ntasks-per-node=1 --cpus-per-task=6" in job.stdout
    assert metrics(first.directory / "out")[0]["world_size"] == 4
