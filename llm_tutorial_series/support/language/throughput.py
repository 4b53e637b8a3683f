"""How much of a device's arithmetic a run uses, and which flags waste it."""

import math
from argparse import Namespace

import torch

from ..runtime import say
from .layouts import Layout
from .memory_plan import device_property
from .mixture import Mixture
from .model_source import Source

# The makers' figures for dense bf16, in TFLOP/s. The first whose words are in the name counts.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "MI300X": 1307,
}
FEWEST_TOKENS = 2048  # In smaller passes, a large accelerator mostly waits for Python.


def flops_per_step(source: Source, layout: Layout, args: Namespace) -> float:
    """By the usual convention for MFU: attention counts in full, and recomputation does not."""
    shape = source.shape
    counts = source.counts
    only_looked_up = shape["vocab_size"] * shape["hidden_size"]
    if shape["tie_word_embeddings"]:
        only_looked_up = 0
    unused = source.architecture.sparsity(shape, layout).unused_weights * shape["num_hidden_layers"]
    # Two for each weight in the forward pass, two for its input's gradient, and two for its own.
    matrices = (4 + 2 * counts.trained / counts.total) * (counts.total - only_looked_up - unused)
    query_width = shape["num_attention_heads"] * shape["head_dim"]
    attention = 12 * shape["num_hidden_layers"] * query_width * args.seq_len
    return (matrices + attention) * args.seq_len * args.global_batch_size


def peak_tflops(device: torch.device, args: Namespace) -> float | None:
    if args.peak_tflops:
        return args.peak_tflops
    words = set((device_property(device, "name") or "").replace("-", " ").split())
    if "MIG" in words:  # A slice of a card.
        return None
    return next((peak for name, peak in PEAKS.items() if words >= set(name.split())), None)


def note_waste(layout: Layout, device: torch.device, test: Mixture, args: Namespace) -> None:
    if device.type == "cpu":
        return
    if args.precision == "fp32":
        say("note: fp32 leaves most of an accelerator unused. Give --precision bf16.")

    tokens = layout.rows(args) // layout.microbatches * args.seq_len
    if tokens < FEWEST_TOKENS:
        passes = layout.data_parallel_size * layout.microbatches * layout.accumulate
        batch_size = passes * math.ceil(FEWEST_TOKENS / args.seq_len)
        say(
            f"note: a pass has only {tokens:,} tokens, too few to keep an accelerator busy. Give "
            f"--global_batch_size {batch_size} or more, a longer --seq_len, or a lower "
            "--accumulate."
        )

    # A forward pass costs about a third of a step.
    steps = sum(math.ceil(len(source) / args.global_batch_size) for source in test.sources) / 3
    if steps > args.eval_every and args.eval_every < args.steps:
        say(
            f"note: an evaluation costs about {steps:,.0f} steps, and comes every "
            f"{args.eval_every}. Give --eval_every {math.ceil(10 * steps)}, or less --test_data."
        )
