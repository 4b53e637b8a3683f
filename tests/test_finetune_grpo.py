"""grpo.py samples from the model itself, takes the policy gradient, and equals one process."""

import json
from collections import Counter

import pytest
import torch

from harness.finetuning import (
    BY_CODES,
    FOLDER,
    GRPO,
    PLAIN_SGD,
    chats,
    distance,
    job_for,
    load,
    refusal,
    run_many,
    succeeded,
    turn,
    write_model,
    write_rows,
)
from harness.results import metrics

RECORDS_REPLIES = f"""
import json, os, sys
sys.path.insert(0, {str(FOLDER)!r})
import scoring
original = scoring.Scorer.replies
def recorded(self, model, questions, seeds, device, stop_if_signalled, args):
    replies = original(self, model, questions, seeds, device, stop_if_signalled, args)
    if seeds and os.environ["RANK"] == "0":
        with open(f"{{args.out}}.replies", "a") as file:
            print(json.dumps([[r.question.prompt, r.tokens, r.score] for r in replies]), file=file)
    return replies
scoring.Scorer.replies = recorded
"""
STOPS = list(range(200, 260))  # So many that some replies are empty, and some are cut.


def sampled(tmp_path, name):
    """For each step, every reply's prompt, tokens and reward."""
    return [json.loads(line) for line in (tmp_path / f"{name}.replies").read_text().splitlines()]


def write_eager_to_stop(directory, family, **changes):
    write_model(directory, family, **changes)
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    return directory


def test_the_step_is_the_policy_gradient_of_what_was_sampled(launch, tmp_path):
    rows = [row | {"is_tied": number == 0} for number, row in enumerate(chats(3))]
    reward = BY_CODES.replace("return", "return 0.1 if row['is_tied'] else")
    (tmp_path / "reward.py").write_text(reward)
    job = ["--data", write_rows(tmp_path / "train.jsonl", rows), "--score", "reward.py"]
    job += ["--test_data", write_rows(tmp_path / "test.jsonl", rows), *PLAIN_SGD, "--lr", 1]
    job += ["--steps", 1, "--group_size", 7, "--reply_tokens", 4, "--temperature", 0.8]
    bases = {
        "packed": write_eager_to_stop(tmp_path / "llama", "llama", attention_dropout=0.5),
        "padded": write_eager_to_stop(tmp_path / "bloom", "bloom"),
    }
    runs = {name: [*job, "--model", base] for name, base in bases.items()}
    for name, log in run_many(launch, 2, runs, RECORDS_REPLIES, GRPO).items():
        succeeded(log)
        [replies] = sampled(tmp_path, name)
        lengths = [len(tokens) for _, tokens, _ in replies]
        cut = sum(tokens[-1] not in STOPS for _, tokens, _ in replies)
        assert len(replies) == 21 and 1 in lengths and cut > 0
        rewards = torch.tensor([reward for *_, reward in replies], dtype=torch.float64).view(3, 7)
        centred = rewards - rewards.mean(1, keepdim=True)
        advantages = (centred / (rewards.std(1, keepdim=True) + 1e-4)).flatten().tolist()
        model = load(bases[name])
        for (prompt, tokens, _), advantage in zip(replies, advantages, strict=True):
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            log_p = (logits / 0.8).log_softmax(-1)[range(len(tokens)), tokens]
            (-advantage * log_p.sum() / sum(lengths)).backward()
        trained = load(tmp_path / name / "model")
        for before, after in zip(model.parameters(), trained.parameters(), strict=True):
            assert (before - after - before.grad).abs().max() < 1e-5
        assert distance(bases[name], tmp_path / name / "model") > 0.01

        first, last = metrics(tmp_path / name)
        assert first["train_score"] is None and "test_score" in first
        expected = {"score": rewards.mean().item(), "reply_length": sum(lengths) / 21}
        expected |= {"cut_share": cut / 21, "tied_share": 1 / 3}
        assert {key: last[f"train_{key}"] for key in expected} == pytest.approx(expected)


def test_samples_follow_the_model_whatever_its_config_says(launch, tmp_path):
    base = write_model(tmp_path / "base", "llama", initializer_range=0.3)
    settings = {"do_sample": True, "top_k": 2, "temperature": 0.1, "repetition_penalty": 5.0}
    settings["suppress_tokens"] = list(range(100))
    (base / "generation_config.json").write_text(json.dumps(settings))
    job = [*job_for(GRPO, tmp_path), "--model", base, "--steps", 2, "--global_batch_size", 1]
    job += ["--group_size", 3000, "--reply_tokens", 1, "--temperature", 0.7, "--lr", 0]
    (tmp_path / "reward.py").write_text("def score(reply, row):\n    return 1\n")
    succeeded(run_many(launch, 1, {"out": job}, RECORDS_REPLIES, GRPO)["out"])

    for replies in sampled(tmp_path, "out"):
        logits = load(base)(torch.tensor([replies[0][0]])).logits[0, -1]
        expected = 3000 * (logits / 0.7).softmax(-1)
        counts = Counter(tokens[0] for _, tokens, _ in replies)
        found = torch.tensor([counts[token] for token in range(len(expected))])
        assert ((found - expected).abs() < 5 * expected.sqrt() + 3).all()
        assert expected.max() > 200
    exported = json.loads((tmp_path / "out/model/generation_config.json").read_text())
    assert exported["repetition_penalty"] == 5


def test_any_batch_and_group_on_three_ranks_equal_one(launch, tmp_path):
    job = [*job_for(GRPO, tmp_path), *PLAIN_SGD, "--lr", 0.05, "--steps", 6]
    job += ["--model", write_eager_to_stop(tmp_path / "base", "llama")]
    (tmp_path / "tied.py").write_text("def score(reply, row):\n    return 0.1\n")
    runs = {
        "all": [*job, "--global_batch_size", 4, "--group_size", 5, "--seq_len", 100],
        "lora": [*job, "--global_batch_size", 2, "--group_size", 4, "--lora_rank", 2],
        "fewer than ranks": [*job, "--global_batch_size", 1, "--group_size", 2, "--gathered_mb", 0],
        "tied": [*job, "--score", "tied.py", "--optimizer", "adamw", "--checkpoint_activations"],
    }
    for ranks in (1, 3):
        named = {f"{name} {ranks}": words for name, words in runs.items()}
        for log in run_many(launch, ranks, named, RECORDS_REPLIES, GRPO).values():
            succeeded(log)
    for name in runs:
        assert sampled(tmp_path, f"{name} 1") == sampled(tmp_path, f"{name} 3"), name
        assert distance(tmp_path / f"{name} 1/model", tmp_path / f"{name} 3/model") < 1e-4
        moved = distance(tmp_path / "base", tmp_path / f"{name} 3/model")
        assert moved == 0 if name == "tied" else moved > 1e-3


FAILS_LATER = """
calls = []
def score(reply, row):
    calls.append(1)
    assert len(calls) < 20
    return len(reply)
"""


def test_a_resume_has_the_same_reward_unless_that_failed(launch, tmp_path):
    job = [*job_for(GRPO, tmp_path), "--global_batch_size", 2, "--steps", 4]
    (tmp_path / "failing.py").write_text(FAILS_LATER)
    other = write_rows(tmp_path / "other.jsonl", [row | {"answer": 1} for row in chats(30)])
    runs = {
        "out": [*job, "--score", "failing.py"],
        "mended": [*job, "--out", "out"],
        "reward": [*job, "--out", "out", "--score", "failing.py"],
        "group": [*job, "--out", "out", "--group_size", 2],
        "length": [*job, "--out", "out", "--reply_tokens", 2],
        "answers": ["--data", other, *job[2:], "--out", "out"],
    }
    logs = run_many(launch, 1, runs, script=GRPO)
    assert "--score raised AssertionError" in refusal(logs["out"]) and "for row " in logs["out"]
    assert "step-2, with 2 steps to go" in succeeded(logs["mended"])
    assert "the checksum of --score is" in refusal(logs["reward"])
    assert "--group_size is 2, and was 3" in refusal(logs["group"])
    assert "--reply_tokens is 2, and was 5" in refusal(logs["length"])
    assert "the checksum of the data" in refusal(logs["answers"])


def test_the_rewards_own_modules_come_first_and_count_as_the_reward(launch, tmp_path):
    job = [*job_for(GRPO, tmp_path), "--global_batch_size", 2]
    reward = "from prompts import PRIZE\ndef score(reply, row):\n    return PRIZE\n"
    (tmp_path / "reward.py").write_text(reward)
    (tmp_path / "prompts.py").write_text("PRIZE = 4")
    log = run_many(launch, 1, {"out": [*job, "--steps", 1]}, script=GRPO)["out"]
    assert (
        "every group is tied" in succeeded(log) and metrics(tmp_path / "out")[1]["train_score"] == 4
    )
    (tmp_path / "prompts.py").write_text("PRIZE = -200")
    log = run_many(launch, 1, {"out": [*job, "--steps", 2]}, script=GRPO)["out"]
    assert "the checksum of --score" in refusal(log)


def test_what_it_reads_and_refuses(launch, tmp_path):
    question = turn("user", "Why?")
    reply = turn("assistant", "So.")
    (tmp_path / "reward.py").write_text(BY_CODES)
    same = {
        "list": {"prompt": [question], "answer": 4, "label": False},
        "with a completion": {"prompt": [question], "completion": "So."},
        "as JSON": {"prompt": json.dumps([question])},
        "conversation": {"messages": [question, reply]},
        "no reply": {"messages": [question]},
        "instruction": {"instruction": "Why?"},
    }
    rows = same | {"plain": {"prompt": "Why?"}, "prefilled": {"prompt": [question, reply]}}
    data = {
        name: ["--data", write_rows(tmp_path / f"{name}.jsonl", [row])]
        for name, row in rows.items()
    }
    runs = {name: [*words, "--score", "reward.py", "--show", 1] for name, words in data.items()}
    runs["no reference"] = [*data["list"], "--show", 1]
    runs["named reference"] = [*runs["no reference"], "--columns", "completion=answer"]
    with_system = write_rows(tmp_path / "system.jsonl", [same["list"] | {"system": "Be brief."}])
    runs["system"] = ["--data", with_system, *runs["named reference"][2:]]
    runs["no room"] = [*data["conversation"], "--seq_len", 260]
    runs["alone"] = ["--group_size", 1]
    runs["cold"] = ["--temperature", 0]
    logs = run_many(launch, 1, runs, script=GRPO)

    for name in (*same, "named reference"):
        assert logs[name].endswith("\n<|turn|>user\nWhy?<|end|><|turn|>assistant\n\nstatus 0\n")
    assert "system\nBe brief." in logs["system"]
    assert logs["plain"].endswith("\nWhy?\nstatus 0\n")
    assert "ends with the assistant's turn" in refusal(logs["prefilled"])
    assert "completion=answer" in refusal(logs["no reference"])
    assert "room for --reply_tokens 256 in --seq_len 260" in refusal(logs["no room"])
    assert "needs a number from 2" in refusal(logs["alone"]) and refusal(logs["cold"])
