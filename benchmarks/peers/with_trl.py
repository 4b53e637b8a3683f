"""TRL's SFTTrainer on questions and answers, for one epoch, with the loss on the answers.

Its default activation checkpointing and bf16 are off, as they are for finetune.py on a CPU.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer


class Timer(TrainerCallback):
    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = time.perf_counter() - self.began


def as_chat(row: dict[str, str]) -> dict[str, Any]:
    return {
        "prompt": [{"role": "user", "content": row["question"]}],
        "completion": [{"role": "assistant", "content": row["answer"]}],
    }


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model")
parser.add_argument("--data")
parser.add_argument(
    "--batch_size", type=int, help="examples, or with packing, rows of 1,024 tokens"
)
parser.add_argument("--packing", action="store_true")
parser.add_argument("--out", type=Path)
args = parser.parse_args()

config = SFTConfig(
    output_dir=str(args.out),
    num_train_epochs=1,
    per_device_train_batch_size=args.batch_size,
    packing=args.packing,
    gradient_checkpointing=False,
    bf16=False,
    use_cpu=True,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
rows = [json.loads(line) for line in Path(args.data).read_text().splitlines()]
timer = Timer()
SFTTrainer(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
    config,
    train_dataset=Dataset.from_list([as_chat(row) for row in rows]),
    callbacks=[timer],
).train()
print(f"trained in {timer.seconds} s")
