"""slurm/sbatch_run.sh under real Slurm, on one node."""

import shutil

from harness.jobs import LESSON_4, SERIES, until
from harness.results import assert_same_run
from harness.slurm import one_node_cluster


def test_a_warned_job_saves_is_requeued_and_finishes(small, launch, tmp_path):
    folder = shutil.copytree(SERIES, tmp_path / "my folder")
    words = [12, "--data", small, "--out", "out $1 'x'"]
    with one_node_cluster(launch) as cluster:
        submit = cluster.start("sbatch", "--parsable", "--nodes=1", "slurm/sbatch_run.sh", *words, cwd=folder)
        job = submit.succeeds().stdout.strip()
        log = folder / f"slurm-{job}.out"
        until(lambda: log.exists() and "epoch 1" in log.read_text(), lambda: f"training: {launch.jobs}")

        cluster.ask("scancel", "--batch", "--signal=USR1", job)  # What --signal=B:USR1@120 sends.
        until(lambda: cluster.state(job) == "PENDING", log.read_text, 90)
        assert "Stopped by SIGTERM and saved at step" in log.read_text()
        # Cut Slurm's two-minute delay short. Not to nothing: it takes a launch in the same second as the
        # requeue for the old one, and refuses it with "Job credential revoked".
        cluster.ask("scontrol", "update", f"JobId={job}", "StartTime=now+5")
        until(lambda: cluster.state(job) in ("COMPLETED", "FAILED"), log.read_text)
        assert cluster.state(job) == "COMPLETED", launch.jobs
    assert log.read_text().count("Resuming from") == 1
    launch.torchrun(2, LESSON_4, *words, "--out", "unbroken").succeeds()
    assert_same_run(folder / words[-1], tmp_path / "unbroken")
