"""What llm_finetune must get right on a GPU, as far as a CPU can show it."""

import pytest

from harness.finetuning import (
    DPO,
    FINETUNE,
    FOLDER,
    GRPO,
    LEAKING,
    chats,
    distance,
    job_for,
    run_many,
    succeeded,
    write_model,
    write_rows,
)

# Rounds as a GPU's bf16 kernels may: always alike for one shape, and otherwise for another.
ROUNDS_BY_SHAPE = """
import torch
exact = torch.nn.functional.linear
def linear(inputs, weight, bias=None):
    outputs = exact(inputs, weight, bias)
    generator = torch.Generator().manual_seed(inputs.shape[-2])
    errors = torch.randn(outputs.shape[-1], generator=generator).to(outputs.dtype)
    return outputs * (1 + 0.05 * errors)
torch.nn.functional.linear = linear
"""
WATCHES_CUDNN = """
import peft, sys, torch
attention = torch.nn.functional.scaled_dot_product_attention
def watched(*args, **kwargs):
    print("cuDNN may attend:", torch.backends.cuda.cudnn_sdp_enabled(), file=sys.stderr)
    return attention(*args, **kwargs)
torch.nn.functional.scaled_dot_product_attention = watched
"""


@pytest.fixture
def job(tmp_path):
    return ["--data", write_rows(tmp_path / "chats.jsonl", chats(12)), "--steps", 2]


def write_tied_model_with_both_matrices(directory):
    """As Qwen3-0.6B is stored. transformers compares the two while it loads them."""
    from safetensors.torch import load_file, save_file

    path = write_model(directory, "qwen3", tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, path, metadata={"format": "pt"})
    return directory


def test_every_script_runs_with_no_cpu_backend_and_without_cudnn(job, launch, tmp_path):
    """As with NCCL, the simulated device's group refuses a CPU's tensors."""
    job += ["--model", write_tied_model_with_both_matrices(tmp_path / "base")]
    job += ["--optimizer", "sgd", "--lr", 0.05, "--precision", "fp32"]
    probes = {"simulated": {"devices": 2}, "patch": {"code": WATCHES_CUDNN}}
    launch.torchrun(1, FINETUNE, *job, "--out", "cpu").succeeds()
    trained = launch.torchrun(2, FINETUNE, *job, "--out", "sim", **probes).succeeds()
    chat = [FOLDER / "chat.py", "sim", "--prompt", "a", "--tokens", 2]
    talked = launch.python(*chat, **probes).succeeds()

    assert distance(tmp_path / "cpu/model", tmp_path / "sim/model") < 1e-5
    for output in (trained.output, talked.output):
        assert '"event": "compute"' in output
        assert "cuDNN may attend: False" in output and "cuDNN may attend: True" not in output


@pytest.mark.parametrize("script", [DPO, GRPO], ids=lambda script: script.stem)
def test_dpo_and_grpo_run_on_simulated_devices(script, launch, tmp_path):
    job = [*job_for(script, tmp_path), "--model", write_model(tmp_path / "base", "llama")]
    job += ["--steps", 2, "--optimizer", "sgd", "--lr", 0.05, "--precision", "fp32"]
    run_many(launch, 1, {"cpu": job}, script=script)
    trained = launch.torchrun(2, script, *job, "--out", "sim", simulated={"devices": 2}).succeeds()
    assert '"event": "compute"' in trained.output
    assert distance(tmp_path / "cpu/model", tmp_path / "sim/model") < 1e-5


def test_rounding_is_not_taken_for_a_leak_between_packed_examples(job, launch, tmp_path):
    runs = {
        family: [*job, "--model", write_model(tmp_path / f"{family}-base", family)]
        for family in ("llama", "gemma2", *LEAKING)
    }
    runs = {family: [*words, "--precision", "bf16"] for family, words in runs.items()}
    for family, log in run_many(launch, 1, runs, code=ROUNDS_BY_SHAPE).items():
        assert ("is run by itself" in succeeded(log)) == (family in LEAKING), family
