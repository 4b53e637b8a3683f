"""Estimate the memory that each rank needs, from the model's shape and the layout alone."""

import os
from argparse import Namespace
from typing import Any

import torch

from .layouts import Layout, choose_layout
from .limits import require_memory
from .model_source import read_shape
from .peak_memory import peak_memory_mb
from .printing import say
from .process import set_allocator_to_return_memory

SNAPSHOT, PYTHON = "copy for a background save", "Python and PyTorch"
LARGE = 200e6  # Bytes of weights from which the allocator matters more for memory than for speed.
LOADED_LATER = 130e6  # PyTorch's kernels, which are not in memory until they run.


def layer_weights(shape: dict[str, Any]) -> int:
    heads = shape["num_attention_heads"] + shape["num_key_value_heads"]
    return shape["hidden_size"] * (2 * heads * shape["head_dim"] + 3 * shape["intermediate_size"] + 2)


def all_weights(shape: dict[str, Any]) -> int:
    ends = shape["vocab_size"] * (1 if shape["tie_word_embeddings"] else 2) + 1
    return shape["num_hidden_layers"] * layer_weights(shape) + ends * shape["hidden_size"]


def stage_bytes(shape: dict[str, Any], layout: Layout, stage: int, args: Namespace) -> dict[str, float]:
    """At the peak of a step, for a rank of this stage."""
    width, vocabulary, tp = shape["hidden_size"], shape["vocab_size"], layout.tp
    depth, last, piped = shape["num_hidden_layers"], stage == layout.pp - 1, hasattr(args, "pp")
    layers = depth * (stage + 1) // layout.pp - depth * stage // layout.pp
    ends = min((stage == 0) + last, 1 if shape["tie_word_embeddings"] else 2) * vocabulary * width / tp
    layer, size = layer_weights(shape) / tp, 2 if args.precision == "bf16" else 4
    whole = layers * layer + ends
    own, moments = 4 * whole / layout.shards, 2 if args.optimizer == "adamw" else 0

    # For each token, a layer keeps its norms' values, the attention's, and the feed-forward's four.
    tokens = layout.rows(args) // layout.microbatches * args.seq_len
    heads = 2 * (shape["num_attention_heads"] + shape["num_key_value_heads"]) * shape["head_dim"]
    one_layer = size * tokens * (2 * width + (4 * width + heads + 4 * shape["intermediate_size"]) / tp)
    kept = layers * (size * tokens * width / tp if args.checkpoint_activations else one_layer)
    under_way = layout.microbatches if getattr(args, "pipeline_schedule", "") == "gpipe" else layout.pp - stage
    logits = 3 * tokens / tp if tp > 1 else 2 * min(tokens, max(128, width)) + 2 * width
    activations = kept * under_way + one_layer + last * 4 * vocabulary * logits

    gradients, gathered = own, (2 * layer + ends) * size + (3 * layer + ends) * 4
    if not hasattr(args, "replicas"):
        gathered = 0 if size == 4 else 2 * whole
    elif piped:  # A stage stays gathered, with whole gradients, until its last micro-batch.
        gathered, gradients = whole * (size + 4) + 2 * layer * 4, own * (layout.accumulate > 1)
    if not piped and layout.accumulate == 1:  # Gradients come as activations go, so only the larger counts.
        activations, gradients = (activations, 0) if activations > own + one_layer else (one_layer, own)
    return {
        "weights": own,
        "optimizer": moments * own,
        "gradients": gradients,
        "gathered weights and gradients": gathered,
        "activations": activations,
        SNAPSHOT: (1 + moments) * own * (args.save_every_steps < args.steps),
    }


def print_plan(args: Namespace) -> None:
    shape = read_shape(args.model).shape
    fewest = getattr(args, "replicas", 1) * getattr(args, "tp", 1) * getattr(args, "pp", 1)
    ranks = (args.plan or int(os.environ.get("WORLD_SIZE", fewest))) if hasattr(args, "replicas") else 1
    layout, python = choose_layout(shape, ranks, args), peak_memory_mb(torch.device("cpu")) * 1e6 + LOADED_LATER
    stages = [stage_bytes(shape, layout, stage, args) | {PYTHON: python} for stage in range(layout.pp)]
    for parts in stages:
        total = sum(parts.values())
        parts |= {"total on a CPU": total, "total on an accelerator": total - parts[SNAPSHOT] - parts[PYTHON]}
    say(f"{all_weights(shape):,} parameters | {layout} | {layout.rows(args)} x {args.seq_len} tokens a pass")
    say(
        f"{'MB for each rank, at its peak':32}"
        + "".join(f"{f'stage {n}':>10}" for n in range(layout.pp) if layout.pp > 1)
    )
    for name in stages[0]:
        say(f"{name:32}" + "".join(f"{parts[name] / 1e6:10,.0f}" for parts in stages))


def fit_in_memory(shape: dict[str, Any], layout: Layout, device: torch.device, args: Namespace) -> None:
    """Refuse a job that this node's CPU clearly cannot hold. For a large model, have glibc return memory."""
    if device.type == "cpu":
        least = min(sum(stage_bytes(shape, layout, stage, args).values()) for stage in range(layout.pp))
        fix = (
            "Raise --accumulate, give --checkpoint_activations, or use more nodes. --plan shows what takes it."
        )
        require_memory(0.8 * least * int(os.environ["LOCAL_WORLD_SIZE"]), "this node's part of the job", fix)
        if 4 * all_weights(shape) > LARGE:
            set_allocator_to_return_memory()
