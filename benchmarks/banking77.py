"""Banking77 as a chat task for llm_finetune: make the data, or score a model on it.

python benchmarks/banking77.py chats train.csv > train.jsonl
python benchmarks/banking77.py score test.csv MODEL
"""

import csv
import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SYSTEM = "Name the intent."


def read_chats(path: str) -> list[list[dict[str, str]]]:
    with open(path, newline="", encoding="utf-8") as file:
        return [
            [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": row["text"]},
                {"role": "assistant", "content": row["category"]},
            ]
            for row in csv.DictReader(file)
        ]


def share_right(chats: list[list[dict[str, str]]], name: str) -> float:
    """By greedy decoding in transformers. A reply counts if it is exact, and then ends."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    longest = max(len(tokenizer(chat[2]["content"])["input_ids"]) for chat in chats)
    chats = sorted(chats, key=lambda chat: len(chat[1]["content"]))
    right = 0
    for start in range(0, len(chats), 128):
        batch = chats[start : start + 128]
        prompts = [chat[:2] for chat in batch]
        inputs: Any = tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=longest + 1, do_sample=False)
        replies = tokenizer.batch_decode(
            output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        right += sum(
            reply == chat[2]["content"] for reply, chat in zip(replies, batch, strict=True)
        )
    return right / len(chats)


if __name__ == "__main__":
    action, path, *model_name = sys.argv[1:]
    if action == "chats":
        for messages in read_chats(path):
            print(json.dumps({"messages": messages}))
    else:
        print(
            f"{share_right(read_chats(path), model_name[0]):.2%} of the replies are exactly right"
        )
