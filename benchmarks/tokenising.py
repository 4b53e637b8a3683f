"""What the language-model series' tokenising costs: on two ranks, after a kill, and once cached."""

import json
import os
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from checking import timed
from inputs import Inputs
from job import MOST_SECONDS, Job, Run
from rounds import Findings


def write_corpus(inputs: Inputs, megabytes: int) -> Path:
    """Documents of 20 sentences, drawn at random so that no two parts are the same."""
    sentences = inputs.text().read_text().splitlines()
    chance = random.Random(megabytes)
    path = inputs.directory / f"{megabytes}.jsonl"
    with open(path, "w") as file:
        while file.tell() < megabytes * 1e6:
            file.write(json.dumps({"text": " ".join(chance.choices(sentences, k=20))}) + "\n")
    return path


def write_model(inputs: Inputs) -> Path:
    """A config, and a byte-level BPE tokenizer of 8,000 tokens."""
    import tokenizers

    directory = inputs.directory / "bpe"
    directory.mkdir()
    (directory / "config.json").write_bytes((inputs.llama() / "config.json").read_bytes())
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(inputs.text())], 8000, special_tokens=["<end>"], show_progress=False)
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


def seconds_of(run: Run, out: str) -> float:
    return timed([*run.command(0), "--out", out], out)[0]


def finished_parts(out: str) -> dict[Path, int]:
    """With the time at which each was written."""
    records = Path(out).glob("tokens/*.json")
    return {path.with_suffix(".tokens"): path.stat().st_mtime_ns for path in records}


def after_a_kill(run: Run, parts: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        with Job(replace(run, out=Path(out))) as job:
            while len(finished_parts(out)) < 0.7 * parts:
                job.require(time.perf_counter() - job.start < MOST_SECONDS)
                job.require(job.launcher.poll() is None)
                time.sleep(0.05)
            job.workers = psutil.Process(job.launcher.pid).children()  # They get SIGKILL next.
        before = finished_parts(out)
        seconds = seconds_of(run, out)
        after = finished_parts(out)
        sizes = {path: path.stat().st_size for path in after}
        redone = sum(sizes[path] for path in after if before.get(path) != after[path])
    return {"after_kill_s": seconds, "after_kill_share": redone / sum(sizes.values())}


def one_round(model: Path, small: Path, large: Path) -> dict[str, Any]:
    words = ["--model", model, "--tokenise_only", "--data"]
    two = Run("llm_tutorial_series", "fsdp.py", 2, [*words, large])
    found = {}
    for name, run in (("one", replace(two, processes=1)), ("two", two)):
        with tempfile.TemporaryDirectory() as out:
            found[f"{name}_s"] = seconds_of(run, out)
            found[f"{name}_cached_s"] = seconds_of(run, out)
            parts = len(finished_parts(out))
    found |= after_a_kill(two, parts)
    for name, path in (("small", small), ("large", large)):
        with Job(Run(two.folder, "peers/cached_start.py", 1, [*words, path])) as job:
            figures = job.finish()
        found |= {f"{name}_{key}": figures[key] for key in ("start_ms", "read_ms")}
    return found


def tokenising(inputs: Inputs, rounds: int) -> Findings:
    files = [write_model(inputs), write_corpus(inputs, 15), write_corpus(inputs, 150)]
    os.environ["RAYON_NUM_THREADS"] = "1"  # The tokenizer's threads, in each process.
    try:
        return {"fsdp.py": [one_round(*files) for _ in range(rounds)]}
    finally:
        del os.environ["RAYON_NUM_THREADS"]
