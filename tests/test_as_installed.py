"""Each download works in a copy of its folder, with only what that folder's requirements.txt brings
today.

.ci/run runs the examples themselves in the same environments.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.jobs import LLM, ROOT, first_lines
from harness.results import metrics

pytestmark = pytest.mark.download


def as_a_new_user(folder, tmp_path):
    """A copy of the folder, and the variables that activate its environment."""
    made = subprocess.run(
        [ROOT / "tools/folder_environment.sh", folder],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=1800,
    )
    copy = shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("runs"))
    programs = Path(made.stdout.strip()).parent
    assert not (programs / "pytest").exists()
    assert (programs / "datasets-cli").exists() == (folder == "llm_finetune")
    return copy, {"PYTHON": None, "PATH": f"{programs}:{os.environ['PATH']}"}


@pytest.mark.parametrize("variant", ["as written", "little held out"])
@pytest.mark.ci_cases("little held out")
def test_the_readmes_fine_tuning_command_and_its_result(variant, launch, tmp_path):
    copy, env = as_a_new_user(LLM.name, tmp_path)
    env |= {"HF_HOME": tmp_path / "empty cache"}
    readme = (LLM / "your-job.md").read_text().replace("\\\n", "")
    train, generate = (
        line for line in readme.splitlines() if re.match(r"(bash|python) .* runs/smol\b", line)
    )
    if variant == "little held out":  # Evaluation is over half of the command's time.
        first_lines(LLM / "sample_data/sentences.txt", 30, copy)
        train += " --test_data sentences.txt"

    launch.command("bash", "-c", train, cwd=copy, env=env).succeeds(1800)
    rows = metrics(copy / "runs/smol")
    assert rows[-1]["test_loss"] < rows[0]["test_loss"] - 0.1
    text = launch.command("bash", "-c", generate, cwd=copy, env=env).succeeds().stdout
    assert text.startswith("The sky is") and len(set(re.findall(r"[a-z]+", text))) > 5
    shutil.rmtree(copy / "runs")  # 3 GB.


@pytest.mark.parametrize("variant", ["as written", "four steps"])
@pytest.mark.ci_cases("four steps")
def test_llm_finetunes_command_and_its_chat(variant, launch, tmp_path):
    copy, env = as_a_new_user("llm_finetune", tmp_path)
    env |= {"HF_HOME": tmp_path / "empty cache"}
    lines = (copy / "README.md").read_text().splitlines()
    train, chat = (line for line in lines if re.match(r"(bash|python) .* runs/smol\b", line))
    if variant == "four steps":
        first_lines(copy / "sample_data/definitions.jsonl", 40, copy)
        train += " --data definitions.jsonl --steps 4 --global_batch_size 4"

    launch.command("bash", "-c", train, cwd=copy, env=env).succeeds(1800)
    rows = metrics(copy / "runs/smol")
    assert rows[-1]["test_loss"] < rows[0]["test_loss"] - 0.02
    assert len(launch.command("bash", "-c", chat, cwd=copy, env=env).succeeds().stdout.split()) > 2


@pytest.mark.parametrize(
    ("folder", "words"),
    [("ddp_tutorial_series", [2, 1]), ("parameter_server", ["--epochs", 1])],
    ids=["ddp", "rpc"],
)
@pytest.mark.ci_cases("ddp")
def test_a_data_set_is_downloaded(folder, words, mirror, launch, tmp_path):
    (copy, env), (asked, options) = as_a_new_user(folder, tmp_path), mirror
    words = [*words, "--data", "fashion-mnist", "--batch_size", 8, "--out", "out"]
    launch.command(
        "bash", copy / "run_example.sh", *words, env=env | options["env"], patch=options["patch"]
    ).succeeds()
    assert len(set(asked)) == 4 and metrics(tmp_path / "out")[0]["test_count"] == 8
