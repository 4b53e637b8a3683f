"""Measure the examples beside peers that do the same work.

Writes results.json, tables.md and speed.png.
"""

import argparse
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from chart import draw_chart
from comparisons import COMPARISONS, NEED_GSM8K, ONE_DEVICE, SHORT, Comparison, Plan
from inputs import Inputs
from job import ROOT
from tables import fill_in, tables

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Where Debian's package puts it.


def hardware(device: str) -> str:
    if device != "cpu":
        # In another process: the peak memory of this one would be counted against every job that it
        # starts.
        code = "import sys, torch; print(torch.get_device_module(sys.argv[1]).get_device_name(0))"
        asked = subprocess.run([sys.executable, "-c", code, device], capture_output=True, text=True)
        return asked.stdout.strip() or sys.exit(
            f"error: there is no {device} device here. Use --device cpu."
        )
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}"


def compare(comparison: Comparison, rounds: int) -> dict[str, Any]:
    print(f"{comparison.title}: {', '.join(comparison.runs)}", flush=True)
    found = comparison.measure(comparison.runs, min(rounds, comparison.most_rounds or rounds))
    return {"title": comparison.title, "ratios": comparison.ratios, "runs": found}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/run.sh", description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=FASHION_MNIST, help="Fashion-MNIST (default: Debian's)"
    )
    parser.add_argument("--gsm8k", type=Path, help="its test set, as gzipped JSON lines")
    parser.add_argument("--out", type=Path, help="(default: runs/benchmark-DEVICE)")
    parser.add_argument("--rounds", type=int, default=5, help="most for a comparison (default: 5)")
    parser.add_argument(
        "--only",
        nargs="*",
        action="extend",
        choices=COMPARISONS,
        help="measure these, and keep the rest of --out",
    )
    parser.add_argument(
        "--device", default="cpu", help="an accelerator type runs the single-device rows"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--short", action="store_true", help="only see that it works, on the shipped samples"
    )
    mode.add_argument("--publish", action="store_true", help="also put the results in docs/")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds needs a whole number above 0")
    if args.short:
        args.data = ROOT / "ddp_tutorial_series/sample_data"
        args.rounds = 1
    if args.only is None:
        args.only = (
            ONE_DEVICE if args.device != "cpu" else SHORT if args.short else list(COMPARISONS)
        )
    if args.gsm8k is None and set(args.only) & set(NEED_GSM8K):
        parser.error(
            f"{' and '.join(NEED_GSM8K)} need --gsm8k. Give it, or leave them out of --only"
        )
    args.out = args.out or Path("runs") / f"benchmark-{'short' if args.short else args.device}"
    return args


def main() -> None:
    args = arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that paused jobs are ended too.
    versions = {name: metadata.version(name) for name in ("torch", "accelerate", "lightning")}
    machine = hardware(args.device)
    results: dict[str, Any] = {"hardware": machine, "versions": versions, "comparisons": {}}
    args.out.mkdir(parents=True, exist_ok=True)
    if (path := args.out / "results.json").exists() and not args.short:
        earlier = json.loads(path.read_text())
        if earlier["versions"] != versions:
            sys.exit(
                f"error: {path} is from other versions of {', '.join(versions)}. Choose another "
                "--out."
            )
        results = earlier

    with tempfile.TemporaryDirectory() as directory:
        inputs = Inputs(args.data, Path(directory), scale=0.1 if args.short else 1)
        plan = Plan(inputs, args.device, ranks=2 if args.device == "cpu" else 1, gsm8k=args.gsm8k)
        for name in args.only:
            measured = compare(COMPARISONS[name](plan), args.rounds) | {"hardware": machine}
            found = results["comparisons"] | {name: measured}
            results["comparisons"] = {name: found[name] for name in COMPARISONS if name in found}
            path.write_text(json.dumps(results, indent=1) + "\n")

    sections = tables(results)
    (args.out / "tables.md").write_text("\n\n".join(sections.values()) + "\n")
    draw_chart(results, args.out / "speed.png")
    print(f"\n{(args.out / 'tables.md').read_text()}\nResults are in {args.out}.")
    if args.publish:
        if missing := [name for name in COMPARISONS if name not in results["comparisons"]]:
            sys.exit(
                "error: the docs need every comparison. Run it again with --only "
                f"{' '.join(missing)}."
            )
        fill_in(ROOT / "docs/performance.md", sections)
        shutil.copy(args.out / "speed.png", ROOT / "docs/speed.png")
        shutil.copy(path, ROOT / "benchmarks/results.json")


if __name__ == "__main__":
    main()
