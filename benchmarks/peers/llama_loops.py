"""The shortest loops that train the lessons' Llama on the same batches: no snapshots, checks or
step lines.

--loop bare is llama.py under fully_shard, ddp is llama.py under DDP, and transformers is that
library's Llama under fully_shard. Like the lessons, they score one held-out batch every
--eval_every steps.
"""

import json
import os
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import fsdp as lesson
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import recipe
from llama import Config, Llama
from support.layouts import Layout
from support.models import Architecture, fetch_model, initialise, read_config
from support.runtime import LOOPBACK, Parser, local_device, torchrun_layout, tune_process_for_cpu
from support.sequences import load_text


def build(source: Any, device: torch.device, args: Namespace) -> tuple[torch.nn.Module, Any]:
    """The model, and its mean loss for a batch."""
    with torch.device("meta"):
        model: Any = Llama(Config(**source.shape))
    initialise(model.to_empty(device=device), source, args.seed)
    if args.loop == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif args.loop == "bare":
        precision = MixedPrecisionPolicy(recipe.DTYPES[args.precision], torch.float32)
        for module in [*model.layers.values(), model]:
            fully_shard(module, mp_policy=precision)
    else:
        import transformers

        ours = model
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**source.config))
        model.model.load_state_dict(ours.state_dict())
        for module in [*model.model.layers, model]:
            fully_shard(module)
        return model, lambda x, y: model(x, labels=y, shift_labels=y, use_cache=False).loss
    return model, lambda x, y: model(x, y) / y.numel()


def main(args: Namespace, architecture: Architecture, build: Callable[..., Any]) -> None:
    device = local_device(args.device, *torchrun_layout())
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, LOOPBACK)
    if args.cpu_settings:
        tune_process_for_cpu(device)
    bound = None if device.type == "cpu" else device
    dist.init_process_group(dist.get_default_backend_for_device(device), device_id=bound)
    source = read_config(architecture, args)
    fetch_model(source, args)
    layout = Layout(source, args)
    train, test, _ = load_text(source.tokenizer, layout, device)
    model, loss_of = build(source, device, args)
    optimizer = recipe.build_optimizer(model, source, args)
    start = time.perf_counter()
    for step in range(1, args.steps + 1):
        recipe.set_learning_rate(optimizer, step - 1, args)
        (loss := loss_of(*train.shuffled((step - 1) * args.global_batch_size).pieces[0])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()
        optimizer.zero_grad()
        if step % args.eval_every == 0:
            if device.type != "cpu":
                torch.accelerator.synchronize()
            speed = (
                args.eval_every
                * args.global_batch_size
                * args.seq_len
                / (time.perf_counter() - start)
            )
            with torch.no_grad():
                loss_of(*next(test.in_order()).pieces[0])
            if dist.get_rank() == 0:
                with open(args.out / "metrics.jsonl", "a") as file:
                    print(
                        json.dumps(
                            {"step": step, "train_loss": loss.item(), "tokens_per_s": speed}
                        ),
                        file=file,
                    )
                print(f"step {step} | train loss {loss.item():.4f}", flush=True)
            start = time.perf_counter()
    dist.barrier()
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = lesson.arguments()
    parser.add_argument("--loop", choices=["bare", "ddp", "transformers"])
    parser.add_argument("--cpu_settings", action="store_true")
    return parser


if __name__ == "__main__":
    main(arguments().parse(), recipe.ARCHITECTURE, build)
