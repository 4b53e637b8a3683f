"""Run every script of the named folders under torchrun, and check that it learned."""

import argparse
import functools
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parents[1]
# From the directory that a script ran in and what it printed, to whether it passed and its result.
Check = Callable[[Path, str], tuple[bool, str]]


def last_epoch(out: Path) -> dict[str, Any]:
    return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])


def verdict(score: float, least: float, weights: Path) -> tuple[bool, str]:
    return score >= least and weights.exists(), f"accuracy {score:.1%} (needs {least:.0%})"


def accuracy(least: float) -> Check:
    def check(out: Path, _printed: str) -> tuple[bool, str]:
        return verdict(last_epoch(out)["test_accuracy"], least, out / "checkpoint.pt")

    return check


def prints_accuracy(least: float, weights: str = "checkpoint.pt") -> Check:
    def check(out: Path, printed: str) -> tuple[bool, str]:
        return verdict(
            float(re.findall(r"accuracy ([\d.]+)%", printed)[-1]) / 100, least, out / weights
        )

    return check


def draws_clothes(out: Path, _printed: str) -> tuple[bool, str]:
    distance = last_epoch(out)["test_distance"]
    passed = distance < 3 and (out / "samples.png").exists() and (out / "checkpoint.pt").exists()
    return passed, f"distance {distance:.2f} (needs under 3)"


def beats_unigrams(out: Path, printed: str) -> tuple[bool, str]:
    score = last_epoch(out)["test_perplexity"]
    unigram = float(re.findall(r"unigram \w+ ([\d.]+)", printed)[0])
    return score < unigram, f"perplexity {score:.1f} (unigrams get {unigram:.1f})"


def beats_byte_counts(out: Path, _printed: str) -> tuple[bool, str]:
    counts = Counter((ROOT / LLM / "sample_data/sentences.txt").read_bytes())
    plain = -sum(n / counts.total() * math.log(n / counts.total()) for n in counts.values())
    loss = last_epoch(out)["test_loss"]
    passed = loss < 0.9 * plain and (out / "model/config.json").exists()
    return passed, f"loss {loss:.2f} (the bytes' frequencies get {plain:.2f})"


def learns_the_replies(out: Path, _printed: str) -> tuple[bool, str]:
    rows = (ROOT / "llm_finetune/sample_data/definitions.jsonl").read_text().splitlines()
    counts = Counter("".join(json.loads(row)["messages"][-1]["content"] for row in rows))
    plain = -sum(n / counts.total() * math.log(n / counts.total()) for n in counts.values())
    loss = last_epoch(out)["test_loss"]
    passed = loss < 0.9 * plain and (out / "model/config.json").exists()
    return passed, f"loss {loss:.2f} (the letters' frequencies get {plain:.2f})"


def prefers_word_order(out: Path, _printed: str) -> tuple[bool, str]:
    row = last_epoch(out)
    passed = row["test_accuracy"] > 0.6 and row["test_loss"] < 0.65
    return passed, f"accuracy {row['test_accuracy']:.1%}, loss {row['test_loss']:.2f} (from 0.69)"


def earns_more_reward(out: Path, _printed: str) -> tuple[bool, str]:
    before = json.loads((out / "metrics.jsonl").read_text().splitlines()[0])["test_score"]
    row = last_epoch(out)
    passed = row["test_score"] > 2 * before and row["train_score"] > 0.12
    return passed, f"held-out reward {row['test_score']:.3f} (from {before:.3f})"


def answers_and_stops(_out: Path, printed: str) -> tuple[bool, str]:
    return 3 < len(printed.strip()) < 256, printed.strip()[:40]


def cluster_is_healthy(_out: Path, printed: str) -> tuple[bool, str]:
    passed = len(re.findall("^ok ", printed, re.MULTILINE))
    return passed == 4, f"{passed} of 4 checks"


def hook_learns_the_same(out: Path, _printed: str) -> tuple[bool, str]:
    hook = json.loads((out / "benchmark.json").read_text())["trainers"]["ddp_sparse_rpc"]
    passed = hook["last_loss"] < 0.9 * hook["first_loss"] and hook["weight_difference"] < 1e-3
    return (
        passed,
        f"loss {hook['first_loss']:.2f} to {hook['last_loss']:.2f}, as by dense all-reduce",
    )


def names_the_images(_out: Path, printed: str) -> tuple[bool, str]:
    return printed.split() == ["Bag", "Trouser"], ", ".join(printed.split())


def writes_words(_out: Path, printed: str) -> tuple[bool, str]:
    return len(set(printed.split())) > 10, " ".join(printed.split()[:7]) + "..."


def labels_the_rows(_out: Path, printed: str) -> tuple[bool, str]:
    rows = (ROOT / "ddp_rpc/sample_data/topics.csv").read_text().splitlines()[1:]
    right = sum(
        row.endswith(f",{label}") for row, label in zip(rows, printed.splitlines(), strict=True)
    )
    return right > 0.8 * len(rows), f"{right} of {len(rows)} rows right"


def passes_every_check(_out: Path, printed: str) -> tuple[bool, str]:
    passed = len(re.findall("^ok ", printed, re.MULTILINE))
    return passed == 10, f"{passed} of 10 checks on the sample script"


@dataclass
class Example:
    folder: str
    script: str
    check: Check
    arguments: tuple[str, ...] = ()
    distributed: bool = True
    rpc: bool = False  # It needs RPC, or the results of a script that does.

    def words(self) -> list[str]:
        return [
            word.replace("{samples}", str(ROOT / self.folder / "sample_data"))
            for word in self.arguments
        ]

    def command(self) -> list[str]:
        folder = ROOT / self.folder
        arguments = self.words()
        if self.distributed:
            return ["bash", str(folder / "run_example.sh"), self.script, *arguments]
        return [sys.executable, str(folder / self.script), *arguments]


SERIES = "ddp_tutorial_series"
IMAGES = ("{samples}/images/bag.png", "{samples}/images/trouser.png")
LLM = "llm_tutorial_series"
BRIEFLY = ("--steps", "40")
EXAMPLES = [
    Example("launcher_example", "example.py", cluster_is_healthy),
    Example(SERIES, "minimal.py", prints_accuracy(0.9, "snapshot.pt")),
    Example(SERIES, "single_gpu.py", accuracy(0.8)),
    Example(SERIES, "multigpu.py", accuracy(0.8)),
    Example(SERIES, "multigpu_torchrun.py", accuracy(0.8)),
    Example(SERIES, "multinode.py", accuracy(0.8)),
    Example(SERIES, "multinode_tuned.py", accuracy(0.8)),
    Example(SERIES, "one_file.py", prints_accuracy(0.9)),
    Example(SERIES, "recipes/stream.py", accuracy(0.78)),
    Example(SERIES, "recipes/contrastive.py", accuracy(0.2)),
    Example(SERIES, "recipes/gan.py", draws_clothes),
    Example(SERIES, "recipes/plateau.py", accuracy(0.8)),
    Example(
        SERIES,
        "predict.py",
        names_the_images,
        ("runs/multigpu_torchrun", *IMAGES),
        distributed=False,
    ),
    Example(LLM, "single_gpu.py", beats_byte_counts, BRIEFLY),
    Example(LLM, "fsdp.py", beats_byte_counts),
    Example(LLM, "tensor_parallel.py", beats_byte_counts, BRIEFLY),
    Example(LLM, "pipeline.py", beats_byte_counts, BRIEFLY),
    Example(LLM, "context_parallel.py", beats_byte_counts, BRIEFLY),
    Example(LLM, "expert_parallel.py", beats_byte_counts, BRIEFLY),
    Example(LLM, "generate.py", writes_words, ("runs/fsdp", "--prompt", "the"), distributed=False),
    Example("llm_finetune", "finetune.py", learns_the_replies, ("--epochs", "2")),
    Example("llm_finetune", "dpo.py", prefers_word_order),
    Example("llm_finetune", "grpo.py", earns_more_reward),
    Example(
        "llm_finetune",
        "chat.py",
        answers_and_stops,
        ("runs/finetune", "--prompt", "Define something of the kind: food", "--temperature", "0.7"),
        distributed=False,
    ),
    Example("rnn_rpc", "main.py", beats_unigrams, rpc=True),
    Example("rnn_rpc", "generate.py", writes_words, ("runs/main",), distributed=False, rpc=True),
    Example("ddp_rpc", "main.py", accuracy(0.7), rpc=True),
    Example("ddp_rpc", "all_to_all.py", accuracy(0.7)),
    Example(
        "ddp_rpc",
        "predict.py",
        labels_the_rows,
        ("runs/all_to_all", "{samples}/topics.csv"),
        distributed=False,
    ),
    Example("parameter_server", "rpc_parameter_server.py", accuracy(0.75), rpc=True),
    Example("parameter_server", "batch_update_server.py", accuracy(0.8), rpc=True),
    Example("parameter_server", "local_sgd.py", accuracy(0.8)),
    Example("parameter_server", "sparse_rpc_benchmark.py", hook_learns_the_same, rpc=True),
    Example("script_checker", "check.py", passes_every_check),
]
FOLDERS = list(dict.fromkeys(example.folder for example in EXAMPLES))


def run(
    example: Example, directory: Path, limit: float, no_warnings: bool = False
) -> tuple[bool, str]:
    directory.mkdir(exist_ok=True)
    name = Path(example.script).stem
    printed = directory / f"{name}.out"
    errors = directory / f"{name}.err"
    environment = os.environ | {"PYTHON": sys.executable}
    with open(printed, "w") as out, open(errors, "w") as err:
        job = subprocess.Popen(
            example.command(), cwd=directory, env=environment, stdout=out, stderr=err
        )
        try:
            problem = f"exit status {job.returncode}" if job.wait(limit) else ""
        except subprocess.TimeoutExpired:
            problem = f"not done in {limit:g} s"
        finally:
            job.kill()  # Its workers notice, and follow.
            job.wait()
    print((printed.read_text() if example.distributed else "") + errors.read_text(), flush=True)
    warnings = [
        line for line in errors.read_text().splitlines() if line and not line.startswith("note: ")
    ]
    if no_warnings and warnings and not problem:
        problem = f"warned: {warnings[0][-200:]}"
    if problem:
        return False, problem
    try:
        return example.check(directory / "runs" / name, printed.read_text())
    except (OSError, LookupError, ValueError) as error:
        return False, f"no result ({type(error).__name__})"


@functools.cache
def has_rpc() -> bool:
    """False only if torch itself works.

    A broken install must fail the scripts, and not skip them.
    """
    code = (
        "import torch; print('no'); import torch.distributed.rpc as r; r.is_available() and "
        "print('yes')"
    )
    asked = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=300
    )
    return asked.stdout.split()[-1:] != ["no"]


def refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def new_directory(name: str) -> Path:
    try:
        Path("runs").mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime(f"{name}-%Y%m%d-%H%M%S-"), dir="runs"))
    except OSError as error:
        refuse(f"cannot write to runs/: {error.strerror}. Run this from another directory.")


def main() -> None:
    parser = argparse.ArgumentParser("run_distributed_examples.sh", description=__doc__)
    parser.add_argument(
        "folders", nargs="*", help=f"with commas between (default: {','.join(FOLDERS)})"
    )
    parser.add_argument(
        "--limit", type=float, default=300, help="most seconds for a script (default: 300)"
    )
    parser.add_argument(
        "--no-warnings", action="store_true", help="also fail a script that prints a warning"
    )
    parser.add_argument("--list", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    folders = [name.strip().rstrip("/") for name in ",".join(args.folders or FOLDERS).split(",")]
    if unknown := [name for name in folders if name not in FOLDERS]:
        refuse(f"there is no folder {unknown[0]!r}. Choose from {', '.join(FOLDERS)}.")
    examples = {f"{e.folder}/{e.script}": e for e in EXAMPLES if e.folder in folders}
    if args.list:
        print("\n".join(examples))
        return

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the running job is ended too.
    out = new_directory("examples")
    lines = []
    failed = 0
    skipped = 0
    began = time.monotonic()
    for name, example in examples.items():
        if example.rpc and not has_rpc():
            skipped += 1
            lines.append(f"{'skip':7}{name:53}this PyTorch has no RPC")
            continue
        print(f"== {name}", flush=True)
        start = time.monotonic()
        passed, result = run(example, out / example.folder, args.limit, args.no_warnings)
        failed += not passed
        lines.append(
            f"{'ok' if passed else 'FAILED':7}{name:45}{time.monotonic() - start:4.0f} s  {result}"
        )
    print(
        "\n".join(lines),
        f"\nResults and logs are in {out}. It took {time.monotonic() - began:.0f} s.",
    )
    print(
        f"{len(lines) - failed - skipped} passed, {failed} failed"
        + f", {skipped} skipped" * bool(skipped)
    )
    sys.exit(1 if failed or skipped == len(lines) else 0)


if __name__ == "__main__":
    main()
