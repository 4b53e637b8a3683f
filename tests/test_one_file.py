"""one_file.py keeps the promises by itself."""

import ast
import re
import shutil
import sys

import pytest

from harness.jobs import ONE_FILE
from harness.results import assert_close, contents, snapshot

WORDS = [3, "--dropout", 0.2, "--global_batch_size", 50]  # 48 steps an epoch, in unequal shares.


@pytest.fixture(scope="module")
def unbroken(launch_once):
    launch_once.torchrun(3, ONE_FILE, *WORDS, "--out", "out").succeeds()
    return launch_once.directory / "out"


def test_it_is_short_and_imports_only_torch():
    nodes = list(ast.walk(ast.parse(source := ONE_FILE.read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == {"torch"}
    assert len(source.splitlines()) <= 220


@pytest.mark.quick
def test_alone_three_ranks_equal_one(launch, tmp_path):
    script, printed = shutil.copy(ONE_FILE, tmp_path), []
    for processes in (1, 3):
        job = launch.torchrun(processes, script, 2, "--global_batch_size", 50, "--out", processes).succeeds()
        printed.append(re.findall(r"test loss (\S+) \| accuracy (\S+)%", job.stdout)[-1])
    assert_close(tmp_path / "3", tmp_path / "1", 1e-4)
    assert printed[0] == printed[1] and float(printed[0][1]) > 90


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ({"do": ["SIGKILL"], "rank": 1, "step": 60}, 48),
        ({"do": ["SIGKILL"], "save": 2}, 48),
        ({"do": ["SIGTERM"], "rank": 2, "step": 60}, 60),
    ],
    ids=["killed", "killed in a save", "signalled"],
)
def test_it_resumes_to_the_same_bits(fault, step, unbroken, launch, tmp_path):
    job = launch.torchrun(3, ONE_FILE, *WORDS, "--out", "out", fault=fault).fails()
    assert snapshot(tmp_path / "out")["STEP"] == step
    assert bool(re.search(r"exitcode *: 75", job.output)) == ("SIGTERM" in fault["do"])
    assert f"step {step}." in launch.torchrun(3, ONE_FILE, *WORDS, "--out", "out").succeeds().stdout
    assert_close(tmp_path / "out", unbroken, 0)


@pytest.mark.parametrize("restarts", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_restarts_in_a_row(restarts, launch, tmp_path):
    words, fault = [restarts + 1, *WORDS[1:]], {"do": ["SIGKILL"], "rank": 1, "step": 55, "times": restarts}
    launch.torchrun(3, ONE_FILE, *words, "--out", "unbroken").succeeds()
    job = launch.restarting(restarts, 3, ONE_FILE, *words, "--out", "out", fault=fault).succeeds(seconds=600)
    assert job.stdout.count("Resuming from") == job.stdout.count("fault in") == restarts
    assert_close(tmp_path / "out", tmp_path / "unbroken", 0)


def test_mistakes_leave_the_snapshot_alone(unbroken, launch, tmp_path):
    before = contents(shutil.copytree(unbroken, tmp_path / "out"))
    launch.torchrun(1, ONE_FILE, *WORDS, "--lr", 1, "--out", "out").refuses("'lr': '0.02'")
    launch.python(ONE_FILE).refuses("needs torchrun")
    assert contents(tmp_path / "out") == before
