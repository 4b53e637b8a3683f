"""A Llama, with the parameter names of Hugging Face's. Nothing here is distributed."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from loss import summed_loss

# Each attention's keys and values so far.
Cache = dict[nn.Module, tuple[torch.Tensor, torch.Tensor]]


@dataclass
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    tie_word_embeddings: bool
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, float] | None = None  # Llama 3's.


def rotations(config: Config, start: int, length: int, device: torch.device) -> torch.Tensor:
    """RoPE's angle for each position and pair of features.

    It is not a buffer, because `to_empty` would leave a buffer uninitialised.
    """
    exponents = torch.arange(0, config.head_dim, 2, device=device) / config.head_dim
    frequencies = 1 / config.rope_theta**exponents
    scaling = config.rope_scaling
    if scaling:  # Llama 3 lowers the low frequencies, to reach longer contexts.
        turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
        low = scaling["low_freq_factor"]
        high = scaling["high_freq_factor"]
        # `turns` counts rotations over the original context. Below `low`, a frequency is divided
        # by the factor. Above `high` it is kept, and in between it is interpolated.
        unchanged = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling["factor"], frequencies, unchanged)
    positions = torch.arange(start, start + length, device=device)
    return positions.unsqueeze(1) * frequencies


def rotate(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    a, b = x.chunk(2, dim=-1)
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.q_proj = nn.Linear(width, config.num_attention_heads * config.head_dim, bias=False)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * config.head_dim, bias=False)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * config.head_dim, bias=False)
        self.o_proj = nn.Linear(config.num_attention_heads * config.head_dim, width, bias=False)

    def forward(self, x: torch.Tensor, cache: Cache | None = None) -> torch.Tensor:
        """With a `cache`, give the prompt first, and then one token at a time."""
        # The number of heads is inferred, so this also works on a tensor-parallel rank's heads.
        heads = (-1, self.config.head_dim)
        q = self.q_proj(x).unflatten(2, heads)
        k = self.k_proj(x).unflatten(2, heads)
        v = self.v_proj(x).unflatten(2, heads)
        past = cache.get(self) if cache else None
        start = past[0].shape[1] if past else 0
        angles = rotations(self.config, start, q.shape[1], q.device).unsqueeze(1)
        q = rotate(q, angles)
        k = rotate(k, angles)
        if past:
            past_k, past_v = past
            k = torch.cat([past_k, k], dim=1)
            v = torch.cat([past_v, v], dim=1)
        if cache is not None:
            cache[self] = k, v
        q = q.transpose(1, 2)
        k = k.transpose(1, 2)
        v = v.transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=not past, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    """With `recompute`, it keeps only its input, and runs again during the backward pass."""

    def __init__(self, config: Config, recompute: bool) -> None:
        super().__init__()
        self.recompute = recompute
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = FeedForward(config)

    def compute(self, x: torch.Tensor, cache: Cache | None) -> torch.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cache=cache)
        return x + self.mlp(self.post_attention_layernorm(x))

    def forward(self, x: torch.Tensor, cache: Cache | None = None) -> torch.Tensor:
        if self.recompute:
            return checkpoint(self.compute, x, cache, use_reentrant=False, preserve_rng_state=False)
        return self.compute(x, cache)


class Llama(nn.Module):
    """For a pipeline stage, remove layers, or set the modules at either end to None."""

    def __init__(self, config: Config, recompute: bool = False) -> None:
        super().__init__()
        self.config = config
        self.loss = summed_loss
        width = config.hidden_size
        self.embed_tokens: Any = nn.Embedding(config.vocab_size, width)
        # Not a list, whose layers would change their names when one is removed.
        self.layers = nn.ModuleDict(
            {str(i): Layer(config, recompute) for i in range(config.num_hidden_layers)}
        )
        self.norm: Any = nn.RMSNorm(width, config.rms_norm_eps)
        # A tied model has no lm_head, and uses the embedding's weight. With only one parameter,
        # neither sharding nor loading can break the tie.
        self.lm_head = (
            None if config.tie_word_embeddings else nn.Linear(width, config.vocab_size, bias=False)
        )

    def forward(
        self, x: torch.Tensor, targets: torch.Tensor | None = None, cache: Cache | None = None
    ) -> torch.Tensor:
        """From tokens to logits, or with `targets` to the sum of the tokens' losses."""
        if not x.is_floating_point():  # Tokens, and not an earlier stage's activations.
            x = self.embed_tokens(x)
        for layer in self.layers.values():
            x = layer(x, cache)
        if self.norm is None:
            return x
        x = self.norm(x)
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        if targets is None:
            return F.linear(x, head.weight)
        return self.loss(x, head.weight, targets)
