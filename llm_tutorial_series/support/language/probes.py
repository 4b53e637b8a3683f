"""Find out whether the model or the loss was edited, by what it computes for fixed inputs."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .architecture import Architecture

# Deep and long enough to meet an edit to every fourth layer, or a window of 1,024 tokens.
SMALL_SHAPE = {
    "vocab_size": 64,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "tie_word_embeddings": False,
    "rms_norm_eps": 0.01,
    "rope_theta": 500.0,
    "rope_scaling": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256,
    },
}
LENGTH = 1100


def noise(name: str, *size: int) -> torch.Tensor:
    """From -1 to 1. NumPy promises that RandomState's numbers never change."""
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.tensor(generator.uniform(-1, 1, size), dtype=torch.float32)


@torch.no_grad()
def fingerprint_of(model: Callable[[torch.Tensor], Any], state: dict[str, Any]) -> list[float]:
    """The number of tensors, and three random projections of the logits. It overwrites `state`."""
    for name, tensor in state.items():
        if tensor.is_floating_point():
            scale = 0.4 if tensor.dim() > 1 else 1
            if name == "lm_head.weight":  # Large logits, on which a cap would show.
                scale = 4
            tensor.copy_(scale * noise(name, *tensor.shape))
    tokens = (noise("tokens", 1, LENGTH).abs() * 63).long()
    logits = model(tokens).flatten().double()
    projections = noise("projections", 3, len(logits)).double() @ logits / len(logits) ** 0.5
    return [len(state), *(round(value, 3) for value in projections.tolist())]


def fingerprint(architecture: Architecture, shape: dict[str, Any]) -> list[float]:
    """Of a small model with the options of `shape`. Dropout and first weights do not count."""
    try:
        model = architecture.build(shape | SMALL_SHAPE | architecture.small_shape).eval()
        return fingerprint_of(model, model.state_dict())
    except Exception:  # No stock model fails at this size, but an edit with fixed sizes may.
        return []


def unused_weights(architecture: Architecture, shape: dict[str, Any]) -> list[str]:
    """Those that are not frozen, but that the loss of a small model does not depend on."""
    tokens = torch.arange(64).unsqueeze(0)
    try:
        model = architecture.build(shape | SMALL_SHAPE | architecture.small_shape)
        weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        loss = model(tokens, tokens)[0]  # A model may return more after it.
        grads = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    except Exception:  # As above.
        return []
    return [name for name, grad in zip(weights, grads, strict=True) if grad is None]


def same_fingerprint(ours: list[float], theirs: Any) -> bool:
    if not isinstance(theirs, list) or len(ours) != len(theirs):
        return False
    return bool(np.allclose(ours, theirs, rtol=0, atol=0.003))


@torch.no_grad()
def is_cross_entropy(loss: Callable[..., torch.Tensor], vocab_size: int) -> bool:
    """Whether `loss(hidden, weight, targets)` is the plain sum over the tokens.

    The targets are the first and last of the vocabulary, where its special tokens are.
    """
    targets = torch.arange(-512, 512) % vocab_size
    hidden = 4 * noise("hidden", len(targets), 8)
    weight = noise("weight", vocab_size, 8)
    plain = 0.0
    for x, labels in zip(hidden.split(128), targets.split(128), strict=True):
        plain += F.cross_entropy(x @ weight.T, labels, reduction="sum").item()
    found = loss(hidden.unsqueeze(0), weight, targets.unsqueeze(0)).item()
    return abs(found - plain) < 2e-6 * plain
