"""run_distributed_examples.sh passes only what ran and learned. CI runs it on every folder."""

import shutil

import pytest

from harness.jobs import FOLDERS, ROOT

RUNNER = "run_distributed_examples.sh"
NO_BETTER_THAN_UNIGRAMS = """
import pathlib
pathlib.Path("runs/main").mkdir(parents=True, exist_ok=True)
pathlib.Path("runs/main/metrics.jsonl").write_text('{"test_perplexity": 130}')
print("unigram perplexity 122")
"""


def test_every_script_is_run():
    from tools.run_examples import EXAMPLES

    scripts = {
        p
        for folder in FOLDERS
        for p in [*(ROOT / folder).glob("*.py"), *(ROOT / folder).glob("recipes/*.py")]
        if '"__main__"' in p.read_text()
    }
    assert {ROOT / example.folder / example.script for example in EXAMPLES} == scripts


@pytest.mark.exhaustive
def test_a_named_folder_runs_in_a_fresh_directory(launch, tmp_path):
    job = launch.command(ROOT / RUNNER, "launcher_example/").succeeds()
    assert "4 of 4 checks" in job.stdout and job.stdout.endswith("1 passed, 0 failed\n")
    assert len(list(tmp_path.glob("runs/examples-*/launcher_example/example.out"))) == 1


@pytest.mark.parametrize("name", ["rnn_rpc,nonsense", ""])
def test_an_unknown_name_runs_nothing(name, launch, tmp_path):
    launch.command(ROOT / RUNNER, name).refuses("there is no folder", "launcher_example")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("script", "result"),
    [
        ("raise SystemExit(3)", "exit status 3"),
        ("print('skipped')", "no result"),
        (NO_BETTER_THAN_UNIGRAMS, "perplexity 130.0"),
        ("import threading; threading.Event().wait(100)", "not done in 2 s"),
        ("import warnings; warnings.warn('old')", "UserWarning: old"),
    ],
    ids=["crashes", "exits 0 without running", "learns nothing", "hangs", "warns"],
)
@pytest.mark.ci_cases("exits 0 without running", "learns nothing", "hangs")
def test_a_broken_example_fails(script, result, launch, tmp_path):
    project = tmp_path / "my project"
    shutil.copytree(ROOT / "tools", project / "tools")
    (project / "rnn_rpc").mkdir()
    for name in (RUNNER, "requirements.txt", "rnn_rpc/requirements.txt"):
        shutil.copy(ROOT / name, project / name)
    (project / "rnn_rpc/run_example.sh").write_text('exec "$PYTHON" "$(dirname "$0")/$1"')
    (project / "rnn_rpc/main.py").write_text(script)
    job = launch.command(project / RUNNER, "rnn_rpc", "--limit", 2, "--no-warnings").fails()
    assert result in job.stdout and job.stdout.endswith("0 passed, 2 failed\n")


@pytest.mark.parametrize(
    ("line", "has"),
    [
        ("torch>=2.9", True),
        ("torch>=2.100", False),
        ("torch>=2.9,<100", True),
        ("torch>=1,<2", False),
        ("pytest==1", False),
        ("no-such-thing", False),
    ],
)
def test_what_counts_as_already_installed(line, has, tmp_path):
    from tools.has_requirements import all_satisfied

    (tmp_path / "inner.txt").write_text(f"{line}  # a comment\n\n")
    (tmp_path / "outer.txt").write_text("numpy\n-r inner.txt\n")
    assert all_satisfied(tmp_path / "outer.txt") == has
