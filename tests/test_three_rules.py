"""A run keeps a user's file, resumes only its own job, and saves on a signal."""

import errno
import os
import shutil
import signal
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from harness.images import write_idx
from harness.jobs import (
    CONTRASTIVE,
    LESSON_3,
    LESSON_4,
    LOCAL_SGD,
    ONE_FILE,
    PLATEAU,
    ROOT,
    SERIES,
    listening_addresses,
)
from harness.results import assert_close, snapshot, weights
from harness.tasks import copy_of, ready_task
from support.runtime import UsageError
from support.saving import SnapshotFile

WATCHES_PICTURES = """
import os, sys
def watch(event, details):
    if event == "open" and str(details[0]).endswith(".png") and details[2] & os.O_ACCMODE == 0:
        if sys._getframe(1).f_code.co_name == "checksum":
            os.write(1, b"read for a checksum\\n")
sys.addaudithook(watch)
"""


def scripts(*chosen):
    return pytest.mark.parametrize("script", chosen, ids=lambda path: path.stem)


@pytest.fixture
def run(script, small, launch):
    """Trains for `length` epochs, or ten times as many steps."""

    def start(length, out="out", script=script):
        images = ["--data", small, "--model", "mlp"]
        words = {
            LESSON_3.name: [length, *images],
            LOCAL_SGD.name: ["--epochs", length, *images],
            ONE_FILE.name: [length],
        }.get(script.name, ["--steps", 10 * length, "--eval_every", 5])
        return launch.torchrun(2, script, *words, "--out", out)

    return start


@scripts(LESSON_3, LOCAL_SGD, PLATEAU)
def test_only_a_checkpoint_that_is_as_we_left_it_is_replaced(script, run, tmp_path):
    out = tmp_path / "out"
    for length in (1, 2):
        run(length).succeeds()
    assert not list(out.glob("*.earlier-*"))
    (out / "checkpoint.pt").write_text("mine")
    assert "kept as out/checkpoint.earlier-1.pt" in run(3).succeeds().stdout
    assert (out / "checkpoint.earlier-1.pt").read_text() == "mine"
    assert_close(out, snapshot(out)["MODEL_STATE"], 0)


@scripts(LESSON_3, PLATEAU)
def test_edited_records_of_a_run_are_kept(script, run, tmp_path):
    run(1).succeeds()
    paths = list((tmp_path / "out").glob("*.json*"))
    for path in paths:
        path.write_text(path.read_text().replace("{", '{"mine": 1, ', 1))
    run(2).succeeds()
    assert paths
    for path in paths:
        assert "mine" in path.with_stem(f"{path.stem}.earlier-1").read_text()
        assert "mine" not in path.read_text()


@scripts(LOCAL_SGD)
def test_the_readmes_own_images_resume_and_are_said_to_be_sampled(script, run, tmp_path):
    pairs = "[(torch.full((1, 4, 4), i % 2.0), (i + {}) % 2) for i in range(200)]"
    for shift in (0, 1):
        own = f"ImageData(*[{pairs.format(shift)}] * 2, ['dark', 'light'])"
        copy = copy_of(script, tmp_path, {"load_images(args)": own})
        if shift:
            run(3, script=copy).refuses("other data")
        else:
            run(1, script=copy).succeeds()
            assert "by its length and 64 samples" in run(2, script=copy).succeeds().stdout


def test_a_failing_disk_is_not_taken_for_damage(monkeypatch, tmp_path):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    torch.save({}, tmp_path / "snapshot.pt")
    monkeypatch.setattr(zipfile.ZipFile, "testzip", fail)
    with pytest.raises(UsageError, match="Input/output error"):
        SnapshotFile(tmp_path).read()


@scripts(PLATEAU, ONE_FILE)
def test_a_snapshot_with_zeros_in_a_tensor_is_not_used(script, run, tmp_path):
    run(1).succeeds()
    path = tmp_path / "out/snapshot.pt"
    first = next(iter(snapshot(path.parent)["MODEL_STATE"].values())).numpy().tobytes()[:4096]
    damaged = path.read_bytes().replace(first, bytes(4096))
    assert damaged != path.read_bytes()
    path.write_bytes(damaged)
    if script == ONE_FILE:
        run(2).refuses("snapshot.pt is damaged")
        return
    assert "Resuming from out/snapshot.previous.pt" in run(2).succeeds().stdout
    assert path.with_name("snapshot.damaged.pt").read_bytes() == damaged
    run(2, "unbroken").succeeds()
    assert_close(path.parent, tmp_path / "unbroken", 0)


@scripts(CONTRASTIVE, ONE_FILE)
def test_other_data_of_the_same_length_is_refused(script, run, tmp_path):
    edits = {
        CONTRASTIVE: {"TensorDataset(*train)": "TensorDataset(*train[::-1])"},
        ONE_FILE: {"labels[:2400])": "9 - labels[:2400])"},
    }
    run(1).succeeds()
    run(2, script=copy_of(script, tmp_path, edits[script])).refuses("other data")


def test_one_replaced_picture_is_noticed_and_a_copy_is_no_change(launch, tmp_path):
    pictures = np.random.default_rng(0).integers(0, 256, (1000, 4, 4), np.uint8)
    for number, pixels in enumerate(pictures):
        (folder := tmp_path / f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")

    def run(epochs, data):
        words = [epochs, "--data", data, "--model", "mlp", "--workers", 0, "--out", "out"]
        return launch.torchrun(2, LESSON_3, *words, patch={"code": WATCHES_PICTURES})

    assert run(1, "data").succeeds().stdout.count("read for a checksum") == 1000
    assert "read for a checksum" not in run(2, "data").succeeds().stdout
    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copyfile)
    run(3, "copy").succeeds()
    path = tmp_path / "data/1/501.png"
    before = path.stat()
    Image.fromarray(pictures[0]).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    job = run(4, "data").refuses("other data", "content of its files")
    assert job.stdout.count("read for a checksum") == 1


@pytest.mark.parametrize("task", ["text", "regression"])
def test_one_changed_row_is_noticed(task, launch, tmp_path):
    def write(name, change):
        if task == "regression":
            targets = np.arange(2000.0)
            targets[1234] += change
            np.savez(tmp_path / f"{name}.npz", x=np.ones(2000), y=targets)
            return f"{name}.npz"
        rows = [f"a b,{row % 2}" for row in range(2000)]
        rows[1234] = "b a,0" if change else rows[1234]
        (tmp_path / f"{name}.csv").write_text("\n".join(["text,label", *rows]))
        return f"{name}.csv"

    def run(epochs, train, test):
        words = [epochs, "--data", write("train", train), "--test_data", write("test", test)]
        return launch.torchrun(1, lesson, *words, "--batch_size", 500, "--out", "out")

    lesson = ready_task(task, tmp_path)[0] / LESSON_3.name
    run(1, train=0, test=0).succeeds()
    run(2, train=0.001, test=0).refuses("other data", "content of its files")
    assert "held-out data has changed" in run(2, train=0, test=0.001).succeeds().stdout


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1"])
def test_a_signal_to_run_example_saves(name, launch, tmp_path):
    words = [LESSON_4.name, 2, 10**6, "--data", write_idx(tmp_path / "data", 640, 8)]
    job = launch.command("bash", SERIES / "run_example.sh", *words, "--out", "out", forked={})
    job.wait_for(r"epoch 1 \| train")
    os.kill(job.pid, getattr(signal, name))
    job.fails(30)
    assert (
        f"Stopped by {name} and saved at step {snapshot(tmp_path / 'out')['STEP']}." in job.stdout
    )


def test_under_nohup_a_hangup_stops_nothing(small, launch, tmp_path):
    words = ["bash", SERIES / "run_example.sh", LESSON_4.name, 2, 1, "--data", small]
    job = launch.command("nohup", *words, "--out", "out", fault={"do": ["pause"], "step": 3})
    job.wait_for("fault")
    for pid in job.pids():
        os.kill(pid, signal.SIGHUP)
    (tmp_path / "go").touch()
    job.succeeds()
    torch.testing.assert_close(weights(tmp_path / "out"), snapshot(tmp_path / "out")["MODEL_STATE"])


def test_fine_tunings_launcher_stays_on_loopback(launch):
    command = ["bash", ROOT / "llm_finetune/run_example.sh", 1]
    job = launch.command(*command, fault={"do": ["pause"], "step": 1})
    job.wait_for("fault")
    assert listening_addresses(job.pids()) == {"127.0.0.1"}
