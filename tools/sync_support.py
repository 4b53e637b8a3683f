"""Copy the support files, and the image sample, from their originals to the folders that use them.

    python tools/sync_support.py

A file's original is in the first of FOLDERS that has it. What a folder uses is read from its imports.
"""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ["ddp_tutorial_series", "rnn_rpc", "ddp_rpc", "parameter_server", "launcher_example"]


def original(name: str) -> Path:
    return next(path for folder in FOLDERS if (path := ROOT / folder / "support" / name).exists())


def used_by(folder: Path) -> set[str]:
    scripts = [*folder.glob("*.py"), *folder.glob("sparse_rpc/*.py")]
    wanted = [name for path in scripts for name in re.findall(r"from support\.(\w+) import", path.read_text())]
    used = {"__init__.py", "launch.sh"}
    while wanted:
        if (name := f"{wanted.pop()}.py") not in used:
            used.add(name)
            wanted += re.findall(r"from \.(\w+) import", original(name).read_text())
    return used


def main() -> None:
    for folder in (ROOT / name for name in FOLDERS):
        used = used_by(folder)
        for name in used:
            if (copy := folder / "support" / name) != original(name):
                shutil.copy(original(name), copy)
        for path in (folder / "support").glob("*.py"):
            if path.name not in used:
                print(f"{path.relative_to(ROOT)} is no longer used there: remove it.")
    shutil.copytree(
        ROOT / FOLDERS[0] / "sample_data", ROOT / "parameter_server/sample_data", dirs_exist_ok=True
    )


if __name__ == "__main__":
    main()
