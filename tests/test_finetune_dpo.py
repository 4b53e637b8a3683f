"""dpo.py equals TRL and one process, keeps its reference, and reads pairs however they come."""

import csv
import json
import math

import pytest
import torch

from harness.finetuning import (
    DPO,
    PLAIN_SGD,
    TEMPLATE,
    distance,
    learned,
    load,
    pairs,
    real_template,
    refusal,
    run_many,
    succeeded,
    turn,
    write_model,
    write_rows,
    write_tokenizer,
)
from harness.results import metrics

RATE = 0.01


def steps_of_trl(base, rows, steps, directory):
    """The model after so many steps on all of the rows, and the loss before and after each."""
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    config = DPOConfig(
        str(directory), beta=0.3, bf16=False, use_cpu=True, gradient_checkpointing=False
    )
    trainer = DPOTrainer(
        load(base),
        load(base),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(base, pad_token="</s>"),
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    optimizer = torch.optim.SGD(trainer.model.parameters(), RATE, momentum=0.9)
    losses = []
    for _ in range(steps):
        loss = trainer.compute_loss(trainer.model, batch)
        losses.append(loss.item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return trainer.model, [*losses, trainer.compute_loss(trainer.model, batch).item()]


def test_its_loss_and_gradient_are_trls(launch, tmp_path):
    chats = pairs(5)
    texts = [{key: " " + turns[-1]["content"] for key, turns in row.items()} for row in chats]
    sides = ("chosen", "rejected")
    data = {
        "chats": chats,
        "texts": texts,
        "implied chats": [{side: row["prompt"] + row[side] for side in sides} for row in chats],
        "implied texts": [{side: row["prompt"] + row[side] for side in sides} for row in texts],
    }
    # BLOOM cannot be packed, and GPT-2 has dropout, which TRL turns off too.
    families = dict(zip(data, ("llama", "bloom", "gpt2", "qwen3"), strict=True))
    runs = {}
    for name, rows in data.items():
        dropout = {"resid_pdrop": 0.5} if families[name] == "gpt2" else {}
        base = write_model(tmp_path / f"{name} base", families[name], **dropout)
        # TRL would also learn a line break after the token that ends the turn.
        write_tokenizer(base, TEMPLATE.replace("<|end|>\n", "<|end|>"))
        runs[name] = ["--model", base, "--data", write_rows(tmp_path / f"{name}.jsonl", rows)]
        runs[name] += ["--test_data", write_rows(tmp_path / f"{name} again.jsonl", rows)]
        runs[name] += [*PLAIN_SGD, "--lr", RATE, "--steps", 2, "--eval_every", 1, "--beta", 0.3]
    for name, log in run_many(launch, 2, runs, script=DPO).items():
        succeeded(log)
        model, losses = steps_of_trl(runs[name][1], data[name], 2, tmp_path / "trl")
        rows = metrics(tmp_path / name)
        assert [row["test_loss"] for row in rows] == pytest.approx(losses, abs=1e-4), name
        assert [row["train_loss"] for row in rows[1:]] == pytest.approx(losses[:2], abs=1e-4)
        assert losses[-1] < 0.68 and rows[0]["test_accuracy"] == 0 < rows[-1]["test_accuracy"]
        ours = load(tmp_path / name / "model").parameters()
        for weight, theirs in zip(ours, model.parameters(), strict=True):
            assert (weight - theirs).abs().max() / RATE < 1e-4, name  # In units of the gradient.


def test_three_ranks_equal_one_and_a_longer_run_has_the_same_reference(launch, tmp_path):
    base = write_model(tmp_path / "base", "llama", attention_dropout=0.3)
    job = ["--data", write_rows(tmp_path / "pairs.jsonl", pairs(30)), *PLAIN_SGD, "--lr", 0.02]
    # An epoch's last step has two pairs for three ranks, and a pair is longer than --seq_len.
    job += ["--global_batch_size", 5, "--seq_len", 128]
    runs = {"all": [*job, "--model", base], "lora": [*job, "--model", base, "--lora_rank", 2]}
    runs["adapter"] = [*job, "--model", "lora 3/adapter"]
    on_three = {f"{name} 3": [*words, "--steps", 50] for name, words in runs.items()}
    on_three["longer"] = [*runs["all"], "--steps", 2, "--checkpoint_activations"]
    run_many(launch, 3, on_three, script=DPO)

    on_one = {f"{name} 1": [*words, "--steps", 50] for name, words in runs.items()}
    on_one["longer"] = on_one["all 1"]
    on_one["beta"] = [*on_one["all 1"], "--beta", 1, "--out", "all 1"]
    logs = run_many(launch, 1, on_one, script=DPO)
    for name in runs:
        assert distance(tmp_path / f"{name} 1/model", tmp_path / f"{name} 3/model") < 1e-4
        first, last = metrics(tmp_path / f"{name} 3")
        assert first["test_loss"] == pytest.approx(math.log(2))  # An adapter is its own reference.
        assert last["test_loss"] == pytest.approx(
            metrics(tmp_path / f"{name} 1")[1]["test_loss"], abs=1e-4
        )
        assert last["test_loss"] < 0.68 and last["test_count"] == 3
    assert "48 steps to go" in logs["longer"]
    assert distance(tmp_path / "longer/model", tmp_path / "all 1/model") < 1e-4
    assert "--beta is 1.0, and was 0.1" in refusal(logs["beta"])

    write_model(base, "llama", initializer_range=0.05)
    logs = run_many(launch, 1, {"all 1": [*runs["all"], "--steps", 60]}, script=DPO)
    assert "has changed since" in refusal(logs["all 1"])


SIGNALS_ONCE = """
import os, signal, torch
calls = []
def gather(found, own, real=torch.distributed.all_gather_object, **options):
    if isinstance(own, dict) and own and "train" in next(iter(own)):
        calls.append(1)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
    return real(found, own, **options)
torch.distributed.all_gather_object = gather
"""


def test_a_stop_keeps_the_reference_so_far_and_swapped_files_are_refused(launch, tmp_path):
    files = [write_rows(tmp_path / f"{seed}.jsonl", pairs(12, seed)) for seed in (0, 1)]
    job = ["--global_batch_size", 3, "--log_every", 1, "--data", files[0], "--test_data", files[1]]
    runs = {"out": job, "again": [*job, "--out", "out"], "unbroken": job}
    runs["swapped"] = [*job[:4], "--data", files[1], "--test_data", files[0], "--out", "out"]
    logs = run_many(launch, 1, runs, SIGNALS_ONCE, DPO)
    assert "18 pairs done" in logs["out"] and logs["out"].endswith("status 75\n")
    assert logs["again"].count("pairs done") == 2
    assert distance(tmp_path / "out/model", tmp_path / "unbroken/model") == 0
    assert "the checksum of --test_data" in refusal(logs["swapped"])


QUESTION = turn("user", "Why?")
GOOD = turn("assistant", "Because.")
BAD = turn("assistant", "No idea")
SAME_PAIR = {
    "lists": {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]},
    "implied": {"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]},
    "UltraFeedback": {
        "prompt": "Why?",
        "chosen": [QUESTION, GOOD],
        "rejected": [QUESTION, BAD],
        "messages": [QUESTION, GOOD],
    },
    "text prompt": {"prompt": "Why?", "chosen": [GOOD], "rejected": [BAD]},
    "text replies": {"Prompt": [QUESTION], "Chosen": "Because.", "Rejected": "No idea"},
    "Alpaca": {"instruction": "Why?", "input": "", "chosen": "Because.", "rejected": "No idea"},
    "OpenAI": {"messages": {"messages": [QUESTION]}, "chosen": [GOOD], "rejected": [BAD]},
    "messages": {"messages": [QUESTION], "chosen": GOOD, "rejected": BAD},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Why?"}],
        "chosen": {"from": "gpt", "value": "Because."},
        "rejected": {"from": "gpt", "value": "No idea"},
    },
}


def test_what_it_reads_and_refuses(launch, tmp_path):
    earlier = [QUESTION, GOOD, QUESTION]
    rows = SAME_PAIR | {
        "earlier turns": {"chosen": [*earlier, GOOD], "rejected": [*earlier, BAD]},
        "silence": SAME_PAIR["text replies"] | {"Rejected": ""},
        "no chosen": SAME_PAIR["text replies"] | {"Chosen": ""},
        "equal": SAME_PAIR["lists"] | {"rejected": [GOOD]},
        "whole words": {"chosen": "It is blue", "rejected": "It is black"},
        "two prompts": {"chosen": [QUESTION, GOOD], "rejected": [turn("user", "How?"), BAD]},
        "no reply": {"chosen": [QUESTION, GOOD], "rejected": [QUESTION]},
        "another column": {"question": "Sum?", "chosen": "It is 4", "rejected": "It is 5"},
        "answered": {"messages": [QUESTION, GOOD], "chosen": "Because.", "rejected": "No idea"},
        "system": SAME_PAIR["implied"] | {"prompt": [turn("system", "Be brief."), QUESTION]},
        "JSON": {
            "prompt": [QUESTION],
            "chosen": '{"from": "Rome"}',
            "rejected": '{"role": "cook"}',
        },
        "no pair": {"messages": [QUESTION, GOOD]},
    }
    files = {name: write_rows(tmp_path / f"{name}.jsonl", [row]) for name, row in rows.items()}
    files["table"] = tmp_path / "pairs.csv"
    with files["table"].open("w", newline="") as file:
        table = [["My pairs"], [*rows["lists"]], map(json.dumps, rows["lists"].values())]
        csv.writer(file, delimiter=";").writerows(table)
    runs = {name: ["--data", path, "--show", 1] for name, path in files.items()}
    longer = {"prompt": [QUESTION], "chosen": [GOOD, QUESTION, GOOD], "rejected": [BAD]}
    runs["rewritten"] = ["--model", real_template(tmp_path, "qwen3"), "--show", 1]
    runs["rewritten"] += ["--data", write_rows(tmp_path / "longer.jsonl", [longer])]
    logs = run_many(launch, 1, runs, script=DPO)

    prompt = "<|turn|>user\nWhy?<|end|><|turn|>assistant\n"
    for name in (*SAME_PAIR, "table"):
        shown = f"chosen:\n{prompt}⟦Because.<|end|>⟧\nrejected:\n{prompt}⟦No idea<|end|>⟧\n"
        assert shown in succeeded(logs[name]), name
    assert learned(logs["earlier turns"]) == ["Because.<|end|>", "No idea<|end|>"]
    assert learned(logs["silence"]) == ["Because.<|end|>", "<|end|>"]
    assert learned(logs["no chosen"]) == learned(logs["equal"]) == learned(logs["no reply"]) == []
    assert learned(logs["JSON"]) == ['{"from": "Rome"}<|end|>', '{"role": "cook"}<|end|>']
    assert f"chosen:\n<|turn|>system\nBe brief.<|end|>{prompt}⟦" in logs["system"]
    assert "ends with the assistant's turn" in refusal(logs["answered"])
    assert "gets no chat template" in logs["whole words"]
    assert learned(logs["whole words"]) == [" blue<|end|>", " black<|end|>"]
    assert (logs["rewritten"].count("chosen:"), logs["rewritten"].count("rejected:")) == (2, 1)
    for name in ("two prompts", "another column"):
        assert "row 1" in refusal(logs[name]) and "should share a prompt" in logs[name]
    assert "needs one of these: chosen and rejected" in refusal(logs["no pair"])


def test_finetune_points_here_and_their_runs_do_not_mix(launch, tmp_path):
    data = ["--data", write_rows(tmp_path / "pairs.jsonl", pairs(6)), "--steps", 1]
    logs = run_many(launch, 1, {"refused": data, "out": [*data, "--columns", "completion=chosen"]})
    assert "dpo.py" in refusal(logs["refused"]) and succeeded(logs["out"])

    scored = [*data, "--model", "out/model", "--score", "exact", "--reply_tokens", 2]
    logs = run_many(launch, 1, {"out": data, "scored": scored}, script=DPO)
    assert "the script is dpo, and was finetune" in refusal(logs["out"])
    [sample] = map(json.loads, (tmp_path / "scored/samples.jsonl").read_text().splitlines())
    assert sample["reference"] in [row["chosen"][0]["content"] for row in pairs(6)]
