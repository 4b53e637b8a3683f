"""What llm_finetune exports is the model that it trained, for transformers and peft alone."""

import json

import pytest
import torch

from harness.finetuning import (
    FAMILIES,
    chats,
    load,
    reference_loss,
    run_many,
    succeeded,
    turn,
    write_model,
    write_model_with_vision,
    write_rows,
)
from harness.results import metrics

HELD_OUT = chats(7, seed=1)
PING = turn("user", "ping")
PONGS = [{"messages": [PING, turn("assistant", "pong")]}] * 8


@pytest.fixture
def data(tmp_path):
    words = ["--data", write_rows(tmp_path / "train.jsonl", chats(8))]
    return [*words, "--test_data", write_rows(tmp_path / "test.jsonl", HELD_OUT)]


def reply_to_ping(model, directory):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer.apply_chat_template([PING], add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=30)[0]
    return tokenizer.decode(tokens[inputs["input_ids"].shape[1] :])


def types(directory):
    from safetensors.torch import load_file

    return {name: t.dtype for name, t in load_file(directory / "model.safetensors").items()}


@pytest.mark.parametrize(
    "families", [["deepseek_v3", "glm4_moe"], [*FAMILIES]], ids=["routing biases", "all"]
)
@pytest.mark.ci_cases("routing biases")
def test_a_bf16_export_gets_the_logged_loss(families, data, launch, tmp_path):
    runs = {}
    for family in families:
        job = [*data, "--model", write_model(tmp_path / family, family, torch.bfloat16)]
        runs[f"{family}-unchanged"] = [*job, "--steps", 1, "--lr", 0]  # So nothing is rounded.
        runs[f"{family}-trained"] = [*job, "--steps", 2, "--lr", 0.003]
        if family != "mamba":
            runs[f"{family}-lora"] = [*job, "--steps", 2, "--lora_rank", 2, "--precision", "bf16"]
    logs = run_many(launch, 2, runs)

    for name, log in logs.items():
        succeeded(log)
        export = tmp_path / name / "model"
        loss, _ = reference_loss(load(export), export, HELD_OUT)
        rounding = 1e-6 if name.endswith("unchanged") else 2**-8
        assert loss == pytest.approx(metrics(tmp_path / name)[-1]["test_loss"], rel=rounding), name
        assert torch.bfloat16 in types(export).values(), name


def test_the_export_keeps_its_type_and_templates_and_stops(launch, tmp_path):
    from transformers import AutoTokenizer

    model = write_model(tmp_path / "base", "llama", torch.bfloat16)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/other.jinja").write_text("{{ messages }}")
    # A temperature without do_sample, which transformers loads, and refuses to save.
    (model / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 257}')
    job = ["--model", model, "--data", write_rows(tmp_path / "chats.jsonl", PONGS), "--steps", 40]
    job += ["--lr", 0.02, "--precision", "bf16", "--tensorboard", "--log_every", 20]
    logs = run_many(launch, 2, {"all": job, "lora": [*job, "--lora_rank", 8]})

    for name, log in logs.items():
        export = tmp_path / name / "model"
        assert "step 20 of 40" in log and "left" in log and "is run by itself" not in log
        assert list(tmp_path.glob(f"{name}/tensorboard/events*"))
        assert set(types(export).values()) == {torch.bfloat16}
        config = json.loads((export / "config.json").read_text())
        assert config["architectures"] == ["LlamaForCausalLM"]
        assert AutoTokenizer.from_pretrained(export).chat_template.keys() == {"default", "other"}
        assert reply_to_ping(load(export), export) == "pong<|end|>"


def test_lora_learns_tokens_that_the_model_has_never_met(launch, tmp_path):
    """The template's markers are past the embedding's end, or have the rows of another token."""
    import peft
    from transformers import AutoTokenizer

    for name, rows, tied in (("short", 258, False), ("tied", 258, True), ("unmet", 263, False)):
        base = load(
            write_model(tmp_path / name, "llama", vocab_size=rows, tie_word_embeddings=tied)
        )
        base.model.norm.weight.data *= 8  # Or no adapter could make it sure of any token.
        base.lm_head.weight.data[258:] = base.lm_head.weight.data[0]
        base.save_pretrained(tmp_path / name)
    job = ["--data", write_rows(tmp_path / "chats.jsonl", PONGS), "--steps", 40, "--lr", 0.01]
    lora = [*job, "--lora_rank", 8]
    runs = {f"{name}-lora": [*lora, "--model", name] for name in ("short", "tied", "unmet")}
    runs["short-all"] = [*job, "--model", "short"]
    runs["unmet-frozen"] = [*lora, "--model", "unmet", "--freeze_embeddings"]
    logs = run_many(launch, 2, runs)

    for name, log in logs.items():
        assert ("the embedding grows from 258 to 260" in succeeded(log)) != ("unmet" in name)
        out = tmp_path / name
        models = [load(out / "model")]
        if (out / "adapter").exists():
            base = load(tmp_path / name.partition("-")[0])
            if "unmet" not in name:
                base.resize_token_embeddings(len(AutoTokenizer.from_pretrained(out / "adapter")))
            models.append(peft.PeftModel.from_pretrained(base, out / "adapter"))
        assert (reply_to_ping(models[0], out / "model") == "pong<|end|>") != ("frozen" in name)
        for model in models:
            ends = reply_to_ping(model, out / "model").startswith("pong<|end|>")
            loss, _ = reference_loss(model, out / "model", PONGS[:1])
            assert ends != ("frozen" in name), name
            assert loss == pytest.approx(metrics(out)[-1]["test_loss"], abs=1e-4), name


def test_a_multimodal_model_keeps_its_processor_and_its_class(data, launch, tmp_path):
    import peft
    import transformers

    classes = {
        "gemma3": transformers.Gemma3ForConditionalGeneration,
        "qwen3_5": transformers.Qwen3_5ForConditionalGeneration,
    }
    runs = {}
    for family in classes:
        model = write_model_with_vision(tmp_path / f"{family}-base", family)
        runs[family] = [*data, "--model", model, "--lora_rank", 2, "--steps", 3, "--lr", 0.02]
    pictures = {"boi_token": "<|turn|>", "eoi_token": "<|end|>", "image_token": "</s>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tmp_path / "gemma3-base", extra_special_tokens=pictures
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 8, "width": 8})
    processor = transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, 4)
    processor.save_pretrained(tmp_path / "gemma3-base")
    logs = run_many(launch, 2, runs)

    for family, own_class in classes.items():
        succeeded(logs[family])
        out = tmp_path / family
        first, last = (row["test_loss"] for row in metrics(out))
        base = own_class.from_pretrained(tmp_path / f"{family}-base")
        adapted = peft.PeftModel.from_pretrained(base, out / "adapter")
        text_only = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
        for model in (adapted, own_class.from_pretrained(out / "model"), text_only):
            loss, _ = reference_loss(model, out / "model", HELD_OUT)
            assert last < first - 0.01 and loss == pytest.approx(last, abs=1e-4), family
    exported = transformers.AutoProcessor.from_pretrained(tmp_path / "gemma3/model")
    assert exported.image_processor.size["height"] == 8 and exported.image_seq_length == 4
