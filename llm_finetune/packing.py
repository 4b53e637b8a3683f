"""Deal a step's sequences to the ranks, and pack them into rows with no padding.

Sequences in one row must not attend to each other. transformers keeps them apart where the
positions start again from 0, but not in every model, so that is tried before training.
"""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from job import say
from template import IGNORED, Sequence
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IDLE: Sequence = ([0, 0], [IGNORED, IGNORED])  # A rank with nothing to do still takes part.

Item = TypeVar("Item")

row_lengths: list[int] = []  # Of the sequences in the row that the model is working on.


@dataclass
class Prediction:
    logits: torch.Tensor  # For a row's learned tokens.
    targets: torch.Tensor  # Those tokens.
    router_logits: tuple[torch.Tensor, ...]  # If they were asked for.


def count_tokens(sequences: list[Sequence]) -> int:
    return sum(len(tokens) for tokens, _ in sequences)


def count_learned(sequences: list[Sequence]) -> int:
    return sum(label != IGNORED for _, labels in sequences for label in labels)


def deal(items: list[Item], lengths: list[int], seq_len: int, packed: bool) -> list[list[Item]]:
    """This rank's rows, for one pass of the model each. Every rank makes the same table of them.

    All get as many, and at least one, because each pass is a collective. A row may be empty.
    """
    world_size = dist.get_world_size()
    room = max([seq_len, *lengths])  # A pair can be longer than one sequence may be.
    longest_first = sorted(zip(lengths, items, strict=True), key=lambda entry: -entry[0])
    fewest = math.ceil(sum(lengths) / room) if packed else len(items)
    for passes in itertools.count(max(1, math.ceil(fewest / world_size))):
        rows: list[list[Item]] = [[] for _ in range(passes * world_size)]
        filled = [0] * len(rows)
        for length, item in longest_first:
            emptiest = filled.index(min(filled))
            rows[emptiest].append(item)
            filled[emptiest] += length
        if max(filled) <= room:
            break
    return rows[dist.get_rank() :: world_size]


def predict(
    model: PreTrainedModel,
    row: list[Sequence],
    device: torch.device,
    packed: bool = True,
    with_routers: bool = False,
) -> Prediction:
    """Where a model cannot be packed, the sequences are padded at their ends, which none sees."""
    row = row or [IDLE]
    # Each position predicts the next one's label, so a sequence's last token is no input.
    each_input = [torch.tensor(tokens[:-1]) for tokens, _ in row]
    each_target = [torch.tensor(labels[1:]) for _, labels in row]
    row_lengths[:] = map(len, each_input)
    arguments: dict[str, Any] = {"use_cache": False}
    if packed and len(row) > 1:
        each_input = [torch.cat(each_input)]
        each_target = [torch.cat(each_target)]
        positions = torch.cat([torch.arange(length) for length in row_lengths])
        arguments["position_ids"] = positions[None].to(device)
    arguments["input_ids"] = pad_sequence(each_input, batch_first=True).to(device)
    targets = pad_sequence(each_target, batch_first=True, padding_value=IGNORED)
    wanted = (targets != IGNORED).any(0).nonzero().flatten()
    if len(wanted) == 0:
        wanted = torch.tensor([0])
    targets = targets[:, wanted].flatten().to(device)
    wanted = wanted.to(device)

    if with_routers:
        arguments["output_router_logits"] = True
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        # The head is the largest layer, and is spared the prompts.
        output = model(**arguments, logits_to_keep=wanted)
        logits = output.logits
    else:
        output = model(**arguments)
        logits = output.logits[:, wanted]
    return Prediction(logits.flatten(0, 1).float(), targets, output.get("router_logits", ()))


def log_probabilities(
    model: PreTrainedModel,
    replies: list[list[Sequence]],
    device: torch.device,
    packed: bool,
    temperature: float = 1.0,
) -> torch.Tensor:
    """For each reply, the sum over its learned tokens. A reply is nearly always one sequence."""
    row = [sequence for reply in replies for sequence in reply]
    prediction = predict(model, row, device, packed)
    logits = prediction.logits if temperature == 1 else prediction.logits / temperature
    log_p = -F.cross_entropy(logits, prediction.targets, reduction="none")
    log_p = log_p[prediction.targets != IGNORED]
    if not replies:
        return log_p  # It is empty, but its backward pass takes part in the collectives.
    return torch.stack([part.sum() for part in log_p.split([*map(count_learned, replies)])])


def attention_by_sequence(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """One call for each sequence. One for the whole row would mostly compute what is masked."""
    outputs = []
    start = 0
    pieces = (tensor.split(row_lengths, dim=2) for tensor in (query, key, value))
    for length, queries, keys, values in zip(row_lengths, *pieces, strict=True):
        own = slice(start, start + length)
        mask = None if attention_mask is None else attention_mask[:, :, own, own]
        output, _ = sdpa_attention_forward(module, queries, keys, values, mask, **options)
        outputs.append(output)
        start += length
    return torch.cat(outputs, dim=1), None


def mask_by_sequence(local_size: int | None = None, **options: Any) -> torch.Tensor | None:
    """None unless a sliding window needs one, because a mask rules out flash attention."""
    if local_size is None or max(row_lengths) <= local_size:
        return None
    return sdpa_mask(local_size=local_size, **options)


AttentionInterface.register("by_sequence", attention_by_sequence)
AttentionMaskInterface.register("by_sequence", mask_by_sequence)


@contextlib.contextmanager
def usual_attention(model: PreTrainedModel) -> Iterator[None]:
    """For a batch with padding and a cache, which `attention_by_sequence` does not take."""
    is_packed = model.config._attn_implementation == "by_sequence"
    if is_packed:
        model.set_attn_implementation("sdpa")
    yield
    if is_packed:
        model.set_attn_implementation("by_sequence")


def relative_error(logits: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (logits - expected).norm() / expected.norm()


@torch.no_grad()
def try_packing(model: PreTrainedModel, device: torch.device, precision: str) -> bool:
    """Whether packed sequences get the logits that they get alone. If so, prepare the model.

    Only passes of one shape are compared, because in bf16 each shape rounds in its own way.
    """
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config().vocab_size
    length = 16
    tokens = torch.randint(vocabulary // 2, (2, length + 1), generator=generator).tolist()
    first, second = [(sequence, sequence) for sequence in tokens]
    model.eval()
    # The first sequence of a row cannot see what follows it, so there it is as if alone.
    joined = tokens[0][:-1] + tokens[1]
    alone = predict(model, [(joined, joined)], device).logits[:length]

    usual = model.config._attn_implementation
    if usual == "sdpa":
        model.set_attn_implementation("by_sequence")
    try:
        at_start = predict(model, [first, second], device).logits[:length]
        at_end = predict(model, [second, first], device).logits[length:]
        error = relative_error(at_start, alone) + relative_error(at_end, at_start)
    except (TypeError, ValueError, RuntimeError):  # Such a model takes no positions.
        error = torch.tensor(math.inf, device=device)
    dist.all_reduce(error)  # So that all ranks decide alike.
    mean_error = error.item() / dist.get_world_size()
    if mean_error < (1e-4 if precision == "fp32" else 0.03):
        return True
    model.set_attn_implementation(usual)
    say(
        f"note: packing changes this model's logits (relative error {mean_error:.2g}), so each "
        "example is run by itself."
    )
    return False
