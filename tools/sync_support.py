"""Copy the support files, and the samples, from their originals to the folders that use them.

    python tools/sync_support.py

A file's original is in the first of FOLDERS that has it. What a folder uses is read from its imports.
"""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = [line.split()[0] for line in (ROOT / "tools/installed/folders.txt").read_text().splitlines()]
# The modules that each folder had in a release, and that have since moved to support/released/.
TRAINING = ["console", "job", "memory", "repeatable", "results", "snapshots"]
RELEASED = dict.fromkeys(["rnn_rpc", "ddp_rpc", "parameter_server"], TRAINING)
RELEASED |= {"ddp_tutorial_series": [*TRAINING, "signals"], "launcher_example": TRAINING[:2]}
SAMPLES = {
    "rnn_rpc/sample_data": "llm_tutorial_series/sample_data",
    "ddp_tutorial_series/sample_data": "parameter_server/sample_data",
    "ddp_rpc/sample_data": "ddp_tutorial_series/tasks/sample_text",
}


def original(name: str) -> Path:
    return next(path for folder in FOLDERS if (path := ROOT / folder / "support" / name).exists())


def imported(path: Path, package: str) -> list[str]:
    """The files of `package` that this one imports."""
    found = re.findall(rf"from {package}(?:\.?(\w+) import| import ([\w, ]*\w))", path.read_text())
    return [f"{name}.py" for module, modules in found for name in (module or modules).split(", ")]


def used_by(folder: Path) -> set[str]:
    scripts = [*folder.glob("*.py"), *folder.glob("sparse_rpc/*.py"), *folder.glob("tasks/*.py")]
    wanted = [name for path in scripts for name in imported(path, "support")]
    wanted += [f"released/{name}.py" for name in RELEASED.get(folder.name, [])]
    used = {"__init__.py", "launch.sh", *(["released/__init__.py"] if folder.name in RELEASED else [])}
    while wanted:
        if (name := wanted.pop()) not in used:
            used.add(name)
            wanted += imported(original(name), r"\.")
    return used


def llm_slurm_script() -> str:
    """The DDP series' script, for the other series."""
    text = (ROOT / "ddp_tutorial_series/slurm/sbatch_run.sh").read_text().replace("multinode", "fsdp")
    text = text.replace(
        "100 1 --data /path/to/images", "--model 1b --data /shared/text.jsonl --out /shared/run"
    )
    return text.replace(": give it one, and one more for each of its --workers.", ".")


def main() -> None:
    (ROOT / "llm_tutorial_series/slurm/sbatch_run.sh").write_text(llm_slurm_script())
    for folder in FOLDERS:
        used, support = used_by(ROOT / folder), ROOT / folder / "support"
        for name in used:
            if (copy := support / name) != original(name):
                copy.parent.mkdir(exist_ok=True)
                shutil.copy(original(name), copy)
        for path in support.rglob("*.py"):
            if path.relative_to(support).as_posix() not in used:
                print(f"{path.relative_to(ROOT)} is no longer used there: remove it.")
    for source, copy_name in SAMPLES.items():
        shutil.copytree(ROOT / source, ROOT / copy_name, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
