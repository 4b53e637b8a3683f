"""Lesson 5: lesson 4 with the options that can make it faster, and a profiler to tell which do.

torchrun --standalone --nproc-per-node 2 multinode_tuned.py --accumulate 4 --profile
"""

import itertools
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

import task
from best import Best
from step_profile import profiled
from support.data import Data, add_up, join_samples, losses_and_counts
from support.reporting import Progress, StepLog, print_layout
from support.runtime import (
    Parser,
    UsageError,
    count,
    gather,
    local_device,
    one_line_errors,
    pin_to_own_cores,
    positive,
    restart_safe_store,
    seed_from,
    set_up_process,
    torchrun_layout,
)
from support.saving import (
    RunDirectory,
    Snapshots,
    elect_writer,
    load_optimizer,
    scaled_learning_rate,
    warming_up,
)
from support.stopping import StopVote

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
COMPRESSORS = {
    # DDP refuses a hook of this name on a CPU-only wheel, although gloo can add bf16.
    "bf16": lambda group, bucket: default_hooks.bf16_compress_hook(group, bucket),
    "fp16": default_hooks.fp16_compress_hook,
}


def ddp_setup(device: torch.device, timeout: timedelta) -> None:
    set_up_process(device)
    pin_to_own_cores(device)
    # The device comes first: a group that is made before it would put every process on device 0.
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)  # The index is the local rank.
    backend = dist.get_default_backend_for_device(device)
    # Not the default env://, whose store still lists the dead workers after a restart.
    store, rank, world_size = restart_safe_store(timeout, device.type)
    # Bind the group to this device. Otherwise the backend has to guess which one it uses.
    bound = None if device.type == "cpu" else device
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=bound
    )


def global_batch_size(args: Namespace) -> int:
    parts = dist.get_world_size() * args.accumulate
    size = args.global_batch_size or args.batch_size * parts
    if size < parts:
        raise UsageError(f"--global_batch_size {size} cannot fill {parts} micro-batches. Raise it.")
    return size


def autocast(device: torch.device, args: Namespace) -> torch.autocast:
    return torch.autocast(device.type, PRECISIONS[args.precision], enabled=args.precision != "fp32")


def in_groups(loader: Iterator[Any], size: int) -> Iterator[list[Any]]:
    """The micro-batches of each step, as a list."""
    while group := list(itertools.islice(loader, size)):
        yield group


def mean_count(counts: torch.Tensor, global_batch: int) -> torch.Tensor:
    """For a task that counts tokens or pixels: how many a sample of this step has, on average."""
    total = counts.sum(dtype=torch.float32)
    dist.all_reduce(total)  # Ranks have different numbers of them.
    return total.where(total > 0, 1) / global_batch


def train(
    model: DDP,
    optimizer: Optimizer,
    scaler: GradScaler,
    data: Data,
    progress: Progress,
    device: torch.device,
    args: Namespace,
    vote: StopVote,
    save: Callable[[], None],
) -> None:
    """Train for what is left of the current epoch."""
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    global_batch = global_batch_size(args)
    batches = data.shuffled_batches(global_batch, args.seed, progress.epoch, progress.samples)
    # `batches` holds sample indices, a row for each step, and is the same on every rank. Each
    # rank loads only its own columns.
    rows: list[torch.Tensor] = []
    for row in batches[:, rank::world_size]:
        rows.extend(row.tensor_split(args.accumulate))
    loader = data.load(data.train, rows, device, args, progress.epoch)
    steps = profiled(in_groups(loader, args.accumulate), len(batches), device, args)
    log = StepLog(progress, len(batches), args.total_epochs, args)

    model.train()
    for micro_batches in steps:
        vote.begin_step()
        seed_from(device, args.seed, progress.step, rank)  # So there is no random state to save.
        done = progress.done(args.total_epochs, len(data.train))
        for group in optimizer.param_groups:
            group["lr"] = scaled_learning_rate(group, task.schedule(args, done))
        optimizer.zero_grad()
        loss_sum = torch.zeros((), device=device)
        step_counts = []
        for part, (batch, size) in enumerate(micro_batches, start=1):
            # Only the last micro-batch all-reduces. no_sync must cover the forward pass too.
            syncing = nullcontext() if part == args.accumulate else model.no_sync()
            with syncing:
                with autocast(device, args):
                    losses, counts = losses_and_counts(task.losses(model, batch), size)
                loss = losses.sum(dtype=torch.float32)
                # DDP divides the gradients by world_size. Undo that, and divide by the global
                # batch: that is the mean over samples, even if the ranks' batches differ in size.
                scaler.scale(loss * (world_size / global_batch)).backward()
            loss_sum += loss.detach()
            if counts is not None:
                step_counts.append(counts)
        if step_counts:  # Their mean is known only now, so it divides the gradients afterwards.
            divisor = mean_count(torch.cat(step_counts), global_batch)
            loss_sum /= divisor
            for weight in model.parameters():
                if weight.grad is not None:
                    weight.grad /= divisor
        if args.clip:
            scaler.unscale_(optimizer)  # The limit is meant for the true gradients.
            nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        # Gradients are equal on all ranks, so all skip an overflow together.
        scaler.step(optimizer)
        scaler.update()
        progress.advance(global_batch)
        log.add(loss_sum, optimizer, sum(size for _, size in micro_batches))

        stopping = vote.should_stop()
        save_is_due = args.save_every_steps and progress.step % args.save_every_steps == 0
        if stopping or save_is_due:
            loss_sums = gather(log.take_loss(), args.timeout)
            progress.add_loss(sum(loss_sums))
            save()
        if stopping:
            vote.exit(progress)

    loss_sums = gather(log.take_loss(), args.timeout)
    progress.add_loss(sum(loss_sums))
    progress.trained = True


@torch.no_grad()
def evaluate(
    model: nn.Module, data: Data, device: torch.device, args: Namespace
) -> dict[str, float]:
    """Score every held-out sample once."""
    # Buffers, such as batch-norm statistics, differ between ranks. Rank 0's are the ones saved.
    for buffer in model.buffers():
        dist.broadcast(buffer, src=0)
    # Not DistributedSampler, which repeats samples to make the shards equal.
    samples = torch.arange(len(data.test)).tensor_split(dist.get_world_size())[dist.get_rank()]
    loader = data.load(data.test, samples.split(args.batch_size), device, args)

    model.eval()
    seed_from(device, args.seed, dist.get_rank())
    totals = add_up(task.totals(model, batch) | {"test_count": size} for batch, size in loader)
    # Not all_reduce: a rank without samples has no tensors to add.
    shards = gather(totals, args.timeout)
    totals = add_up(shards)
    seen = int(totals.pop("test_count"))
    return task.scores(join_samples(totals, seen), seen) | {"test_count": seen}


def set_up(args: Namespace) -> torch.device:
    # The local rank picks a device on this node. The global rank picks a part of the data.
    local_rank, local_world_size = torchrun_layout()
    device = local_device(args.device, local_rank, local_world_size)
    ddp_setup(device, timedelta(seconds=args.timeout))
    print_layout(device, global_batch_size(args))
    return device


def load_data(device: torch.device, args: Namespace) -> Data:
    seed_from(device, args.seed)  # So that a random split is the same on every rank.
    return task.load_data(args)


@dataclass
class State:
    """All that training changes. To add to it, also add a line to restore() and to save()."""

    module: nn.Module
    model: DDP  # The same module, wrapped.
    optimizer: Optimizer
    scaler: GradScaler
    best: Best
    progress: Progress


def build(data: Data, out: RunDirectory, device: torch.device, args: Namespace) -> State:
    torch.manual_seed(args.seed)
    module = task.build_model(args, data.facts).to(device)
    # The compiled wrapper shares the module's weights. Saving `module` keeps their names plain.
    compiled = torch.compile(module) if args.compile else module
    model = DDP(
        compiled,
        gradient_as_bucket_view=True,
        find_unused_parameters=args.find_unused_parameters,
    )
    if args.compress:
        model.register_comm_hook(None, COMPRESSORS[args.compress])
    optimizer = task.build_optimizer(args, module)
    # Small gradients round to zero in fp16 unless the loss is scaled up. bf16 has fp32's range.
    scaler = GradScaler(device.type, enabled=args.precision == "fp16")

    # Run one backward pass and discard it. DDP regroups its buckets after the first pass, which
    # changes the rounding, so a resumed run would otherwise differ from an unbroken one.
    parts = dist.get_world_size() * args.accumulate
    with warming_up(model), autocast(device, args):
        batch, size = data.first_batch(global_batch_size(args), parts, device, args)
        losses, _ = losses_and_counts(task.losses(model, batch), size)
        losses.sum().backward()
    scores = data.try_scoring(task, module, device, args)
    return State(module, model, optimizer, scaler, Best(out, scores), Progress())


def restore(state: State, snapshots: Snapshots, args: Namespace) -> None:
    snapshot = snapshots.load_newest(like=state.module.state_dict())
    if snapshot is None:
        return
    state.module.load_state_dict(snapshot["MODEL_STATE"])
    load_optimizer(state.optimizer, snapshot["OPTIMIZER_STATE"])
    if snapshot.get("SCALER_STATE"):
        state.scaler.load_state_dict(snapshot["SCALER_STATE"])
    state.progress = snapshots.resume(snapshot, args.total_epochs, mid_epoch=True)
    state.best.resume(snapshot.get("BEST", {}), state.progress, state.module.state_dict())


def save(state: State, snapshots: Snapshots) -> None:
    snapshot = state.progress.state_dict()
    snapshot["MODEL_STATE"] = state.module.state_dict()
    snapshot["OPTIMIZER_STATE"] = state.optimizer.state_dict()
    snapshot["SCALER_STATE"] = state.scaler.state_dict()
    snapshot["BEST"] = state.best.state
    snapshots.save(snapshot)


def run_epochs(
    state: State,
    data: Data,
    out: RunDirectory,
    snapshots: Snapshots,
    device: torch.device,
    args: Namespace,
    vote: StopVote,
) -> None:
    def save_now() -> None:
        save(state, snapshots)

    progress = state.progress
    while progress.epochs_run < args.total_epochs and not state.best.out_of_patience(progress):
        save_is_due = progress.epoch % args.save_every == 0 or progress.epoch == args.total_epochs
        if not progress.trained:
            train(
                state.model,
                state.optimizer,
                state.scaler,
                data,
                progress,
                device,
                args,
                vote,
                save_now,
            )
        # Before the evaluation, so that not even a kill during it costs any training.
        if save_is_due:
            save(state, snapshots)
            dist.barrier()  # Otherwise another rank's error could end the job mid-save.
        with vote.interruptible(progress, save_now):
            # Shards differ in length, so use the bare module: DDP would wait for finished ranks.
            scores = evaluate(state.module, data, device, args)
        progress.finish_epoch(**scores)
        out.log_epoch(progress)
        improved = state.best.keep_if_better(progress, state.module.state_dict())
        if save_is_due or improved:
            save(state, snapshots)
    save(state, snapshots)  # After an early stop. It writes nothing if there is nothing new.


@one_line_errors
def main(args: Namespace) -> None:
    vote = StopVote()  # First: from here on, a signal means save and stop.
    device = set_up(args)
    vote.join(args.timeout)
    data = load_data(device, args)

    writer = elect_writer(args.out, args.timeout)
    out = RunDirectory(args, data.facts, writer=writer, resumes=True)
    snapshots = Snapshots(out, data.fingerprints(args))

    state = build(data, out, device, args)
    restore(state, snapshots, args)
    run_epochs(state, data, out, snapshots, device, args, vote)
    out.save_checkpoint(state.module.state_dict())

    vote.close()
    dist.barrier()  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument(
        "total_epochs", nargs="?", type=count, default=5, help="epochs to train in all"
    )
    parser.add_argument("save_every", nargs="?", type=count, default=1, help="epochs between saves")
    parser.add_argument(
        "--find_unused_parameters", action="store_true", help="allow unused weights in a step"
    )
    parser.add_argument("--save_every_steps", type=count, help="also save in mid-epoch, this often")
    parser.add_argument(
        "--global_batch_size", type=count, help="samples a step in all; overrides --batch_size"
    )
    parser.add_argument(
        "--precision", choices=PRECISIONS, default="fp32", help="number format of the forward pass"
    )
    parser.add_argument(
        "--accumulate", type=count, default=1, help="micro-batches of --batch_size a step"
    )
    parser.add_argument("--clip", type=positive, help="largest norm of the gradients")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--compress", choices=COMPRESSORS, help="send gradients at half the size")
    parser.add_argument(
        "--profile", action="store_true", help="trace a few steps, and say where time goes"
    )
    parser.per_node("compile", "profile")
    parser.may_change(
        "save_every_steps", "global_batch_size", "precision", "accumulate", "clip", "compress"
    )
    parser.may_change("total_epochs", "save_every", "find_unused_parameters")
    parser.uses_memory("global_batch_size")
    Best.add_arguments(parser)
    parser.add_run()
    parser.add_resuming()
    parser.add_workers()
    parser.add_timeout()
    task.add_arguments(parser)
    return parser


if __name__ == "__main__":
    main(arguments().parse())
