"""llm_finetune computes what transformers does, for many families and at any number of ranks."""

import json

import pytest
import torch
import torch.distributed.checkpoint

from harness.finetuning import (
    FAMILIES,
    LEAKING,
    chats,
    distance,
    load,
    reference_loss,
    run_many,
    write_model,
    write_model_with_vision,
    write_rows,
)
from harness.results import metrics

HELD_OUT = chats(7, seed=1)


@pytest.mark.parametrize(
    "families",
    [
        ["llama", "mixtral", "gpt2", "bloom"],
        [*FAMILIES.keys() - {"llama", "mixtral", "gpt2", "bloom"}],
    ],
    ids=["four", "the others"],
)
@pytest.mark.ci_cases("four")
def test_it_equals_transformers_and_one_process(families, launch, tmp_path):
    import peft

    job = ["--data", write_rows(tmp_path / "train.jsonl", chats(12))]
    job += ["--test_data", write_rows(tmp_path / "test.jsonl", HELD_OUT)]
    # Steps of 5, 5 and 2 examples: several passes, and a rank with nothing to do.
    job += ["--global_batch_size", 5, "--seq_len", 160, "--steps", 4]
    job += ["--optimizer", "sgd", "--lr", 0.05, "--clip", 0.9]
    runs = {}
    for family in families:
        model = write_model(tmp_path / family, family)
        runs[f"{family}-all"] = [*job, "--model", model]
        runs[f"{family}-lora"] = [*job, "--model", model, "--lora_rank", 2]
    logs = run_many(launch, 1, {f"{name}-1": words for name, words in runs.items()})
    recomputing = {
        f"{name}-3": [*words, "--checkpoint_activations"] for name, words in runs.items()
    }
    logs |= run_many(launch, 3, recomputing)

    for name in runs:
        if name == "mamba-lora":
            assert "error: peft refuses" in logs[f"{name}-3"]
            continue
        family = name.partition("-")[0]
        model, one, three = (tmp_path / n for n in (family, f"{name}-1", f"{name}-3"))
        before, count = reference_loss(load(model), model, HELD_OUT)
        after, _ = reference_loss(load(three / "model"), three / "model", HELD_OUT)
        for out in (one, three):
            assert logs[out.name].endswith("status 0\n"), logs[out.name]
            assert ("is run by itself" in logs[out.name]) == (family in LEAKING), name
            first, last = metrics(out)
            assert (first["step"], first["test_count"], last["step"]) == (0, count, 4), name
            assert first["test_loss"] == pytest.approx(before, abs=1e-4), name
            assert last["test_loss"] == pytest.approx(after, abs=1e-4), name
        assert distance(one / "model", three / "model") < 1e-4, name
        assert distance(model, three / "model") > 1e-3, name
        if "lora" in name:
            adapted = peft.PeftModel.from_pretrained(load(model), three / "adapter").eval()
            assert reference_loss(adapted, model, HELD_OUT)[0] == pytest.approx(after, abs=1e-4), (
                name
            )
            trained = torch.distributed.checkpoint.FileSystemReader(three / "snapshots/step-4")
            saved = [
                key for key in trained.read_metadata().state_dict_metadata if key.endswith("weight")
            ]
            assert saved and all("lora_" in key for key in saved), name


def test_a_model_with_an_unused_vision_tower_resumes(launch, tmp_path):
    model = write_model_with_vision(tmp_path / "base")
    data = write_rows(tmp_path / "chats.jsonl", chats(12))
    job = ["--model", model, "--data", data, "--test_data", data, "--global_batch_size", 4]
    job += ["--lr", 0.01, "--schedule", "constant", "--warmup_steps", 0]
    runs = {
        "first": [*job, "--steps", 2, "--out", "out"],
        "out": [*job, "--steps", 4],
        "unbroken": [*job, "--steps", 4],
    }
    logs = run_many(launch, 2, runs)

    assert logs["out"].endswith("status 0\n"), logs["out"]
    assert "the schedule was for 2 steps" in logs["out"] and "is in --data too" in logs["out"]
    assert distance(tmp_path / "out/model", tmp_path / "unbroken/model") == 0
    assert distance(tmp_path / "out/model", model) > 1e-3


def test_the_export_keeps_its_type_and_templates_and_stops(launch, tmp_path):
    from safetensors.torch import load_file
    from transformers import AutoTokenizer

    model = write_model(tmp_path / "base", "llama", torch.bfloat16)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/other.jinja").write_text("{{ messages }}")
    # A temperature without do_sample, which transformers loads, and refuses to save.
    (model / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 257}')
    question = {"role": "user", "content": "ping"}
    rows = [{"messages": [question, {"role": "assistant", "content": "pong"}]}] * 8
    job = ["--model", model, "--data", write_rows(tmp_path / "chats.jsonl", rows), "--steps", 40]
    job += ["--lr", 0.02, "--precision", "bf16", "--tensorboard", "--log_every", 20]
    logs = run_many(launch, 2, {"all": job, "lora": [*job, "--lora_rank", 8]})

    for name, log in logs.items():
        export = tmp_path / name / "model"
        assert "step 20 of 40" in log and "left" in log and "is run by itself" not in log
        assert list(tmp_path.glob(f"{name}/tensorboard/events*"))
        assert {t.dtype for t in load_file(export / "model.safetensors").values()} == {
            torch.bfloat16
        }
        assert json.loads((export / "config.json").read_text())["architectures"] == [
            "LlamaForCausalLM"
        ]
        tokenizer = AutoTokenizer.from_pretrained(export)
        assert tokenizer.chat_template.keys() == {"default", "other"}
        inputs = tokenizer.apply_chat_template(
            [question], add_generation_prompt=True, return_tensors="pt"
        )
        reply = load(export).generate(**inputs, max_new_tokens=30)[
            0, inputs["input_ids"].shape[1] :
        ]
        assert tokenizer.decode(reply) == "pong<|end|>"
