"""TRL's DPOTrainer or GRPOTrainer for one epoch, with the flags of dpo.py and grpo.py.

Its default activation checkpointing and bf16 are off, as they are for ours on a CPU.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from reward import score
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer


class Timer(TrainerCallback):
    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        print(f"trained in {time.perf_counter() - self.began} s")


def as_chat(row: dict[str, str]) -> dict[str, Any]:
    chat = {"prompt": [{"role": "user", "content": row["question"]}]}
    for side in row.keys() & {"chosen", "rejected"}:
        chat[side] = [{"role": "assistant", "content": row[side]}]
    return chat


def rewards(completions: list[Any], **columns: Any) -> list[float | None]:
    return [score(turns[-1]["content"], None) for turns in completions]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("script", choices=["dpo.py", "grpo.py"])
for name in ("--model", "--data", "--score"):
    parser.add_argument(name)
for name in ("--global_batch_size", "--group_size", "--reply_tokens"):
    parser.add_argument(name, type=int)
args = parser.parse_args()

settings: dict[str, Any] = {
    "output_dir": "out",
    "num_train_epochs": 1,
    "gradient_checkpointing": False,
    "bf16": False,
    "use_cpu": True,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
rows = [as_chat(json.loads(line)) for line in Path(args.data).read_text().splitlines()]
parts: dict[str, Any] = {"train_dataset": Dataset.from_list(rows), "callbacks": [Timer()]}
if args.script == "dpo.py":
    reference = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    pairs = DPOConfig(per_device_train_batch_size=args.global_batch_size, **settings)
    DPOTrainer(model, reference, args=pairs, **parts).train()
else:
    groups = GRPOConfig(
        per_device_train_batch_size=args.global_batch_size * args.group_size,
        num_generations=args.group_size,
        max_completion_length=args.reply_tokens,
        **settings,
    )
    GRPOTrainer(model, rewards, args=groups, **parts).train()
