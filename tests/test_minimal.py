"""minimal.py is one page that runs alone, equals one process, and resumes."""

import ast
import re
import shutil
import sys

import pytest
import torch

from harness.jobs import MINIMAL, SERIES, listening_addresses
from harness.results import snapshot

KILLED_IN_THE_THIRD_SAVE = """
import os, signal
calls = []
def fsync(file, real=os.fsync):
    calls.append(1)
    if len(calls) == 3:
        os.ftruncate(file, 10)
        os.kill(os.getpid(), signal.SIGKILL)
    real(file)
os.fsync = fsync
"""


def assert_same_weights(first, second, within):
    both = [snapshot(out)["MODEL_STATE"] for out in (first, second)]
    torch.testing.assert_close(*both, atol=within, rtol=0)


def edited(tmp_path, old, new):
    source = MINIMAL.read_text()
    assert old in source
    script = tmp_path / "edited.py"
    script.write_text(source.replace(old, new))
    return script


def test_it_is_one_page_that_imports_only_torch():
    source = MINIMAL.read_text()
    nodes = list(ast.walk(ast.parse(source)))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == {"torch"}
    assert len(source.splitlines()) <= 120


@pytest.mark.quick
def test_alone_three_ranks_equal_one(launch, tmp_path):
    script = shutil.copy(MINIMAL, tmp_path)
    scores = []
    for ranks in (1, 3):  # 44 steps an epoch, and a tail.
        job = launch.torchrun(ranks, script, 2, "--batch_size", 54 // ranks, "--out", ranks)
        scores.append(re.findall(r"accuracy (\S+)%", job.succeeds().stdout))
    assert_same_weights(tmp_path / "3", tmp_path / "1", 1e-4)
    assert scores[0] == scores[1] and float(scores[0][-1]) > 90


def test_a_kill_during_a_save_loses_nothing_that_was_saved(launch, tmp_path):
    script = edited(tmp_path, "nn.ReLU(),", "nn.ReLU(), nn.Dropout(),")
    launch.torchrun(2, script, "--out", "unbroken").succeeds()
    launch.torchrun(2, script, "--out", "out", patch={"code": KILLED_IN_THE_THIRD_SAVE}).fails()
    assert (
        "has another --lr" in launch.torchrun(2, script, "--out", "out", "--lr", 1).fails().output
    )
    assert "after epoch 2" in launch.torchrun(2, script, "--out", "out").succeeds().stdout
    assert_same_weights(tmp_path / "out", tmp_path / "unbroken", 0)


def test_it_does_not_resume_on_other_data(launch, tmp_path):
    launch.torchrun(1, MINIMAL, 1, "--out", "out").succeeds()
    before = (tmp_path / "out/snapshot.pt").read_bytes()
    for old, new in [
        ("20), classes)", "20) * 2, classes)"),
        ("20), classes)", "20), 9 - classes)"),
        ("[2400, 501]", "[2401, 500]"),
    ]:
        launch.torchrun(1, edited(tmp_path, old, new), "--out", "out").refuses("other data")
    assert (tmp_path / "out/snapshot.pt").read_bytes() == before


def test_it_resumes_at_another_size_on_a_dataset_with_random_transforms(launch, tmp_path):
    noisy = """[2400, 501])
    class Noisy:
        def __len__(self):
            return 2400
        def __getitem__(self, index, clean=train):
            inputs, label = clean[index]
            return (inputs + torch.randn(20)).numpy(), label.item()
    train = Noisy()"""
    script = edited(tmp_path, "[2400, 501])", noisy)
    launch.torchrun(1, script, 1).succeeds()
    assert "after epoch 1" in launch.torchrun(2, script, 2).succeeds().stdout


def test_mistakes(launch, tmp_path):
    launch.python(MINIMAL).refuses("torchrun")
    launch.torchrun(1, MINIMAL, "--batch_size", 5000).refuses("Lower --batch_size")
    launch.torchrun(1, MINIMAL, "--lr", 1e30).refuses("not finite")
    assert not list(tmp_path.rglob("*.pt"))


def test_under_run_example_it_stays_on_loopback(launch):
    job = launch.command("bash", SERIES / "run_example.sh", "minimal.py", 2, 10**6, forked={})
    job.wait_for("epoch 1 ")
    assert listening_addresses(set(job.pids())) == {"127.0.0.1"}
