"""The `distributed-examples` command, from each kind of install, offline and outside the clone."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from harness.jobs import FOLDERS, ROOT
from harness.results import metrics


def call(*words, cwd=None):
    done = subprocess.run(
        list(map(str, words)), cwd=cwd, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(directory):
    """Each file's bytes, and whether it can be run."""
    paths = (p for p in directory.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    return {p.relative_to(directory): (p.read_bytes(), os.access(p, os.X_OK)) for p in paths}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree as it is now."""
    clone = tmp_path_factory.mktemp("source") / "clone"
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".git", *ignored))
    who = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*who, "commit", "-m", "test"]):
        call("git", *words, cwd=clone)
    return clone


@pytest.fixture(scope="module")
def wheel(clone):
    # From the sdist.
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", clone.parent, clone)
    return next(clone.parent.glob("*.whl"))


def source(kind, clone, wheel):
    return {
        "wheel": [wheel],
        "git": [f"git+{clone.as_uri()}"],
        "editable": ["--editable", clone],
    }[kind]


def install(directory, *words):
    """Into a new environment that borrows this one's packages, to save installing PyTorch again."""
    venv.create(directory, symlinks=True)
    python = directory / "bin/python"
    packages = Path(call(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    call(python, "-m", "pip", "install", "--no-index", "--no-build-isolation", *words)
    return directory / "bin/distributed-examples"


def test_the_wheel_adds_one_top_level_name(wheel):
    names = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"distributed_examples"}


def test_the_install_is_light_and_a_command_names_its_extra(wheel, launch, tmp_path):
    archive = zipfile.ZipFile(wheel)
    [metadata] = [name for name in archive.namelist() if name.endswith("METADATA")]
    always = re.findall(r"^Requires-Dist: (\w+)[^;\n]*$", archive.read(metadata).decode(), re.M)
    assert set(always) == {"torch", "torchvision", "numpy", "pillow", "tqdm"}

    command = install(tmp_path / "environment", wheel)
    next(tmp_path.glob("environment/lib/*/site-packages/borrowed.pth")).unlink()
    for folder, extra in (("llm_finetune", "finetune"), ("llm_tutorial_series", "llm")):
        assert f"Provides-Extra: {extra}\n".encode() in archive.read(metadata)
        launch.command(command, "run", folder).refuses(f"pip install '.[{extra}]'")


@pytest.mark.parametrize("kind", ["wheel", "git", "editable"])
@pytest.mark.ci_cases("wheel", "editable")
def test_list_copy_and_run(kind, clone, wheel, small, launch, tmp_path):
    command = install(tmp_path / "environment", *source(kind, clone, wheel))
    no_torch = {"patch": {"code": "import sys; sys.modules['torch'] = None"}}
    listing = launch.command(command, "list", **no_torch).succeeds().stdout
    assert [line.split()[0] for line in listing.splitlines()] == FOLDERS

    for folder in FOLDERS:
        launch.command(command, "copy", folder, f"my copies/{folder}", **no_torch).succeeds()
        assert files(tmp_path / "my copies" / folder) == files(clone / folder)
    series = "ddp_tutorial_series"
    (tmp_path / "loop").symlink_to("loop")
    launch.command(command, "copy", series, "loop/mine", **no_torch).refuses("loop")
    launch.command(
        command, "copy", series, "regression", "--task", "regression", **no_torch
    ).succeeds()
    assert (tmp_path / "regression/task.py").read_bytes() == (
        clone / series / "tasks/regression.py"
    ).read_bytes()
    before = files(tmp_path / "my copies")
    launch.command(command, "copy", series, "my copies/new", "--task", "x").refuses(
        "finetune, regression, text"
    )
    launch.command(command, "copy", "rnn_rpc", "my copies/new", "--task", "text").refuses(
        "Leave out --task"
    )
    launch.command(command, "copy", "ddp_rpc", "my copies/rnn_rpc").refuses("exists already")
    launch.command(command, "copy", "nonsense", "new").refuses("no example 'nonsense'")
    launch.command(command, "run", "rnn_rpc", "nonsense.py").refuses("has no nonsense.py")
    assert files(tmp_path / "my copies") == before

    launch.command(command, "check", "--steps", 1, "train.py").refuses("--steps needs")

    if kind != "editable":
        sample = tmp_path / "my copies/script_checker/sample/train.py"
        job = launch.command(command, "check", "--steps", 30, sample, "{share:24}").succeeds()
        assert "0 faults, 0 warnings, 10 ok" in job.stdout
        launch.command(command, "run", "ddp_tutorial_series", 2, 1, "--data", small).succeeds()
        assert metrics(tmp_path / "runs/multigpu_torchrun")[0]["world_size"] == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_each_folders_main_job(kind, clone, wheel, launch, tmp_path):
    command = install(tmp_path / "environment", *source(kind, clone, wheel))
    for folder in FOLDERS:
        (directory := tmp_path / folder).mkdir()
        job = launch.command(command, "run", folder, cwd=directory).succeeds()
        assert re.search("train loss|bandwidth|0 faults", job.stdout), job
