"""llm_finetune on GSM8K as conversations: its speed beside TRL's, and its memory."""

import gzip
import itertools
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from checking import timed
from job import ROOT
from rounds import Findings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = 48
PROMPTS = 64
PAIRS = 16
GROUPS = 8
REPLY_TOKENS = 48
COLUMNS = ["--columns", "instruction=question", "output=answer"]
TWO_THREADS = ["env", "OMP_NUM_THREADS=2"]
# Otherwise glibc keeps each gathered layer's memory, which a GPU's allocator does not.
RETURN_MEMORY = ["env", "MALLOC_MMAP_THRESHOLD_=131072"]
# SmolLM2-360M's shape, with new weights. In another process, which takes its memory with it.
WRITE_LARGER_MODEL = f"""
import sys, transformers as t
shape = dict(hidden_size=960, intermediate_size=2560, num_hidden_layers=32, num_attention_heads=15)
config = t.AutoConfig.from_pretrained("{MODEL}", num_key_value_heads=5, **shape)
t.AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[1])
t.AutoTokenizer.from_pretrained("{MODEL}").save_pretrained(sys.argv[1])
"""


def torchrun(processes: int) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]


def finetune(
    processes: int, words: list[Any], before: list[str], name: str = "finetune.py"
) -> tuple[str, dict[str, Any]]:
    """What it printed, and its last row of metrics."""
    columns = COLUMNS[:2] if name == "dpo.py" else COLUMNS
    script = [str(ROOT / "llm_finetune" / name), *map(str, words), *columns, "--out", "out"]
    with tempfile.TemporaryDirectory() as directory:
        _, printed = timed([*before, *torchrun(processes), *script], directory)
        last = Path(directory, "out/metrics.jsonl").read_text().splitlines()[-1]
    return printed, json.loads(last)


def write_rows(lines: list[str], path: Path) -> Path:
    path.write_text("\n".join(lines) + "\n")
    return path


def speed(lines: list[str], directory: Path, rounds: int) -> Findings:
    """Seconds to train on the same examples once, in one process with two threads."""
    data = write_rows(lines[:EXAMPLES], directory / "train.jsonl")
    held_out = write_rows(lines[-1:], directory / "test.jsonl")
    common = ["--model", MODEL, "--data", str(data)]
    peer = [*TWO_THREADS, sys.executable, str(ROOT / "benchmarks/peers/with_trl.py"), *common]
    peers = {
        "TRL with padding": ["--batch_size", "8"],
        "TRL with packing": ["--batch_size", "2", "--packing"],
    }
    found: Findings = {name: [] for name in ("finetune.py", *peers)}
    for _ in range(rounds):
        words = [*common, "--test_data", held_out, "--global_batch_size", 8]
        printed, row = finetune(1, words, TWO_THREADS)
        tokens = int(re.findall(r"([\d,]+) tokens, of which", printed)[0].replace(",", ""))
        found["finetune.py"].append({"samples_per_s": row["tokens_per_s"]})
        for name, options in peers.items():
            _, printed = timed([*peer, *options, "--out", "out"], str(directory))
            seconds = float(re.findall(r"trained in (\S+) s", printed)[0])
            found[name].append({"samples_per_s": tokens / seconds})
    return found


def against_trl(
    script: str, words: list[Any], count: int, directory: Path, rounds: int
) -> Findings:
    """Examples a second in one epoch. Ours is timed by its steps, and by its reference's passes."""
    peer = [sys.executable, str(ROOT / "benchmarks/peers/with_trl_preferences.py"), script]
    found: Findings = {script: [], "TRL": []}
    for _ in range(rounds):
        held_out = ["--test_data", directory / "test.jsonl", "--log_every", 1]
        printed, _ = finetune(1, [*words, *held_out], TWO_THREADS, script)
        ours = sum(map(float, re.findall(r"reference took (\S+) s", printed)))
        ours += float(re.findall(r"steps took (\S+) s", printed)[0])
        found[script].append({"samples_per_s": count / ours})
        _, printed = timed([*TWO_THREADS, *peer, *map(str, words)], str(directory))
        found["TRL"].append(
            {"samples_per_s": count / float(re.findall(r"trained in (\S+) s", printed)[0])}
        )
    return found


def dpo(lines: list[str], directory: Path, rounds: int) -> Findings:
    """The rejected reply is the next problem's answer."""
    rows = [json.loads(line) for line in lines[: PAIRS + 2]]
    pairs = [
        json.dumps(
            {"question": row["question"], "chosen": row["answer"], "rejected": other["answer"]}
        )
        for row, other in itertools.pairwise(rows)
    ]
    write_rows(pairs[-1:], directory / "test.jsonl")
    data = write_rows(pairs[:-1], directory / "train.jsonl")
    words = ["--model", MODEL, "--data", data, "--global_batch_size", 4]
    return against_trl("dpo.py", words, PAIRS, directory, rounds)


def grpo(lines: list[str], directory: Path, rounds: int) -> Findings:
    """The reward is a checksum of the reply, so that no group is tied and skipped."""
    write_rows(lines[-1:], directory / "test.jsonl")
    data = write_rows(lines[:GROUPS], directory / "train.jsonl")
    words = ["--model", MODEL, "--data", data, "--global_batch_size", 2, "--group_size", 8]
    words += ["--reply_tokens", REPLY_TOKENS, "--score", ROOT / "benchmarks/peers/reward.py"]
    return against_trl("grpo.py", words, GROUPS, directory, rounds)


def scoring(lines: list[str], directory: Path, rounds: int) -> Findings:
    """Prompts a second at step 0, on two ranks and in two processes that each have the model."""
    data = write_rows(lines[:1], directory / "train.jsonl")
    held_out = write_rows(lines[-PROMPTS:], directory / "test.jsonl")
    job = ["--model", MODEL, "--data", data, "--test_data", held_out, "--steps", 1]
    job += ["--score", "exact", "--reply_tokens", REPLY_TOKENS]
    ours = {
        "finetune.py": [],
        "with LoRA": ["--lora_rank", 16],
        "--gathered_mb 0": ["--gathered_mb", 0],
    }
    peer = [
        str(ROOT / "benchmarks/peers/plain_generate.py"),
        MODEL,
        str(held_out),
        str(REPLY_TOKENS),
    ]
    found: Findings = {}
    for _ in range(rounds):
        printed = {name: finetune(2, [*job, *words], [])[0] for name, words in ours.items()}
        printed["transformers' generate"] = timed([*torchrun(2), *peer], str(directory))[1]
        for name, text in printed.items():
            seconds = float(re.findall(r"replies in (\S+) s", text)[0])
            found.setdefault(name, []).append({"samples_per_s": PROMPTS / seconds})
    return found


def memory(lines: list[str], directory: Path, rounds: int) -> Findings:
    model = directory / "larger"
    timed([sys.executable, "-c", WRITE_LARGER_MODEL, str(model)], str(directory))
    few = write_rows(lines[:8], directory / "few.jsonl")
    held_out = write_rows(lines[-8:], directory / "held_out.jsonl")
    job = ["--test_data", held_out, "--steps", 2, "--global_batch_size", 4, "--seq_len", 512]
    runs = {
        "one process": (1, [*job, "--model", model, "--data", few]),
        "four ranks": (4, [*job, "--model", model, "--data", few]),
        "tiny": (1, [*job, "--data", write_rows(lines, directory / "once.jsonl")]),
        "tiny, tenfold": (1, [*job, "--data", write_rows(lines * 10, directory / "ten.jsonl")]),
    }
    return {
        name: [{"peak_mb": finetune(processes, words, RETURN_MEMORY)[1]["peak_memory_mb"]}]
        for name, (processes, words) in runs.items()
    }


def read_lines(gsm8k: Path) -> list[str]:
    return gzip.decompress(gsm8k.read_bytes()).decode().splitlines()
