"""Run every script and the hardware checks on this machine's accelerators, and write a report."""

import argparse
import functools
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable

from tools.run_examples import EXAMPLES, new_directory, refuse

from .llama_speed import llama_speed
from .machine import Failed, Machine, NotRun
from .promises import CHECKS
from .scripts import run_example, speed

SCRIPTS = {
    f"{example.folder}/{example.script}": functools.partial(run_example, example)
    for example in EXAMPLES
    if example.folder != "script_checker"  # It uses no device.
}
ALL: dict[str, Callable[[Machine], str]] = {
    **SCRIPTS,
    "speed": speed,
    "llama_speed": llama_speed,
    **CHECKS,
}


def attempt(name: str, machine: Machine) -> tuple[str, str]:
    try:
        return "ok", ALL[name](machine)
    except NotRun as reason:
        return "not run", str(reason)
    except Failed as problem:
        return "FAILED", str(problem)
    except (OSError, LookupError, ValueError) as error:
        return "FAILED", f"no result ({type(error).__name__})"
    finally:
        machine.end_jobs()


def main() -> None:
    parser = argparse.ArgumentParser("check_gpu.sh", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", action="extend", choices=ALL, metavar="NAME", help=", ".join(ALL)
    )
    names = parser.parse_args().only or list(ALL)
    began = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the running job is ended too.
    try:
        machine = Machine()
    except (Failed, NotRun) as problem:
        refuse(f"{problem}, so nothing was checked. On a CPU, use ./run_distributed_examples.sh.")
    machine.directory = new_directory("gpu-check").resolve()

    cards = ", ".join(f"{count} x {name}" for name, count in Counter(machine.names).items())
    lines = [
        f"{cards}; {machine.software}; {time.strftime('%Y-%m-%d')}",
        "",
        "| Check | Result | Found |",
    ]
    lines.append("|---|---|---|")
    print("\n".join(lines), flush=True)
    verdicts: Counter[str] = Counter()
    for name in names:
        verdict, found = attempt(name, machine)
        verdicts[verdict] += 1
        lines.append(f"| {name} | {verdict} | {' '.join(found.replace('|', '/').split())} |")
        print(lines[-1], flush=True)

    summary = f"{verdicts['ok']} passed, {verdicts['FAILED']} failed, {verdicts['not run']} skipped"
    lines += ["", f"{summary}, in {time.monotonic() - began:.0f} s."]
    (machine.directory / "report.md").write_text("\n".join(lines) + "\n", "utf-8")
    print(f"\n{lines[-1]}\nThe report and the logs are in {machine.directory}.")
    sys.exit(1 if verdicts["FAILED"] or not verdicts["ok"] else 0)


if __name__ == "__main__":
    main()
