"""Lesson 3: let torchrun start the processes, and survive the loss of one.

torchrun --standalone --nproc-per-node 2 --max-restarts 3 multigpu_torchrun.py
"""

from argparse import Namespace
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

import task
from support.data import Data, add_up, join_samples, losses_and_counts
from support.reporting import Progress, StepLog, print_layout
from support.runtime import (
    Parser,
    count,
    local_device,
    one_line_errors,
    pin_to_own_cores,
    restart_safe_store,
    seed_from,
    set_up_process,
    torchrun_layout,
)
from support.saving import RunDirectory, Snapshots, load_optimizer, scaled_learning_rate, warming_up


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


def mean_count(counts: torch.Tensor, global_batch: int) -> torch.Tensor:
    """For a task that counts tokens or pixels: how many a sample of this step has, on average."""
    total = counts.sum(dtype=torch.float32)
    dist.all_reduce(total)  # Ranks have different numbers of them.
    return total.where(total > 0, 1) / global_batch


def train(
    model: DDP,
    optimizer: Optimizer,
    data: Data,
    progress: Progress,
    device: torch.device,
    args: Namespace,
) -> None:
    """Train for one epoch."""
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    global_batch = args.batch_size * world_size
    batches = data.shuffled_batches(global_batch, args.seed, progress.epoch)
    # `batches` holds sample indices, a row for each step, and is the same on every rank. Each
    # rank loads only its own columns.
    loader = data.load(data.train, batches[:, rank::world_size], device, args, progress.epoch)
    # Summed on the device: reading a loss with .item() would make every step wait for it.
    loss_sum = torch.zeros((), device=device)
    log = StepLog(progress, len(batches), args.total_epochs, args)

    model.train()
    for batch, size in loader:
        seed_from(device, args.seed, progress.step, rank)  # So there is no random state to save.
        done = progress.done(args.total_epochs, len(data.train))
        for group in optimizer.param_groups:
            group["lr"] = scaled_learning_rate(group, task.schedule(args, done))
        losses, counts = losses_and_counts(task.losses(model, batch), size)
        loss = losses.mean()
        if counts is not None:
            loss = loss / mean_count(counts, global_batch)
        optimizer.zero_grad()
        loss.backward()  # DDP averages the gradients over the ranks in here.
        optimizer.step()
        loss_sum.add_(loss.detach(), alpha=size)
        progress.advance(global_batch)
        log.add(loss, optimizer)

    dist.all_reduce(loss_sum)
    progress.add_loss(loss_sum.item())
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
    shards: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shards, totals)
    totals = add_up(shards)
    seen = int(totals.pop("test_count"))
    return task.scores(join_samples(totals, seen), seen) | {"test_count": seen}


def set_up(args: Namespace) -> torch.device:
    local_rank, local_world_size = torchrun_layout()
    device = local_device(args.device, local_rank, local_world_size)
    ddp_setup(device, timedelta(seconds=args.timeout))
    print_layout(device, args.batch_size * dist.get_world_size())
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
    progress: Progress


def build(data: Data, device: torch.device, args: Namespace) -> State:
    torch.manual_seed(args.seed)
    module = task.build_model(args, data.facts).to(device)
    model = DDP(
        module,
        gradient_as_bucket_view=True,
        find_unused_parameters=args.find_unused_parameters,
    )
    optimizer = task.build_optimizer(args, module)

    # Run one backward pass and discard it. DDP regroups its buckets after the first pass, which
    # changes the rounding, so a resumed run would otherwise differ from an unbroken one.
    parts = dist.get_world_size()
    with warming_up(model):
        batch, size = data.first_batch(args.batch_size * parts, parts, device, args)
        losses, _ = losses_and_counts(task.losses(model, batch), size)
        losses.sum().backward()
    data.try_scoring(task, module, device, args)
    return State(module, model, optimizer, Progress())


def restore(state: State, snapshots: Snapshots, args: Namespace) -> None:
    snapshot = snapshots.load_newest(like=state.module.state_dict())
    if snapshot is None:
        return
    state.module.load_state_dict(snapshot["MODEL_STATE"])
    load_optimizer(state.optimizer, snapshot["OPTIMIZER_STATE"])
    state.progress = snapshots.resume(snapshot, args.total_epochs)


def save(state: State, snapshots: Snapshots) -> None:
    snapshot = state.progress.state_dict()
    snapshot["MODEL_STATE"] = state.module.state_dict()
    snapshot["OPTIMIZER_STATE"] = state.optimizer.state_dict()
    snapshots.save(snapshot)


def run_epochs(
    state: State,
    data: Data,
    out: RunDirectory,
    snapshots: Snapshots,
    device: torch.device,
    args: Namespace,
) -> None:
    progress = state.progress
    while progress.epochs_run < args.total_epochs:
        save_is_due = progress.epoch % args.save_every == 0 or progress.epoch == args.total_epochs
        if not progress.trained:
            train(state.model, state.optimizer, data, progress, device, args)
        # Save before evaluating, so that a failed evaluation loses no training. Always do so in
        # a launch's first epoch, whose evaluation is the likeliest to fail.
        if save_is_due or snapshots.none_saved:
            save(state, snapshots)
            dist.barrier()  # Otherwise another rank's error could end the job mid-save.
        # Shards differ in length, so use the bare module: DDP would wait for finished ranks.
        scores = evaluate(state.module, data, device, args)
        progress.finish_epoch(**scores)
        out.log_epoch(progress)
        if save_is_due:
            save(state, snapshots)


@one_line_errors
def main(args: Namespace) -> None:
    device = set_up(args)
    data = load_data(device, args)

    writer = dist.get_rank() == 0
    out = RunDirectory(args, data.facts, writer=writer, resumes=True)
    snapshots = Snapshots(out, data.fingerprints(args))

    state = build(data, device, args)
    restore(state, snapshots, args)
    run_epochs(state, data, out, snapshots, device, args)
    out.save_checkpoint(state.module.state_dict())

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
    parser.may_change("total_epochs", "save_every", "find_unused_parameters")
    parser.add_run()
    parser.add_resuming()
    parser.add_workers()
    parser.add_timeout()
    task.add_arguments(parser)
    return parser


if __name__ == "__main__":
    main(arguments().parse())
