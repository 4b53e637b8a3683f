"""Write the trained model in Hugging Face's formats, with no rank holding all of the weights."""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
from transformers import PreTrainedModel
from weights import Pretrained

LARGEST_FILE = "2GB"  # Rank 0 holds one file's weights while it writes the export.


def whole(tensor: Any) -> torch.Tensor:
    """An all-gather, so every rank must call it."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def merged_weights(model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    """One whole tensor at a time, under the plain model's name, with its adapter added in."""
    state = model.state_dict()
    for name, tensor in state.items():
        if "lora_" in name:
            continue
        tensor = whole(tensor)
        if name.endswith(".base_layer.weight"):
            prefix = name.removesuffix(".base_layer.weight")
            layer: Any = model.get_submodule(prefix)
            down = whole(state[f"{prefix}.lora_A.default.weight"])
            up = whole(state[f"{prefix}.lora_B.default.weight"])
            change = layer.scaling["default"] * up @ down
            tensor = tensor.float() + (change.T if layer.fan_in_fan_out else change)
        yield name.replace(".base_layer", ""), tensor


@torch.no_grad()
def export_model(pretrained: Pretrained, tokenizer: Any, stop: list[int], directory: Path) -> None:
    """The weights wait in temporary files, until transformers writes them in its format."""
    model = pretrained.model
    with torch.device("meta"):
        config = copy.deepcopy(model.config)
        plain = type(model)._from_config(
            config, dtype=pretrained.dtype, attn_implementation="eager"
        )
    tied = plain.all_tied_weights_keys
    with tempfile.TemporaryDirectory(dir=directory) as waiting:
        state = {}
        for name, tensor in merged_weights(model):
            if dist.get_rank() == 0 and name not in tied:
                path = Path(waiting, name)
                dtype = pretrained.dtype if tensor.is_floating_point() else tensor.dtype
                torch.save(tensor.to("cpu", dtype, copy=True), path)
                state[name] = torch.load(path, mmap=True)
        if dist.get_rank() == 0:
            plain.save_pretrained(directory, state_dict=state, max_shard_size=LARGEST_FILE)
            write_generation_config(model, stop, directory)
            tokenizer.save_pretrained(directory)
        state.clear()  # NFS cannot delete a file that is still mapped.


def write_generation_config(model: PreTrainedModel, stop: list[int], directory: Path) -> None:
    """The model's own, with more tokens to stop at."""
    config = copy.deepcopy(model.generation_config)
    before = config.eos_token_id
    before = before if isinstance(before, list) else [before]
    ends = [token for token in [*stop, *before] if token is not None]
    config.eos_token_id = list(dict.fromkeys(ends))
    # save_pretrained would refuse what many models ship, such as a temperature without do_sample.
    config.to_json_file(directory / "generation_config.json")


@torch.no_grad()
def export_adapter(with_lora: peft.PeftModel, directory: Path) -> None:
    state = with_lora.state_dict()
    adapters = {name: whole(tensor).cpu() for name, tensor in state.items() if "lora_" in name}
    if dist.get_rank() == 0:
        with_lora.save_pretrained(str(directory), state_dict=adapters, save_embedding_layers=False)
