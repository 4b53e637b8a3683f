"""Write OUT/model in Hugging Face's format, a layer at a time, so that no rank holds it all."""

import json
import logging
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

from ..runtime import UsageError, gather, note, once_per_node, say
from ..saving import RunDirectory, write_atomically, writing
from .architecture import hub_name, part_of, tensors_of
from .llama_config import INDEX
from .model_directory import exported_step, install_export
from .model_source import Source
from .snapshot_directories import complete_snapshots, sync

GENERATION = "generation_config.json"


def export_dtype(args: Namespace) -> torch.dtype:
    return torch.bfloat16 if getattr(args, "export_dtype", None) == "bf16" else torch.float32


@torch.no_grad()
def export_model(weights: Any, source: Source, out: RunDirectory, step: int) -> None:
    """Call on every rank, with its model or a dict of its weights."""
    weights, buffers = tensors_of(weights)
    tensors = weights | buffers
    dtype = export_dtype(out.args)
    dtypes = {name: dtype if name in weights else tensors[name].dtype for name in tensors}
    model = out.path / "model"
    temporary = out.path / ".model.tmp"
    timeout = out.args.timeout
    # On a 2-D mesh, gathering takes two collectives. PyTorch warns of that, which matters only in a
    # loop.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    try:
        if out.writer:
            shutil.rmtree(temporary, ignore_errors=True)
            temporary.mkdir()
        own = {name: dtypes[name].itemsize * tensor.numel() for name, tensor in tensors.items()}
        held = gather(own, timeout)
        parts = divide_into_files(held)
        files: dict[str, str] = {}
        for number, ((_, holders), names) in enumerate(parts.items(), 1):
            file = f"model-{number:05}-of-{len(parts):05}.safetensors"
            files |= dict.fromkeys(map(hub_name, names), file)
            if dist.get_rank() not in holders:
                continue
            # Every rank with a slice helps to gather it, and the first of them writes it.
            whole = {hub_name(name): gathered(tensors[name]).to(dtypes[name]) for name in names}
            if dist.get_rank() == holders[0]:
                save_file(whole, temporary / file, metadata={"format": "pt"})
                sync(temporary / file)
        gather(None, timeout)
        if out.writer:
            sizes = {name: size for theirs in held for name, size in theirs.items()}
            index = {"weight_map": files}
            metadata = {"total_size": sum(sizes.values()), "step": step}
            describe(temporary, source, index | {"metadata": metadata}, dtype)
        # Checksumming the files may outlast the timeout, which once_per_node allows.
        once_per_node(lambda: put_in_place(temporary, out), timeout)
    except OSError:
        with writing(model):
            raise
    except SafetensorError as error:
        raise UsageError(
            f"cannot write {model} ({error}). Make room there, and run this again."
        ) from error
    say(f"The model is in {model}.")


def divide_into_files(held: list[dict[str, int]]) -> dict[tuple[str, tuple[int, ...]], list[str]]:
    """A file has the tensors of one layer that the same ranks hold. `held` has each rank's."""
    holders: dict[str, list[int]] = {}
    for rank, names in enumerate(held):
        for name in names:
            holders.setdefault(name, []).append(rank)
    files: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for name, ranks in holders.items():
        files.setdefault((part_of(name), tuple(ranks)), []).append(name)
    return files


def gathered(weight: torch.Tensor) -> torch.Tensor:
    return (
        (weight.full_tensor() if isinstance(weight, DTensor) else weight.detach())
        .cpu()
        .contiguous()
    )


def stopping_at(end: int, config: dict[str, Any]) -> dict[str, Any]:
    """The model has learned to end with the tokenizer's token, whatever its config said."""
    stops = config.get("eos_token_id")
    stops = [stops] if isinstance(stops, int) else stops or []
    return config if end in stops else config | {"eos_token_id": [end, *stops] if stops else end}


def describe(
    directory: Path, source: Source, index: dict[str, Any], dtype: torch.dtype = torch.float32
) -> None:
    config = stopping_at(source.tokenizer.end, source.config)
    config = config | dict.fromkeys(["torch_dtype", "dtype"], str(dtype).removeprefix("torch."))
    companions = dict(source.companions)
    if GENERATION in companions:
        generation = json.loads(companions[GENERATION])
        if (stopping := stopping_at(source.tokenizer.end, generation)) != generation:
            companions[GENERATION] = json.dumps(stopping, indent=1).encode()
    for name, content in companions.items():
        (directory / name).parent.mkdir(exist_ok=True)
        write_atomically(directory / name, content)
    write_atomically(directory / INDEX, json.dumps(index, indent=1).encode())
    write_atomically(directory / "config.json", json.dumps(config, indent=1).encode())
    # safetensors may leave them readable by their owner alone.
    for path in directory.glob("*.safetensors"):
        shutil.copymode(directory / INDEX, path)


def put_in_place(new: Path, out: RunDirectory) -> None:
    if out.writer:
        install_export(new, out.path)


def exported_model(run: str) -> str | Path:
    """The model of a run's directory. Anything else is returned as it is."""
    directory = Path(run).expanduser()
    newest = max(complete_snapshots(directory / "snapshots"), default=0)
    fix = f"Run its command again to finish it, or with --steps {newest} to export it as it is."
    model = directory / "model"
    if newest and not any((model / name).exists() for name in (INDEX, "model.safetensors")):
        raise UsageError(f"{directory} was stopped before it exported a model. {fix}")
    if not model.is_dir():
        return directory if directory.is_dir() else run
    if newest and exported_step(model) != newest:
        note(f"{model} is not from the run's newest snapshot. {fix}")
    return model
