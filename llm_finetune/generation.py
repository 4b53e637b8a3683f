"""Generate replies from the sharded model, with each rank doing a share of the prompts.

transformers' `generate` does the work, so every model keeps its own kind of cache.
"""

import contextlib
import itertools
import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lora import merged_for_now
from packing import usual_attention
from torch.distributed.fsdp import FSDPModule
from transformers import GenerationConfig, LogitsProcessor, PreTrainedModel
from weights import longest_input

ROWS = 16  # A rank's batch holds as many tokens as this many rows of --seq_len.


def room_for_reply(model: PreTrainedModel, prompt: list[int], args: Namespace) -> int:
    return min(args.reply_tokens, longest_input(model) - len(prompt))


def batches(
    model: PreTrainedModel, prompts: list[list[int]], args: Namespace
) -> Iterator[list[int]]:
    """The numbers of this rank's prompts, a batch at a time. All ranks get as many batches."""
    world_size = dist.get_world_size()
    order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))  # Little padding.
    for room, group in itertools.groupby(order, lambda n: room_for_reply(model, prompts[n], args)):
        left = list(group)
        while left:
            size = world_size * math.ceil(ROWS * args.seq_len / (len(prompts[left[0]]) + room))
            yield left[dist.get_rank() : size : world_size]
            left = left[size:]


@contextlib.contextmanager
def gathered(model: PreTrainedModel, args: Namespace) -> Iterator[bool]:
    """Gather as many layers as --gathered_mb allows once, and not again for each token.

    Yields whether that is all of them.
    """
    root, *layers = [module for module in model.modules() if isinstance(module, FSDPModule)]
    bytes_each = 2 if args.precision == "bf16" else 4
    if args.lora_rank:
        bytes_each *= 2  # For the merged copy.
    sizes = [bytes_each * sum(weight.numel() for weight in layer.parameters()) for layer in layers]
    count = sum(total <= args.gathered_mb * 1e6 for total in itertools.accumulate(sizes))
    root.unshard()  # FSDP keeps the embedding and the head gathered in any case.
    for layer in layers[:count]:
        layer.set_reshard_after_forward(False, recurse=False)
        layer.unshard()
    with merged_for_now(model, layers[:count]):
        yield count == len(layers)
    for layer in layers[:count]:
        layer.set_reshard_after_forward(True, recurse=False)
        layer.reshard()
    root.reshard()


class GumbelNoise(LogitsProcessor):
    """With this noise added, the largest logit is a sample from the softmax.

    Each row has its own generator, so its reply does not depend on the rest of the batch.
    """

    def __init__(self, seeds: list[int], temperature: float, device: torch.device) -> None:
        self.generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self.temperature = temperature

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        uniform = torch.empty_like(scores)
        for row, generator in zip(uniform, self.generators, strict=True):
            row.uniform_(generator=generator)
        return scores / self.temperature - (-uniform.log()).log()


@torch.no_grad()
def generate(
    model: Any,
    prompts: list[list[int]],
    seeds: list[int] | None,
    stop: list[int],
    device: torch.device,
    args: Namespace,
) -> list[list[int]]:
    """A reply to each of a batch's prompts, with the token that ends it, if one does.

    With a seed for each, they are sampled. Without, they are the likeliest.
    All ranks must call this together. One with no prompts still takes part.
    """
    rows = prompts or [[0]]
    width = max(map(len, rows))
    # Padded with its own first token: a repetition penalty would count any other as seen.
    inputs = [row[:1] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    model.eval()
    own_config = model.generation_config
    processors = []
    if seeds:
        processors.append(GumbelNoise(seeds, args.temperature, device))
        # The gradient is right only for samples of the model itself, with no repetition penalty.
        model.generation_config = GenerationConfig()
    with usual_attention(model), gathered(model, args) as is_whole:
        output = model.generate(
            torch.tensor(inputs, device=device),
            attention_mask=torch.tensor(mask, device=device),
            max_new_tokens=room_for_reply(model, rows[0], args) if prompts else 1,
            do_sample=False,
            logits_processor=processors,
            num_beams=1,
            use_cache=True,
            cache_implementation="dynamic",  # A static one is compiled, and has no room to run on.
            eos_token_id=stop,
            pad_token_id=stop[0],
            # Gathering a layer is a collective, so a rank that is done runs on until all are.
            synced_gpus=not is_whole,
        )
    model.generation_config = own_config
    return [until_stop(reply, stop) for reply in output[: len(prompts), width:].tolist()]


def until_stop(tokens: list[int], stop: list[int]) -> list[int]:
    length = next((place for place, token in enumerate(tokens, 1) if token in stop), None)
    return tokens[:length]
