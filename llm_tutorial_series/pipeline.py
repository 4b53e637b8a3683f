"""Lesson 4: also give each of --pp stages a run of layers, and pass micro-batches along them.

    torchrun --standalone --nproc-per-node 8 pipeline.py --pp 2 --tp 2

SIGTERM, SIGINT or SIGUSR1 makes it save, and exit with status 75. The same command carries on.
"""

from argparse import Namespace
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import recipe
from llama import Config, Llama
from stages import SCHEDULES, Stage, keep_one_stage
from support import process
from support.cli import Parser, count, one_line_errors, torchrun_layout
from support.devices import local_device
from support.export import export_model
from support.gradient_norm import norm_over_all_ranks
from support.layouts import choose_layout
from support.memory_plan import fit_in_memory, print_plan
from support.model_source import fill_weights, open_model
from support.rendezvous import restart_safe_store
from support.sequences import Batch, load_text
from support.sharded_snapshots import ShardedSnapshots, claim_shared_directory
from support.stopping import StopVote
from support.token_log import TokenLog


def ddp_setup(device: torch.device, timeout: timedelta) -> None:
    process.exit_with_launcher()
    process.set_backend_environment()
    process.tune_process_for_cpu(device)
    # The device comes first: a group that is made before it would put every process on device 0.
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    backend = dist.get_default_backend_for_device(device)
    # Not the default env://, whose store still lists the dead workers after a restart.
    store, rank, world_size = restart_safe_store(timeout, device.type)
    bound = None if device.type == "cpu" else device
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=bound
    )


def build_mesh(device: torch.device, sizes: dict[str, int], timeout: timedelta) -> DeviceMesh:
    """The ranks as a grid. Neighbours along its last side are on one node, where the links are fastest."""
    mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        group.set_timeout(timeout)  # They do not inherit it, and would wait half an hour for a frozen rank.
    return mesh


def sliced_loss(hidden: Any, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Each rank has the logits of its own words. Under loss_parallel, only sums and maxima are exchanged."""
    logits = F.linear(hidden.redistribute(placements=[Replicate()]), weight).flatten(0, 1).float()
    loss: Any = F.cross_entropy(logits, targets.flatten(), reduction="sum")
    return torch.stack([loss.full_tensor()])


def slice_tensors(model: Llama, ranks: DeviceMesh) -> None:
    """A matrix split by columns feeds one split by rows, so each pair needs one exchange on either side."""
    by_tokens = Shard(1)  # Between the pairs, each rank holds a part of every sequence.
    plan = {
        "embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=by_tokens),
        "layers.*.*layernorm": SequenceParallel(),
        "layers.*.self_attn": PrepareModuleInput(input_layouts=by_tokens, desired_input_layouts=Replicate()),
        "layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "layers.*.self_attn.o_proj": RowwiseParallel(output_layouts=by_tokens),
        "layers.*.mlp": PrepareModuleInput(input_layouts=by_tokens, desired_input_layouts=Replicate()),
        "layers.*.mlp.gate_proj": ColwiseParallel(),
        "layers.*.mlp.up_proj": ColwiseParallel(),
        "layers.*.mlp.down_proj": RowwiseParallel(output_layouts=by_tokens),
        "norm": SequenceParallel(),
        "lm_head": ColwiseParallel(),
    }
    present = {path: style for path, style in plan.items() if getattr(model, path.split(".")[0])}
    parallelize_module(model, ranks, present)
    model.loss = sliced_loss
    # The embedding's output is still in transit, and a compiled layer would pass no gradient back to that.
    if model.embed_tokens:
        model.embed_tokens.register_forward_hook(lambda _module, _inputs, output: output.clone())


def shard(model: Llama, mesh: DeviceMesh, args: Namespace) -> None:
    """Each rank keeps a slice of every weight. A layer is gathered whole only while it computes."""
    ranks = mesh["replica", "shard"] if args.replicas > 1 else mesh["shard"]
    precision = MixedPrecisionPolicy(param_dtype=recipe.DTYPES[args.precision], reduce_dtype=torch.float32)
    for layer in model.layers.values():
        fully_shard(layer, mesh=ranks, mp_policy=precision)
    fully_shard(model, mesh=ranks, mp_policy=precision)  # What is left: the embedding, last norm and head.


@loss_parallel()
def train_step(
    stage: Stage, optimizer: torch.optim.Optimizer, batch: Batch, args: Namespace
) -> tuple[float, float]:
    """Returns the sum of the tokens' losses, and the norm of the gradient."""
    total, model = torch.zeros(1, device=batch.device), stage.model
    for inputs, targets in batch.pieces:
        # FSDP averages over ranks, and they hold unequal numbers of tokens. This makes it the mean over tokens.
        loss = stage.run(inputs, targets, scale=batch.shares / batch.tokens)
        total += loss.detach() / args.tp  # Each of those ranks has the same loss.
    stage.add_tied_gradients()
    norm = norm_over_all_ranks(stage.own_weights())
    if args.clip:
        nn.utils.clip_grads_with_norm_(model.parameters(), args.clip, norm)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(total)
    return total.item(), norm.item()


@loss_parallel()
@torch.no_grad()
def evaluate(stage: Stage, batches: Iterable[Batch], tp: int, stop_if_signalled: Callable[[], None]) -> float:
    """The sum of the held-out tokens' losses."""
    total = 0.0
    # Every forward pass is a collective, so a rank that has run out of text gets rows that do not count.
    for batch in batches:
        losses = torch.cat([stage.run(inputs, targets) for inputs, targets in batch.pieces])
        dist.all_reduce(losses)
        total += losses.sum().item() / tp
        stop_if_signalled()
    return total


@one_line_errors
def main(args: Namespace) -> None:
    if args.plan is not None:
        return print_plan(args)
    vote, timeout = StopVote(), timedelta(seconds=args.timeout)  # From here on, a signal means save and stop.
    device = local_device(args.device, *torchrun_layout())
    ddp_setup(device, timeout)
    vote.join(args.timeout)

    out, source = claim_shared_directory(args), open_model(args)
    layout = choose_layout(source.shape, dist.get_world_size(), args)
    fit_in_memory(source.shape, layout, device, args)
    train_data, test_data, facts = load_text(source.tokenizer, layout, device, args)
    args.lr = args.lr or recipe.usual_rate(source.shape["hidden_size"], source.pretrained, args)
    sizes = {"stage": args.pp, "replica": args.replicas, "shard": layout.shards, "tensor": args.tp}
    mesh = build_mesh(device, sizes, timeout)

    with torch.device("meta"):  # Shapes without memory.
        model = Llama(Config(**source.shape), recompute=args.checkpoint_activations)
    keep_one_stage(model, mesh["stage"])
    if args.tp > 1:
        slice_tensors(model, mesh["tensor"])
    for layer in model.layers.values() if args.compile else ():
        layer.compile()
    shard(model, mesh, args)
    weights = dict(model.to_empty(device=device).named_parameters())
    stage = Stage(model, mesh["stage"], device, args)
    optimizer = recipe.build_optimizer(weights.values(), args)
    snapshots = ShardedSnapshots(out, weights, optimizer, facts | {"shape": source.shape})
    progress = snapshots.load_newest()
    if not progress.step:
        fill_weights(weights, source, args.seed)
    log = TokenLog(out, progress, layout, device)

    def stop_if_signalled() -> None:
        if vote.result():
            snapshots.save(progress)
            vote.leave(progress)

    vote.begin_step()
    while True:
        if progress.owes_an_evaluation(args):  # First, so that a resume finishes one that was interrupted.
            log.evaluation(evaluate(stage, test_data.in_order(), args.tp, stop_if_signalled), test_data.tokens)
        if progress.step >= args.steps:
            break
        batch = train_data.shuffled(progress.sequences)
        rate = recipe.set_learning_rate(optimizer, progress.step, args)
        loss, norm = train_step(stage, optimizer, batch, args)
        progress.advance(args.global_batch_size, batch.tokens, loss)
        log.step(loss, batch.tokens, rate, norm)
        if progress.step % args.save_every_steps == 0 or progress.step == args.steps:
            snapshots.save(progress, in_background=progress.step < args.steps)
        stop_if_signalled()

    with vote.at_rest(progress, save=lambda: None):  # The last step is saved already.
        export_model(weights, source, out, progress.step)
    log.finish()
    vote.close()
    dist.barrier()  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    recipe.add_arguments(parser)
    parser.add_argument("--replicas", type=count, default=1, help="copies of the model, each sharded")
    parser.add_argument("--tp", type=count, default=1, help="ranks that split each layer")
    parser.add_argument("--pp", type=count, default=2, help="stages that split the layers")
    parser.add_argument("--microbatches", type=count, default=4, help="parts of a pass, in the stages at once")
    parser.add_argument("--pipeline_schedule", choices=SCHEDULES, default="1f1b", help="order of the passes")
    parser.may_change("replicas", "tp", "pp", "microbatches", "pipeline_schedule")
    return parser


if __name__ == "__main__":
    main(arguments().parse())
