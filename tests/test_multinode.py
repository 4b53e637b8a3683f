"""Lesson 4: signals, kills, separate disks, and nodes that come and go."""

import os
import re
import shutil
import signal
import time

import pytest

from harness.jobs import LESSON_3, LESSON_4, LESSON_5, all_succeed, free_port
from harness.results import assert_close, assert_same_run, metrics, snapshot

both_lessons = pytest.mark.parametrize("lesson", [LESSON_4, LESSON_5], ids=lambda path: path.stem)
COUNT_LOADS = """
import os, torch
select = torch.Tensor.index_select
def counted(self, *words):
    if self.dim() == 4 and len(self) == 607:
        os.write(1, b"loaded a batch\\n")
    return select(self, *words)
torch.Tensor.index_select = counted
"""


@pytest.fixture(scope="module")
def words(small):
    return [2, "--data", small, "--global_batch_size", 24, "--out", "out"]


@pytest.fixture(scope="module")
def unbroken(launch_once, words):
    """Three ranks with dropout and Adam: two epochs of 25 steps."""
    launch_once.torchrun(3, LESSON_4, *words).succeeds()
    return launch_once.directory / "out"


@both_lessons
@pytest.mark.parametrize(
    ("signals", "rank", "step"),
    [(["SIGTERM"], 1, 7), (["SIGINT"], "all", 24), (["SIGUSR1", "SIGUSR1"], 2, 31)],
    ids=["one worker", "all, at an epoch's last step", "twice"],
)
@pytest.mark.ci_cases(
    "one worker-multinode", "all, at an epoch's last step-multinode_tuned", "twice-multinode"
)
def test_a_signal_loses_no_step(lesson, signals, rank, step, unbroken, words, launch, tmp_path):
    job = launch.torchrun(
        3, lesson, *words, fault={"do": signals, "rank": rank, "step": step}
    ).fails()
    saved = snapshot(tmp_path / "out")["STEP"]
    assert saved in (step, step + 1) and re.search(r"exitcode *: 75", job.output)
    assert f"Stopped by {signals[0]} and saved at step {saved}. Run the same command" in job.stdout
    assert "A traceback from the launcher is expected" in job.stdout
    job = launch.torchrun(3, lesson, *words, patch={"code": COUNT_LOADS}).succeeds()
    assert job.stdout.count("loaded a batch") == 3 * (1 + 50 - saved)  # With the warm-up.
    assert_same_run(tmp_path / "out", unbroken)


@pytest.mark.quick
def test_one_rank_stops_too(words, launch):
    job = launch.torchrun(1, LESSON_4, *words, fault={"do": ["SIGTERM"], "step": 7}).fails()
    assert "Stopped by SIGTERM and saved at step 7." in job.stdout


@pytest.mark.quick
def test_the_vote_is_silent_until_needed_and_outlasts_the_timeout(words, launch):
    code = """
import os, time, torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(lambda *_: time.sleep(0.2))
real = dist.all_reduce
dist.all_reduce = lambda *a, **k: (os.write(1, b"all-reduce\\n"), real(*a, **k))[1]
"""
    fault = {"do": ["SIGTERM"], "rank": 1, "step": 30}
    job = launch.torchrun(
        2, LESSON_4, *words, "--timeout", 4, patch={"code": code}, fault=fault
    ).fails()
    assert re.search("saved at step 3[01]", job.stdout) and job.stdout.count("all-reduce") == 2


def test_a_signal_to_torchrun_reaches_the_workers(words, launch, tmp_path):
    job = launch.torchrun(2, LESSON_4, 1000, *words[1:], cold=True)
    job.wait_for(r"epoch 1 \| train")
    os.kill(job.pid, signal.SIGTERM)
    job.fails(30)
    assert f"saved at step {snapshot(tmp_path / 'out')['STEP']}." in job.stdout


@both_lessons
def test_kill_in_mid_epoch(lesson, unbroken, words, launch, tmp_path):
    words = [*words, "--save_every_steps", 4]
    launch.torchrun(3, lesson, *words, fault={"do": ["SIGKILL"], "rank": 1, "step": 35}).fails()
    assert (snapshot(tmp_path / "out")["EPOCHS_RUN"], snapshot(tmp_path / "out")["SAMPLES"]) == (
        1,
        7 * 24,
    )
    launch.torchrun(3, LESSON_3, *words[:3], "--out", "out").refuses("mid-epoch")
    launch.torchrun(3, lesson, *words).succeeds()
    assert_same_run(tmp_path / "out", unbroken)


@pytest.mark.quick
def test_a_global_batch_that_the_world_size_does_not_divide(words, launch, tmp_path):
    words = [*words, "--global_batch_size", 23, "--optimizer", "sgd", "--dropout", 0]
    launch.torchrun(1, LESSON_4, *words, "--out", "one").succeeds()
    launch.torchrun(3, LESSON_4, *words).succeeds()
    assert_close(tmp_path / "out", tmp_path / "one", 1e-4)


def test_two_hosts_equal_one_and_each_keeps_a_copy(unbroken, words, hosts, launch):
    all_succeed(launch.nodes([2, 1], LESSON_4, *words, hosts=hosts))
    for host in hosts:
        assert_same_run(host.directory / "out", unbroken)


def test_a_shared_disk_has_one_writer(unbroken, words, launch, tmp_path):
    (tmp_path / "other name").symlink_to(tmp_path)
    watch = (
        "import os; real = os.replace; os.replace = lambda *paths: (print('renamed'), real(*paths))"
    )
    each = [{}, {"words": ["--out", "other name/out"]}]
    jobs = all_succeed(launch.nodes([1, 2], LESSON_4, *words, each=each, patch={"code": watch}))
    assert ["renamed" in job.stdout for job in jobs] == [True, False]
    assert_same_run(tmp_path / "out", unbroken)


@pytest.mark.parametrize("first_disk", ["lost", "stale"])
def test_the_newest_snapshot_is_found_on_any_node(first_disk, unbroken, words, launch, tmp_path):
    each = [{"words": ["--out", name]} for name in "ab"]
    for job in launch.nodes(
        [2, 1], LESSON_4, *words, each=each, fault={"do": ["SIGTERM"], "step": 30}
    ):
        job.fails()
    shutil.rmtree(tmp_path / "a")
    if first_disk == "stale":
        launch.torchrun(3, LESSON_4, 1, *words[1:], "--out", "a").succeeds()
    first, _ = all_succeed(launch.nodes([2, 1], LESSON_4, *words, each=each))
    assert re.search(r"Resuming from b/snapshot.pt: .* step 3[01]", first.stdout)
    for name in "ab":
        assert_same_run(tmp_path / name, unbroken)


def test_nodes_that_disagree_are_refused(words, launch):
    for job in launch.nodes([1, 1], LESSON_4, *words, each=[{}, {"words": ["--seed", 1]}]):
        job.refuses("rank 0 has seed 0, but rank 1 has 1")


def test_two_nodes_then_one_then_two(small, hosts, launch, tmp_path):
    words = [2, "--data", small, "--global_batch_size", 24, "--optimizer", "sgd", "--dropout", 0]
    words += ["--save_every_steps", 1, "--out", "out"]
    launch.torchrun(1, LESSON_4, *words).succeeds()
    port = free_port()

    def start(host, **probes):
        flags = ["--nnodes=1:2", "--max-restarts=10", "--rdzv-backend=c10d", "--rdzv-id=job"]
        flags += [f"--rdzv-endpoint={hosts[0].address}:{port}", f"--local-addr={host.address}"]
        flags += [
            f"--rdzv-conf=is_host={int(host is hosts[0])},last_call_timeout=3,keep_alive_interval=1"
        ]
        env = {"GLOO_SOCKET_IFNAME": "eth0", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
        return launch.torchrun(1, LESSON_4, *words, flags=flags, host=host, env=env, **probes)

    # The job is short, so hold it while there is one node, until torchrun signals a change.
    hold = """
import os, signal, time
from torch.optim.optimizer import register_optimizer_step_post_hook
steps = []
def hold(*_):
    steps.append(1)
    if os.environ["WORLD_SIZE"] == "1" and len(steps) == 5:
        print("training alone")
        vote, deadline = signal.getsignal(signal.SIGTERM).__self__, time.monotonic() + 180
        while not vote._received and time.monotonic() < deadline:
            time.sleep(0.05)
register_optimizer_step_post_hook(hold)
"""
    stays = start(hosts[0], patch={"code": hold})
    leaves = start(hosts[1], fault={"do": ["pause"], "rank": "all", "step": 10})
    leaves.wait_for("fault")
    alone = stays.output.count("training alone")
    leaves.kill()
    lost = time.monotonic()
    stays.wait_for("training alone", times=alone + 1)
    print(f"training again after {time.monotonic() - lost:.1f} s")
    shutil.rmtree(hosts[1].directory / "out")
    all_succeed([start(hosts[1]), stays])

    sizes = "".join(re.findall(r"world size (\d)", "".join(job.stdout for job in launch.jobs[1:])))
    assert "1" in sizes and sizes.count("2") >= 2
    for host in hosts:
        assert_close(host.directory / "out", tmp_path / "out", 1e-4)
        assert [(r["epoch"], r["world_size"]) for r in metrics(host.directory / "out")] == [
            (1, 2),
            (2, 2),
        ]


def test_a_damaged_copy_gives_way_to_another_nodes(unbroken, words, launch, tmp_path):
    each = [{"words": ["--out", name]} for name in "ab"]
    all_succeed(launch.nodes([2, 1], LESSON_4, 1, *words[1:], each=each))
    for path in (tmp_path / "a").glob("snapshot*"):
        os.truncate(path, 1000)
    first, _ = all_succeed(launch.nodes([2, 1], LESSON_4, *words, each=each))
    assert (
        "a/snapshot.pt is damaged" in first.output and "Resuming from b/snapshot.pt" in first.stdout
    )
    for name in "ab":
        assert_same_run(tmp_path / name, unbroken)
