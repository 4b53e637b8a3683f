"""llm_finetune computes what transformers does, for many families and at any number of ranks."""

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
    succeeded,
    trained_sequences,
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
    job = ["--model", model, "--data", data, "--global_batch_size", 4]
    job += ["--lr", 0.01, "--schedule", "constant", "--warmup_steps", 0]
    runs = {
        "first": [*job, "--steps", 2, "--out", "out"],
        "out": [*job, "--steps", 4],
        "unbroken": [*job, "--steps", 4],
    }
    logs = run_many(launch, 2, runs)

    assert logs["out"].endswith("status 0\n"), logs["out"]
    assert "the schedule was for 2 steps" in logs["out"]
    assert distance(tmp_path / "out/model", tmp_path / "unbroken/model") == 0
    assert distance(tmp_path / "out/model", model) > 1e-3


def balance_by_transformers(model, tokens):
    """Its own loss, which pools all that it is given, for one sequence and one layer at a time."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    layers = model(input_ids=torch.tensor([tokens[:-1]]), output_router_logits=True).router_logits
    return sum(load_balancing_loss_func((layer,), 4, 2) for layer in layers) / len(layers)


def test_a_mixture_is_balanced_as_its_config_asks(launch, tmp_path):
    model = write_model(tmp_path / "base", "mixtral", router_aux_loss_coef=0.5)
    job = ["--model", model, "--data", write_rows(tmp_path / "train.jsonl", chats(5))]
    job += ["--test_data", write_rows(tmp_path / "test.jsonl", HELD_OUT)]
    job += ["--steps", 1, "--optimizer", "sgd", "--lr", 1, "--clip", 0]
    logs = run_many(launch, 1, {"one": job, "lora": [*job, "--lora_rank", 2]})
    run_many(launch, 3, {"three": job})

    expected = load(model)
    sequences = trained_sequences(tmp_path / "one")
    counts = [sum(label != -100 for label in labels) for _, labels in sequences]
    for (tokens, labels), count in zip(sequences, counts, strict=True):
        loss = expected(input_ids=torch.tensor([tokens]), labels=torch.tensor([labels])).loss
        loss = loss + 0.5 * balance_by_transformers(expected, tokens)
        (loss * count / sum(counts)).backward()
    torch.optim.SGD(expected.parameters(), lr=1).step()
    expected.save_pretrained(tmp_path / "expected")
    for name in ("one", "three"):
        assert distance(tmp_path / "expected", tmp_path / name / "model") < 1e-5
    assert "load-balancing" in logs["one"] and "load-balancing" not in succeeded(logs["lora"])
