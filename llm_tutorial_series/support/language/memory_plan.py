"""Estimate each rank's memory from the model's shape and the layout, and measure its peak."""

import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from ..runtime import require_memory, say
from ..runtime.process import set_allocator_to_return_memory
from .layouts import Layout, check_layout
from .model_source import read_shape

SNAPSHOT = "copy for a background save"
PYTHON = "Python and PyTorch"
LARGE = 200e6  # Bytes of weights from which the allocator matters more for memory than for speed.
LOADED_LATER = 130e6  # PyTorch's kernels, which are not in memory until they run.


def layer_weights(shape: dict[str, Any]) -> int:
    heads = shape["num_attention_heads"] + shape["num_key_value_heads"]
    return shape["hidden_size"] * (
        2 * heads * shape["head_dim"] + 3 * shape["intermediate_size"] + 2
    )


def all_weights(shape: dict[str, Any]) -> int:
    ends = shape["vocab_size"] * (1 if shape["tie_word_embeddings"] else 2) + 1
    return shape["num_hidden_layers"] * layer_weights(shape) + ends * shape["hidden_size"]


def activation_bytes(
    shape: dict[str, Any], layout: Layout, stage: int, layers: int, args: Namespace
) -> tuple[float, float]:
    """Those of all the micro-batches that a stage has under way, and those of one layer."""
    width = shape["hidden_size"]
    number_size = 2 if args.precision == "bf16" else 4
    tokens = layout.rows(args) // layout.microbatches * args.seq_len

    # For each token, a layer keeps the values of its norms, its attention and its feed-forward.
    heads = 2 * (shape["num_attention_heads"] + shape["num_key_value_heads"]) * shape["head_dim"]
    split_by_tp = 4 * width + heads + 4 * shape["intermediate_size"]
    one_layer = number_size * tokens * (2 * width + split_by_tp / layout.tp)
    if args.checkpoint_activations:
        kept = layers * number_size * tokens * width / layout.tp
    else:
        kept = layers * one_layer
    under_way = layout.microbatches if layout.pipeline_schedule == "gpipe" else layout.pp - stage
    total = kept * under_way + one_layer

    if stage == layout.pp - 1:  # It has the logits.
        rows = (
            3 * tokens / layout.tp
            if layout.tp > 1
            else 2 * min(tokens, max(128, width)) + 2 * width
        )
        total += 4 * shape["vocab_size"] * rows
    return total, one_layer


def stage_bytes(
    shape: dict[str, Any], layout: Layout, stage: int, args: Namespace
) -> dict[str, float]:
    """At the peak of a step, for a rank of this stage."""
    depth = shape["num_hidden_layers"]
    layers = depth * (stage + 1) // layout.pp - depth * stage // layout.pp
    # The first stage has the embedding, and the last has the head.
    tables = [0, layout.pp - 1].count(stage)
    if shape["tie_word_embeddings"]:
        tables = min(tables, 1)
    table_weights = tables * shape["vocab_size"] * shape["hidden_size"] / layout.tp
    layer = layer_weights(shape) / layout.tp
    stage_weights = layers * layer + table_weights

    number_size = 2 if args.precision == "bf16" else 4
    own = 4 * stage_weights / layout.shards
    gradients = own
    if not layout.fsdp:
        gathered = 2 * stage_weights if args.precision == "bf16" else 0  # Autocast's copies.
    elif layout.pipeline_schedule:
        # A stage stays gathered, with whole gradients, until its last micro-batch.
        gathered = stage_weights * (number_size + 4) + 2 * layer * 4
        gradients = own if layout.accumulate > 1 else 0
    else:
        gathered = (2 * layer + table_weights) * number_size + (3 * layer + table_weights) * 4

    activations, one_layer = activation_bytes(shape, layout, stage, layers, args)
    if not layout.pipeline_schedule and layout.accumulate == 1:
        # Gradients are made as activations are freed, so only the larger counts.
        if activations > own + one_layer:
            gradients = 0
        else:
            activations = one_layer

    moments = 2 * own if args.optimizer == "adamw" else 0
    return {
        "weights": own,
        "optimizer": moments,
        "gradients": gradients,
        "gathered weights and gradients": gathered,
        "activations": activations,
        SNAPSHOT: own + moments if args.save_every_steps < args.steps else 0,
    }


def print_memory_plan(layout: Layout, args: Namespace) -> None:
    """A world size of 0 stands for torchrun's, or else the fewest ranks that the layout needs."""
    if layout.world_size == 0:
        fewest = layout.replicas * layout.tp * layout.pp
        layout = layout._replace(world_size=int(os.environ.get("WORLD_SIZE", fewest)))
    shape = read_shape(args.model).shape
    check_layout(layout, shape, args)

    python = peak_memory_mb(torch.device("cpu")) * 1e6 + LOADED_LATER
    stages = [stage_bytes(shape, layout, stage, args) for stage in range(layout.pp)]
    for parts in stages:
        parts[PYTHON] = python
        total = sum(parts.values())
        parts["total on a CPU"] = total
        parts["total on an accelerator"] = total - parts[SNAPSHOT] - python

    batch = f"{layout.rows(args)} x {args.seq_len} tokens a pass"
    say(f"{all_weights(shape):,} parameters | {layout} | {batch}")
    headings = [f"stage {stage}".rjust(10) for stage in range(layout.pp) if layout.pp > 1]
    say("MB for each rank, at its peak".ljust(32) + "".join(headings))
    for name in stages[0]:
        say(name.ljust(32) + "".join(f"{parts[name] / 1e6:10,.0f}" for parts in stages))


def fit_in_memory(
    shape: dict[str, Any], layout: Layout, device: torch.device, args: Namespace
) -> None:
    """Refuse a job that this node's CPU clearly cannot hold.

    For a large model, have glibc return memory.
    """
    if device.type == "cpu":
        least = min(
            sum(stage_bytes(shape, layout, stage, args).values()) for stage in range(layout.pp)
        )
        fix = (
            "Raise --accumulate, give --checkpoint_activations, or use more nodes. --plan shows "
            "what uses the memory."
        )
        require_memory(
            0.8 * least * int(os.environ["LOCAL_WORLD_SIZE"]), "this node's part of the job", fix
        )
        if 4 * all_weights(shape) > LARGE:
            set_allocator_to_return_memory()


def peak_memory_mb(device: torch.device) -> float:
    """On an accelerator, that of its tensors. On the CPU, that of the whole process."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device.index) / 1e6
    if sys.platform == "linux":  # There, getrusage would count the peak of the parent too.
        return (
            int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
            * 1024
            / 1e6
        )
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
