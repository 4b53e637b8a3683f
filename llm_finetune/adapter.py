"""Train a peft adapter further: find its base and its settings, and load its weights."""

import zlib
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import peft
import torch
from lora import is_adapter, plain_name
from peft.utils import load_peft_weights
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file
from weights import copy_whole, opening, optional_file

from support.runtime import UsageError

# Other ways to start an adapter, such as PiSSA, change the base model too.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# The settings that lora.py can merge. The rest must be as peft leaves them.
KNOWN = """task_type auto_mapping peft_version base_model_name_or_path inference_mode r lora_alpha
lora_dropout use_rslora rank_pattern alpha_pattern fan_in_fan_out target_modules exclude_modules
layers_to_transform layers_pattern modules_to_save trainable_token_indices ensure_weight_tying
init_lora_weights eva_config"""


def saved_name(name: str) -> str:
    """In peft's file."""
    return (
        name.removeprefix("base_model.model.")
        .replace(".default", "")
        .replace(".modules_to_save", "")
    )


@dataclass
class Adapter:
    config: Any
    tensors: dict[str, torch.Tensor]
    has_tokenizer: bool

    def checksum(self) -> int:
        checksum = 0
        for _, tensor in sorted(self.tensors.items()):
            checksum = zlib.crc32(tensor.float().numpy().tobytes(), checksum)
        return checksum

    def fit_embedding(self, model: PreTrainedModel) -> None:
        """It may have been trained with another number of tokens than its base has."""
        tokens = self.config.trainable_token_indices or [0]
        lists = tokens.values() if isinstance(tokens, dict) else [tokens]
        rows = max(model.config.get_text_config().vocab_size, 1 + max(map(max, lists)))
        names = {layer: f"{name}.weight" for name, layer in model.named_modules()}
        tables = [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]
        saved = [len(value) for name, value in self.tensors.items() if plain_name(name) in tables]
        model.resize_token_embeddings(max(saved, default=rows), mean_resizing=False)

    @torch.no_grad()
    def fill(self, model: PreTrainedModel, source: str) -> list[str]:
        """Returns the frozen weights that it has replaced, such as an embedding that grew."""
        weights = dict(model.named_parameters(remove_duplicate=False))
        found = [name for name in weights if saved_name(name) in self.tensors]
        filled = {weights[name] for name in found}
        misfits = [name for name in weights if is_adapter(name) and weights[name] not in filled]
        misfits += self.tensors.keys() - set(map(saved_name, found))
        misfits += [n for n in found if weights[n].shape != self.tensors[saved_name(n)].shape]
        misfits += [name for name in found if "lora_" in name and weights[name].dim() != 2]
        misfits += [name for name, _ in model.named_buffers() if "modules_to_save" in name]
        if misfits:
            raise UsageError(
                f"{source} does not fit its base model at {min(misfits)}. Merge it with peft first."
            )
        for name in found:
            copy_whole(weights[name], self.tensors[saved_name(name)])
        return [name for name in found if not is_adapter(name)]


def require_plain_lora(config: Any, source: str) -> None:
    usual = vars(peft.LoraConfig())
    unusual = [
        name
        for name, value in vars(config).items()
        if value and value != usual.get(name) and name not in KNOWN.split()
    ]
    if getattr(config, "init_lora_weights", True) not in PLAIN_STARTS:
        unusual.append("init_lora_weights")
    if unusual:
        raise UsageError(
            f"{source} cannot be trained further here, as its {unusual[0]} is "
            f"{getattr(config, unusual[0])}. Merge it with peft first."
        )


def read_adapter(args: Namespace) -> Adapter | None:
    """Sets args.base, and takes the flags of LoRA from the adapter, if --model is one."""
    args.base = args.model
    with opening(args.model):
        path = args.model != "tiny" and find_adapter_config_file(args.model)
        if not path:
            return None
        config: Any = peft.PeftConfig.from_pretrained(args.model)
        require_plain_lora(config, args.model)
        if not config.base_model_name_or_path:
            raise UsageError(f"{path} needs the model's name as base_model_name_or_path.")
        saved = load_peft_weights(args.model, device="cpu")
        has_tokenizer = optional_file(args.model, "tokenizer_config.json") is not None
    if (
        args.lora_targets
        or args.lora_rank not in (0, config.r)
        or args.lora_alpha not in (None, config.lora_alpha)
    ):
        raise UsageError(
            f"{args.model} is an adapter, with its own rank, alpha and targets. Leave those out."
        )
    args.base = config.base_model_name_or_path
    args.lora_rank = config.r
    args.lora_alpha = config.lora_alpha
    if args.lora_dropout is None:
        args.lora_dropout = config.lora_dropout
    config.lora_dropout = args.lora_dropout
    config.inference_mode = False
    config.init_lora_weights = True
    return Adapter(config, {saved_name(name): saved[name] for name in saved}, has_tokenizer)
