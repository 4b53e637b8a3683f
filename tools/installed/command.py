"""List, copy or run PyTorch examples of distributed training, or check your own script."""

import argparse
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import NoReturn

FOLDERS = dict(
    line.split(maxsplit=1)
    for line in Path(__file__).with_name("folders.txt").read_text().splitlines()
)
EXTRAS = {"llm_tutorial_series": "llm", "llm_finetune": "finetune"}  # In pyproject.toml.
LEFTOVERS = shutil.ignore_patterns("__pycache__", "runs", ".*", "slurm-*.out")


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(f"{message}. See --help.")


def locate(name: str) -> Path:
    if (name := name.rstrip("/")) not in FOLDERS:
        fail(f"there is no example {name!r}. Choose from {', '.join(FOLDERS)}.")
    # Not simply beside this file: an editable install leaves each folder where it is in the
    # checkout.
    spec = importlib.util.find_spec(f"{__package__}.{name}")
    assert spec is not None and spec.submodule_search_locations
    return Path(next(iter(spec.submodule_search_locations)))


def copy(folder: Path, destination: Path, task: str | None = None) -> None:
    tasks = sorted(path.stem for path in folder.glob("tasks/*.py"))
    if task is not None and task not in tasks:
        choice = f"Choose from {', '.join(tasks)}" if tasks else "Leave out --task: it has none"
        fail(f"{folder.name} has no task {task!r}. {choice}.")
    if Path(os.path.realpath(destination)).is_relative_to(folder.resolve()):
        fail(f"{destination} is inside the example itself. Name a directory elsewhere.")
    try:
        destination.mkdir(parents=True)
    except FileExistsError:
        fail(
            f"{destination} exists already. Name a new directory, such as "
            f"{destination / folder.name}."
        )
    except OSError as error:
        fail(f"cannot make {destination}: {error.strerror}. Name another directory.")
    try:
        shutil.copytree(
            folder, destination, ignore=LEFTOVERS, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
        if task:
            shutil.copyfile(destination / "tasks" / f"{task}.py", destination / "task.py")
        for script in destination.rglob("*.sh"):  # Not every installer keeps the run bits.
            if script.read_bytes().startswith(b"#!"):
                script.chmod(script.stat().st_mode | 0o111)
    except OSError as error:
        shutil.rmtree(destination, ignore_errors=True)
        fail(f"cannot copy to {destination} ({error}). Make room there, or name another directory.")
    print(f"Copied to {destination}. Start with its README.md.")


def require_extra(folder: Path) -> None:
    if folder.name not in EXTRAS:
        return
    requirements = folder / "requirements.txt"
    for name in re.findall(r"^[\w-]+", requirements.read_text(), re.MULTILINE):
        if not any(importlib.metadata.distributions(name=name)):
            fail(
                f"{folder.name} needs {name}. Run `pip install '.[{EXTRAS[folder.name]}]'` in the "
                f"project's clone, or `pip install -r {shlex.quote(str(requirements))}`."
            )


def run(folder: Path, arguments: list[str]) -> NoReturn:
    if not shutil.which("bash"):
        fail("running an example needs bash. Install it, or copy the folder and use torchrun.")
    require_extra(folder)
    command = ["bash", str(folder / "run_example.sh"), *arguments]
    os.execvpe("bash", command, os.environ | {"PYTHON": sys.executable})


def check(arguments: list[str]) -> NoReturn:
    os.execv(
        sys.executable, [sys.executable, str(locate("script_checker") / "check.py"), *arguments]
    )


def main() -> None:
    if sys.argv[1:2] == [
        "check"
    ]:  # Before argparse, which would take the checker's flags for ours.
        check(sys.argv[2:])
    parser = Parser("distributed-examples", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="show the examples")
    copier = commands.add_parser("copy", help="copy an example's folder to a new directory")
    copier.add_argument("folder")
    copier.add_argument("dest", type=Path)
    copier.add_argument(
        "--task", help="put this file of the folder's tasks/ in the place of task.py"
    )
    runner = commands.add_parser(
        "run", help="launch an example under torchrun; results go to ./runs"
    )
    runner.add_argument("folder")
    runner.add_argument(
        "arguments", nargs=argparse.REMAINDER, default=[], help="[SCRIPT] [PROCESSES] [ARGS...]"
    )
    commands.add_parser("check", help="run your training script on the CPU, and say what is wrong")
    args = parser.parse_args()

    if args.command == "list":
        print("\n".join(f"{name:21}{summary}" for name, summary in FOLDERS.items()))
    elif args.command == "copy":
        copy(locate(args.folder), Path(os.path.expanduser(args.dest)), args.task)
    else:
        run(locate(args.folder), args.arguments)
