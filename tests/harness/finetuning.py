"""Tiny models of many families, chats to train them on, and transformers' own loss to compare."""

import copy
import importlib.util
import json
import random
import re
from pathlib import Path

import torch

from .jobs import ROOT

FOLDER = ROOT / "llm_finetune"
FINETUNE = FOLDER / "finetune.py"
DPO = FOLDER / "dpo.py"
GRPO = FOLDER / "grpo.py"
# Once in torchrun, and not in each of its forks.
IMPORTED = {"patch": {"code": "import peft"}}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
GROUPED_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GROUPED_EXPERTS |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT_ATTENTION = {"kv_lora_rank": 8, "q_lora_rank": 8, "num_key_value_heads": 4}
LATENT_ATTENTION |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
FAMILIES = {
    "llama": SHAPE | {"tie_word_embeddings": True},
    "qwen2": SHAPE,
    "qwen3": SHAPE,
    "mistral": SHAPE | {"sliding_window": 7},
    "gemma2": SHAPE | {"sliding_window": 7, "final_logit_softcapping": 2.0},
    "gemma3_text": SHAPE | {"sliding_window": 7},
    "phi3": SHAPE,
    "granite": SHAPE | {"logits_scaling": 0.25},
    "mixtral": SHAPE | {"num_local_experts": 4},
    "qwen3_moe": SHAPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "deepseek_v3": SHAPE | GROUPED_EXPERTS | LATENT_ATTENTION,
    "glm4_moe": SHAPE | GROUPED_EXPERTS,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, **NO_DROPOUT},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "lfm2": SHAPE | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 4}
LINEAR_ATTENTION = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
LINEAR_ATTENTION |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
LINEAR_ATTENTION |= {"layer_types": ["linear_attention", "full_attention"]}
WITH_VISION = {
    "gemma3": {
        "text_config": SHAPE | {"vocab_size": 263},
        "vision_config": TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {
        "text_config": SHAPE | LINEAR_ATTENTION | {"vocab_size": 263},
        "vision_config": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
}
LEAKING = {"bloom", "lfm2", "mamba"}
BY_CODES = "def score(reply, row):\n    return sum(map(ord, reply)) % 7\n"
PLAIN_SGD = ["--optimizer", "sgd", "--clip", 0, "--warmup_steps", 0, "--schedule", "constant"]
MARKER = re.compile(r"<[\w/|｜▁]+>|\[/?[A-Z_]{4,}\]")


def write_tokenizer(
    directory, template=TEMPLATE, markers=("<|turn|>", "<|end|>"), eos="</s>", merges=()
):
    """Bytes as tokens. It adds a start token, and its end token does not end a turn."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*alphabet, *map("".join, merges)]
    plain = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, list(merges)))
    plain.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = decoders.ByteLevel()
    plain.add_special_tokens(["<s>", eos, *markers])
    start = ("<s>", len(pieces))
    plain.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[start])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=plain, bos_token="<s>", eos_token=eos)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(directory)
    return directory


def real_templates():
    return Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")


def real_template(directory, name, eos="</s>", merges=()):
    """A tokenizer with TRL's copy of a model's template."""
    template = (real_templates() / f"{name}.jinja").read_text()
    markers = sorted(set(MARKER.findall(template)))
    return write_tokenizer(directory / name, template, markers, eos, merges)


def write_model(directory, family, dtype=torch.float32, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    write_tokenizer(directory)
    tokens = {"vocab_size": 263, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
    config = AutoConfig.for_model(family, **FAMILIES[family] | tokens | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # Large enough for a leak or a wrong position to show.
        weight.data += 0.1 * torch.randn_like(weight)
    model.to(dtype)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # As in the real ones, bf16 cannot hold these.
            buffer.data = 5 + 0.03 * torch.randn(len(buffer))
    model.save_pretrained(directory)
    return directory


def write_model_with_vision(directory, family="gemma3"):
    from transformers import AutoConfig, AutoModelForImageTextToText

    write_tokenizer(directory)
    config = AutoConfig.for_model(family, **copy.deepcopy(WITH_VISION[family]))
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    return directory


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chats(count, seed=0):
    chance = random.Random(seed)

    def words():
        return " ".join(chance.choices(["a", "bee", "sea", "do"], k=chance.randint(1, 6)))

    roles = (["user", "assistant"] * chance.randint(1, 2) for _ in range(count))
    return [{"messages": [turn(role, words()) for role in order]} for order in roles]


def pairs(count, seed=0):
    """Each has a prompt of one or three turns."""
    rows = []
    for row, other in zip(chats(count, seed), chats(count, seed + 100), strict=True):
        *prompt, chosen = row["messages"]
        rejected = turn("assistant", other["messages"][-1]["content"] + " no")
        rows.append({"prompt": prompt, "chosen": [chosen], "rejected": [rejected]})
    return rows


def job_for(script, directory):
    """The data for a script, and for GRPO a reward that differs from reply to reply."""
    rows = pairs(30) if script == DPO else chats(30)
    words = ["--data", write_rows(directory / f"{script.stem}.jsonl", rows)]
    if script != GRPO:
        return words
    (directory / "reward.py").write_text(BY_CODES)
    return [*words, "--score", directory / "reward.py", "--reply_tokens", 5, "--group_size", 3]


@torch.no_grad()
def reference_loss(model, directory, rows):
    """transformers' own, an example at a time, with labels that are put together by hand."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(directory)
    total, count = 0.0, 0
    for row in rows:
        tokens, labels = [tokenizer.bos_token_id], [-100]
        for message in row["messages"]:
            pieces = [f"<|turn|>{message['role']}\n", message["content"] + "<|end|>", "\n"]
            for place, piece in enumerate(pieces):
                new = tokenizer(piece, add_special_tokens=False)["input_ids"]
                is_learned = place == 1 and message["role"] == "assistant"
                tokens += new
                labels += new if is_learned else [-100] * len(new)
        learned = sum(label != -100 for label in labels)
        loss = model(input_ids=torch.tensor([tokens]), labels=torch.tensor([labels])).loss
        total += loss.item() * learned
        count += learned
    return total / count, count


def load(directory):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def distance(first, second):
    pairs = zip(load(first).parameters(), load(second).parameters(), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs)


def run_many(launch, processes, runs, code="", script=FINETUNE, **probes):
    """Each run's output, which ends in `status N`. Its --out is its name, unless it gives one."""
    runs = {name: ["--out", name, *map(str, words)] for name, words in runs.items()}
    (launch.directory / "runs.json").write_text(json.dumps(runs))
    env = {"HF_HOME": launch.directory / "cache", "HF_HUB_OFFLINE": 1}
    probes["patch"] = {"code": f"import peft\n{code}"}
    driver = ROOT / "tests/harness/many_runs.py"
    job = launch.torchrun(processes, driver, script, "runs.json", env=env, **probes).ends(900)
    logs = {name: launch.directory / f"{name}.log" for name in runs}
    logs = {name: path.read_text() for name, path in logs.items() if path.exists()}
    assert job.status == 0, f"{job}\n{[*logs.values()][-1:]}"
    return logs


def succeeded(log):
    assert log.endswith("status 0\n"), log
    return log


def learned(log):
    """The texts that --show marks."""
    return re.findall("⟦(.*?)⟧", succeeded(log).partition("--- row")[2], re.DOTALL)


def refusal(log):
    errors = re.findall("^error: .*", log, re.MULTILINE)
    assert len(errors) == 1 and log.endswith("status 1\n") and "Traceback" not in log, log
    return errors[0]


def trained_sequences(out):
    """The tokens and labels that a run of one process kept."""
    lines = (out / ".finetune/tokens/train-0.jsonl").read_text().splitlines()
    examples = [json.loads(line)[1] for line in lines]
    return [pair for one in examples for pair in zip(one["tokens"], one["labels"], strict=True)]
