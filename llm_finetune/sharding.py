"""Join the ranks, and give each its shard of the pretrained model, with FSDP2."""

import functools
from argparse import Namespace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import transformers
import weights
from adapter import Adapter
from examples import Examples
from job import say
from lora import add_lora, lora_config
from progress import Progress
from results import RunDirectory
from snapshots import ADAPTER, BASE, require_same_base
from tiny_model import write_tiny_model
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from support.runtime import (
    UsageError,
    local_device,
    restart_safe_store,
    set_up_process,
    torchrun_layout,
)

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def ddp_setup(device: torch.device, timeout: timedelta) -> None:
    set_up_process(device)
    # The device comes first: a group that is made before it would put every process on device 0.
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    backend = dist.get_default_backend_for_device(device)
    store, rank, world_size = restart_safe_store(timeout, device.type)
    # Bind the group to this device. Otherwise the backend has to guess which one it uses.
    bound = None if device.type == "cpu" else device
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=bound
    )


def set_up(args: Namespace) -> torch.device:
    device = local_device(args.device, *torchrun_layout())
    ddp_setup(device, timedelta(seconds=args.timeout))
    transformers.logging.disable_progress_bar()  # Or every rank would draw its own.
    # cuDNN's attention builds a plan for each new length, and nearly every example has its own.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if args.precision == "auto":
        has_bf16 = getattr(torch.get_device_module(device.type), "is_bf16_supported", lambda: False)
        args.precision = "bf16" if device.type != "cpu" and has_bf16() else "fp32"
    say(
        f"device {device} | backend {dist.get_backend()} | world size {dist.get_world_size()} | "
        f"global batch {args.global_batch_size} | {args.precision}"
    )
    return device


def shard(model: PreTrainedModel, device: torch.device, args: Namespace) -> None:
    """Each rank keeps a shard of every weight. A layer is all-gathered only while it computes."""
    world: Any = dist.group.WORLD
    mesh = DeviceMesh.from_group(world, device.type)  # A new group would lose the timeout.
    precision = MixedPrecisionPolicy(param_dtype=DTYPES[args.precision], reduce_dtype=torch.float32)
    layer_classes = model._no_split_modules or []  # Every model names its own.
    for module in reversed(list(model.modules())):  # Inner ones first.
        if type(module).__name__ in layer_classes:
            if args.checkpoint_activations:  # transformers' own switch needs dropout to be on.
                module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
            fully_shard(module, mesh=mesh, mp_policy=precision)
    fully_shard(model, mesh=mesh, mp_policy=precision)  # The embedding, last norm and head.
    model.to_empty(device=device)


def build(
    out: RunDirectory,
    adapter: Adapter | None,
    tokenizer: Any,
    examples: Examples,
    progress: Progress,
    device: torch.device,
    args: Namespace,
) -> weights.Pretrained:
    source = args.base
    if source == "tiny":
        with out.filling(out.scratch / "tiny") as directory:
            if out.is_writer:
                write_tiny_model(directory, args.seed)
        source = str(out.scratch / "tiny")
    # Weights that train are kept in float32. A frozen base can stay in the type that it came in.
    dtype = "auto" if args.lora_rank and args.precision == "bf16" else torch.float32
    pretrained = weights.load_pretrained(source, dtype, timedelta(seconds=args.timeout))
    model = pretrained.model
    weights.require_fit(model, max(examples.summary.lengths))
    if adapter:
        adapter.fit_embedding(model)
    used = examples.summary.vocabulary | {*progress.trained_tokens}
    new_tokens = weights.fit_embedding(model, used, len(tokenizer))
    if adapter and new_tokens:
        raise UsageError(f"the data has tokens that {args.model} lacks. Merge it with peft first.")

    if args.lora_rank or args.script == "dpo":  # A resume reads these weights again.
        checksums = {
            BASE: weights.checksum_of(source, args),
            ADAPTER: adapter and adapter.checksum(),
        }
        require_same_base(checksums, progress, args)
    if args.lora_rank:
        tokens = sorted({*progress.trained_tokens, *new_tokens})
        config = adapter.config if adapter else lora_config(model, tokens, args)
        pretrained.with_lora = add_lora(model, config)
    shard(model, device, args)
    weights.fill(model, pretrained.shards)
    if adapter:
        pretrained.replaced = adapter.fill(model, args.model)
    else:
        weights.start_adapters(model, args.seed)
    return pretrained
