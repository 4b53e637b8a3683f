"""Load a model and add LoRA, with no rank holding all of the weights."""

import contextlib
import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from job import UsageError, on_every_rank, say
from safetensors import SafetensorError
from tiny_model import tiny_tokenizer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel
from transformers.pytorch_utils import Conv1D


@dataclass
class Pretrained:
    model: PreTrainedModel  # With its weights on the meta device.
    shards: dict[str, torch.Tensor]  # This rank's part of each weight, and the buffers.
    dtype: torch.dtype  # The type that it came in.
    with_lora: peft.PeftModel | None = None  # The same model, wrapped.


@contextlib.contextmanager
def opening(name: str) -> Iterator[None]:
    with on_every_rank():
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            cause = str(error).strip().splitlines()[0].rstrip(".")
            raise UsageError(
                f"cannot load --model {name}: {cause}. Name a causal language model's directory, "
                "or one on Hugging Face's hub."
            ) from error


def load_tokenizer(name: str, chat_template: Path | None) -> Any:
    tokenizer: Any
    with opening(name):
        if name == "tiny":
            tokenizer = tiny_tokenizer()
        else:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not tokenizer("a")["input_ids"]:
            raise ValueError("it has no tokenizer")
    with on_every_rank():
        if chat_template:
            tokenizer.chat_template = chat_template.read_text("utf-8-sig")
    return tokenizer


def replace_weights(model: nn.Module, make: Any) -> None:
    """Put `make(weight)` in the place of each. Tied weights stay tied."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight not in made:
                made[weight] = nn.Parameter(make(weight), weight.requires_grad)
            module.register_parameter(name, made[weight])


def load_pretrained(name: str, dtype: torch.dtype | str) -> Pretrained:
    """transformers reads only a rank's slices of a weight that is a DTensor before it is loaded."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")  # type: ignore[arg-type]

    def split(weight: nn.Parameter) -> torch.Tensor:
        # transformers fails on a rank that gets no expert. Then give each a part of every expert.
        leaves_a_rank_out = len(weight.chunk(mesh.size())) < mesh.size()
        dimension = 2 if weight.dim() == 3 and leaves_a_rank_out else 0
        return distribute_tensor(weight, mesh, [Shard(dimension)], src_data_rank=None)

    with opening(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantised, which is not supported")
        with torch.device("meta"):
            plain = type(transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)))

        def __init__(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
            plain.__init__(self, *args, **kwargs)
            replace_weights(self, split)

        # Under the same name, by which transformers finds how the file's names map to the model's.
        sharded: Any = type(plain.__name__, (plain,), {"__init__": __init__})
        sharded.__module__ = plain.__module__
        # Without use_kernels=False, the `kernels` package would download code from the hub.
        model, report = sharded.from_pretrained(
            name, dtype=dtype, use_kernels=False, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"its files lack {sorted(report['missing_keys'])[0]}")
    if unused := sorted(report["unexpected_keys"]):
        say(f"note: {len(unused)} tensors are neither used nor exported, such as {unused[0]}.")

    model.__class__ = plain
    shards = {name: weight.detach() for name, weight in model.named_parameters()}
    shards |= dict(model.named_buffers())
    replace_weights(
        model, lambda weight: torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    )
    nn.Module.to(model, "meta")  # The buffers too.
    return Pretrained(model, shards, config.dtype or torch.float32)


def require_fit(model: PreTrainedModel, longest: int) -> None:
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if most and longest > most:
        raise UsageError(
            f"an example has {longest} tokens, and the model takes {most}. Give --seq_len {most}."
        )


def add_lora(model: PreTrainedModel, rank: int, alpha: int) -> peft.PeftModel:
    """On every linear layer but the head. It changes `model` itself, and freezes the rest."""
    head = model.get_output_embeddings()
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, Conv1D) and layer is not head
    }
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        task_type="CAUSAL_LM",
    )
    try:
        return peft.get_peft_model(model, config)  # type: ignore[return-value]
    except ValueError as error:
        raise UsageError(f"peft refuses this model: {error} Leave out --lora_rank.") from error


@torch.no_grad()
def fill(model: PreTrainedModel, shards: dict[str, torch.Tensor], seed: int) -> None:
    """Give the sharded model its values. The adapters' are the same at any number of ranks."""
    generator = torch.Generator().manual_seed(seed)
    weight: Any
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            bound = 1 / math.sqrt(weight.shape[1])  # As peft starts it.
            whole = torch.empty(weight.shape).uniform_(-bound, bound, generator=generator)
            layout = (weight.device_mesh, weight.placements)
            weight.copy_(distribute_tensor(whole, *layout, src_data_rank=None))
        elif "lora_B" in name:
            weight.zero_()
        else:
            loaded: Any = shards.pop(name.replace(".base_layer", ""))
            on_device = DTensor.from_local(
                loaded.to_local(),
                weight.device_mesh,
                loaded.placements,
                shape=weight.shape,
                stride=weight.stride(),
            )
            by_rows = on_device.redistribute(placements=weight.placements)  # As FSDP shards it.
            weight.to_local().copy_(by_rows.to_local())
    for name, buffer in model.named_buffers():
        buffer.copy_(shards.pop(name))
