"""Copy the support files, and the samples, from their originals to the folders that use them.

    python tools/sync_support.py

A package's original is in the first of FOLDERS that has it. A folder gets, whole, the packages
that its scripts import, and those that they import in turn.
"""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = [
    line.split()[0] for line in (ROOT / "tools/installed/folders.txt").read_text().splitlines()
]
WITH_SUPPORT = [folder for folder in FOLDERS if (ROOT / folder / "support").is_dir()]
# In layers: each imports only those before it.
PACKAGES = ["runtime", "reporting", "data", "saving", "rpc", "vision", "language"]
IN_EVERY_FOLDER = ["__init__.py", "launch.sh"]
SAMPLES = {
    "rnn_rpc/sample_data": "llm_tutorial_series/sample_data",
    "ddp_tutorial_series/sample_data": "parameter_server/sample_data",
    "ddp_rpc/sample_data": "ddp_tutorial_series/tasks/sample_text",
}


def home(entry: str) -> Path:
    """The support/ that has the original of this package or file."""
    supports = [ROOT / folder / "support" for folder in WITH_SUPPORT]
    return next(support for support in supports if (support / entry).exists())


def scripts(folder: Path) -> list[Path]:
    places = (".", "sparse_rpc", "tasks", "recipes")
    return [path for place in places for path in (folder / place).glob("*.py")]


def imported_packages(paths: Iterable[Path]) -> set[str]:
    text = "".join(path.read_text() for path in paths)
    return set(re.findall(r"from (?:support\.|\.\.)(\w+)", text)) & set(PACKAGES)


def originals(folder: Path) -> dict[str, Path]:
    """Each file that the folder's support/ should have, and the file that it is a copy of."""
    files = {name: home(name) / name for name in IN_EVERY_FOLDER}
    used = imported_packages(scripts(folder))
    for package in reversed(PACKAGES):
        if package in used:
            modules = list((home(package) / package).glob("*.py"))
            used |= imported_packages(modules)
            files |= {f"{package}/{module.name}": module for module in modules}
    return files


def git_attributes() -> str:
    """Marks the copies as generated, so that a review shows each change once."""
    copies = ["*/DIFFS.md", "llm_tutorial_series/slurm/sbatch_run.sh"]
    copies += [f"{copy}/**" for copy in SAMPLES.values()]
    for folder in WITH_SUPPORT:
        entries = {name.split("/")[0] for name in originals(ROOT / folder)}
        for entry in sorted(entries):
            if home(entry) != ROOT / folder / "support":
                copies.append(f"{folder}/support/{entry}" + ("/**" if entry in PACKAGES else ""))
    lines = [f"{copy} linguist-generated\n" for copy in copies]
    return "# Written by tools/sync_support.py.\n" + "".join(lines)


def llm_slurm_script() -> str:
    """The DDP series' script, for the other series."""
    text = (
        (ROOT / "ddp_tutorial_series/slurm/sbatch_run.sh").read_text().replace("multinode", "fsdp")
    )
    text = text.replace(
        "100 1 --data /path/to/images", "--model 1b --data /shared/text.jsonl --out /shared/run"
    )
    timeout = "export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-540}\n"
    allocator = (
        "# A large model otherwise loses GPU memory to fragmentation.\n"
        "export PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF:-expandable_segments:True}\n"
    )
    return text.replace(timeout, timeout + allocator)


def main() -> None:
    (ROOT / "llm_tutorial_series/slurm/sbatch_run.sh").write_text(llm_slurm_script())
    (ROOT / ".gitattributes").write_text(git_attributes())
    for folder in WITH_SUPPORT:
        support = ROOT / folder / "support"
        wanted = originals(ROOT / folder)
        for name, original in wanted.items():
            copy = support / name
            if copy != original:
                copy.parent.mkdir(exist_ok=True)
                shutil.copy(original, copy)
        for path in support.rglob("*.py"):
            if path.relative_to(support).as_posix() not in wanted:
                print(f"{path.relative_to(ROOT)} is no longer used there: remove it.")
    for source, copy_name in SAMPLES.items():
        shutil.copytree(ROOT / source, ROOT / copy_name, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
