"""Estimate each rank's memory from the model's shape and the layout, and measure its peak."""

import math
import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from ..runtime import UsageError, say
from .architecture import Architecture
from .layouts import Layout, check_layout, stage_layers
from .main_memory import require_memory, set_allocator_to_return_memory
from .model_source import Source, read_config

SNAPSHOT = "copy for a background save"
PYTHON = "Python and PyTorch"
LARGE = 200e6  # Bytes of weights from which the allocator matters more for memory than for speed.
SURELY_NEEDED = 0.8  # The share of the estimate on which a job is refused.
LOADED_LATER = 130e6  # PyTorch's kernels, which are not in memory until they run.


def activation_bytes(
    source: Source, layout: Layout, stage: int, layers: int, args: Namespace
) -> tuple[float, float]:
    """Those of all the micro-batches that a stage has under way, and those of one layer."""
    shape = source.shape
    width = shape["hidden_size"]
    number_size = 2 if args.precision == "bf16" else 4
    tokens = layout.rows(args) // layout.microbatches * args.seq_len // layout.sequence_parts

    # For each token, a layer keeps the values of its norms, its attention and its feed-forward.
    heads = 2 * (shape["num_attention_heads"] + shape["num_key_value_heads"]) * shape["head_dim"]
    split_by_tp = 4 * width + heads + 4 * shape["intermediate_size"]
    split_by_tp += source.architecture.sparsity(shape, layout).more_activations
    one_layer = number_size * tokens * (2 * width + split_by_tp / layout.tp)
    if args.checkpoint_activations:
        kept = layers * number_size * tokens * width / layout.tp
    else:
        kept = layers * one_layer
    under_way = layout.microbatches if layout.pipeline_schedule == "gpipe" else layout.pp - stage
    total = kept * under_way + one_layer

    if stage == layout.pp - 1:  # It has the head. Count in rows as long as the vocabulary.
        if layout.tp > 1:  # The log-probabilities are kept until the backward pass.
            rows = (2 + under_way) * tokens / layout.tp
        else:  # loss.py has four copies of a piece's logits, and keeps the head's gradient instead.
            rows = 4 * min(tokens, max(128, width // 2))
            rows += (1 + under_way) * width * number_size / 4
        total += 4 * shape["vocab_size"] * rows
    return total, one_layer


def stage_bytes(source: Source, layout: Layout, stage: int, args: Namespace) -> dict[str, float]:
    """At the peak of a step, for a rank of this stage."""
    shape = source.shape
    counts = source.counts
    table = shape["vocab_size"] * shape["hidden_size"]
    layers = len(stage_layers(shape["num_hidden_layers"], layout.pp, table / counts.layer)[stage])
    # The first stage has the embedding, and the last has the head.
    tables = [0, layout.pp - 1].count(stage)
    if shape["tie_word_embeddings"]:
        tables = min(tables, 1)
    table_weights = tables * table / layout.tp
    layer = counts.layer / layout.tp
    stage_weights = layers * layer + table_weights

    number_size = 2 if args.precision == "bf16" else 4
    own = 4 * stage_weights / layout.shards
    trained = own * counts.trained / counts.total
    gradients = trained
    if not layout.fsdp:
        gathered = 2 * stage_weights if args.precision == "bf16" else 0  # Autocast's copies.
    elif layout.pipeline_schedule:
        # A stage stays gathered, with whole gradients, until its last micro-batch.
        gathered = stage_weights * (number_size + 4) + 2 * layer * 4
        gradients = trained if layout.accumulate > 1 else 0
    else:
        layer -= source.architecture.sparsity(shape, layout).absent_weights
        gathered = (2 * layer + table_weights) * number_size + (3 * layer + table_weights) * 4

    activations, one_layer = activation_bytes(source, layout, stage, layers, args)
    if not layout.pipeline_schedule and layout.accumulate == 1:
        # Gradients are made as activations are freed, so only the larger counts.
        if activations > trained + one_layer:
            gradients = 0
        else:
            activations = one_layer

    moments = 2 * trained if args.optimizer == "adamw" else 0
    return {
        "weights": own,
        "optimizer": moments,
        "gradients": gradients,
        "gathered weights and gradients": gathered,
        "activations": activations,
        SNAPSHOT: own + moments if args.save_every_steps < args.steps else 0,
    }


def print_memory_plan(layout: Layout, architecture: Architecture, args: Namespace) -> None:
    """A world size of 0 stands for torchrun's, or else the fewest ranks that the layout needs."""
    if layout.world_size == 0:
        fewest = math.prod(layout.sizes.values())
        layout = layout._replace(world_size=int(os.environ.get("WORLD_SIZE", fewest)))
    source = read_config(args.model, architecture)
    check_layout(layout, source.shape, args)

    python = peak_memory_mb(torch.device("cpu")) * 1e6 + LOADED_LATER
    stages = [stage_bytes(source, layout, stage, args) for stage in range(layout.pp)]
    for parts in stages:
        parts[PYTHON] = python
        total = sum(parts.values())
        parts["total on a CPU"] = total
        parts["total on an accelerator"] = total - parts[SNAPSHOT] - python
        parts["main memory beside it"] = parts[SNAPSHOT] + python

    batch = f"{layout.rows(args)} x {args.seq_len} tokens a pass"
    say(f"{source.counts.total:,} parameters | {layout} | {batch}")
    headings = [f"stage {stage}".rjust(10) for stage in range(layout.pp) if layout.pp > 1]
    say("MB for each rank, at its peak".ljust(32) + "".join(headings))
    for name in stages[0]:
        say(name.ljust(32) + "".join(f"{parts[name] / 1e6:10,.0f}" for parts in stages))


def fit_in_memory(source: Source, layout: Layout, device: torch.device, args: Namespace) -> None:
    """Refuse a job that clearly cannot fit. For a large model on the CPU, have glibc return memory.

    The copy for a background save is left out, because a save can do without it.
    """
    if not source.counts.trained:
        raise UsageError("every weight of the model is frozen, so there is nothing to train.")
    stages = [stage_bytes(source, layout, stage, args) for stage in range(layout.pp)]
    totals = [sum(parts.values()) - parts[SNAPSHOT] for parts in stages]
    fix = (
        "Raise --accumulate, give --checkpoint_activations, or use more nodes. --plan shows "
        "what uses the memory."
    )
    if device.type == "cpu":
        on_this_node = min(totals) * int(os.environ["LOCAL_WORLD_SIZE"])
        require_memory(SURELY_NEEDED * on_this_node, "this node's part of the job", fix)
        if 4 * source.counts.total > LARGE:
            set_allocator_to_return_memory()
        return
    capacity = device_property(device, "total_memory") or math.inf
    problem = (
        f"each rank needs about {max(totals) / 1e9:,.1f} GB of memory, and {device} has "
        f"{capacity / 1e9:,.1f} GB. {fix}"
    )
    if SURELY_NEEDED * max(totals) > capacity:
        raise UsageError(problem)
    if max(totals) > 0.9 * capacity:
        say(f"note: this may not fit: {problem}")


def device_property(device: torch.device, name: str) -> Any:
    """None if this kind of device does not report it."""
    module = torch.get_device_module(device)
    if not hasattr(module, "get_device_properties"):
        return None
    return getattr(module.get_device_properties(device.index), name, None)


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
