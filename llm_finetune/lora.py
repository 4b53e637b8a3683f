"""Add peft's adapters to a model, start them, and merge them into its weights."""

import math
from collections.abc import Iterator
from typing import Any

import peft
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from support.runtime import UsageError

# An embedding's rows that train. Despite the name, they take the place of the frozen ones.
TOKEN_ROWS = "trainable_tokens_delta.default"


def add_lora(model: PreTrainedModel, rank: int, alpha: int, tokens: list[int]) -> peft.PeftModel:
    """On every linear layer but the head. It changes `model` itself, and freezes the rest.

    The embeddings of `tokens` train too. No adapter can teach a model to write a token whose row
    in the head was never trained.
    """
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    names = {layer: name for name, layer in model.named_modules()}
    layers = [layer for layer in names if type(layer) in (nn.Linear, Conv1D) and layer is not head]
    token_layers = [embedding]
    if head.weight is not embedding.weight:  # peft keeps a tied head tied.
        token_layers.append(head)
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=[names[layer] for layer in layers],
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers),
        task_type="CAUSAL_LM",
    )
    if tokens:
        config.trainable_token_indices = {names[layer]: tokens for layer in token_layers}
    try:
        return peft.get_peft_model(model, config)  # type: ignore[return-value]
    except ValueError as error:
        raise UsageError(f"peft refuses this model: {error} Leave out --lora_rank.") from error


def is_adapter(name: str) -> bool:
    return "lora_" in name or "trainable_tokens_" in name


def plain_name(name: str) -> str:
    return name.replace(".token_adapter", "").replace(".base_layer", "")


def whole(tensor: Any) -> torch.Tensor:
    """An all-gather, so every rank must call it."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def first_value(model: nn.Module, name: str, generator: torch.Generator) -> torch.Tensor:
    """Of an adapter's whole weight, as peft starts it. The frozen weights must be filled."""
    shape = model.get_parameter(name).shape
    if "lora_A" in name:
        bound = 1 / math.sqrt(shape[1])
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)
    if "lora_B" in name:
        return torch.zeros(shape)
    layer: Any = model.get_submodule(name.removesuffix(f".{TOKEN_ROWS}"))
    return whole(layer.base_layer.weight).cpu()[layer.token_indices["default"]]


def merged_weights(model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    """One whole tensor at a time, under the plain model's name, with its adapter added in."""
    state = model.state_dict()
    for name, tensor in state.items():
        if is_adapter(name):
            continue
        tensor = whole(tensor)
        prefix = name.removesuffix(".base_layer.weight")
        if f"{prefix}.lora_A.default.weight" in state:
            layer: Any = model.get_submodule(prefix)
            down = whole(state[f"{prefix}.lora_A.default.weight"])
            up = whole(state[f"{prefix}.lora_B.default.weight"])
            change = layer.scaling["default"] * up @ down
            tensor = tensor.float() + (change.T if layer.fan_in_fan_out else change)
        elif f"{prefix}.{TOKEN_ROWS}" in state:
            layer = model.get_submodule(prefix)
            tokens = torch.tensor(layer.token_indices["default"], device=tensor.device)
            rows = whole(state[f"{prefix}.{TOKEN_ROWS}"])
            tensor = tensor.index_copy(0, tokens, rows.to(tensor.dtype))
        yield plain_name(name), tensor
