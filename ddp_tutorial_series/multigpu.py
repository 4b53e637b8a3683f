"""Lesson 2: start a process for each device, and let DDP average their gradients.

python multigpu.py
"""

import os
import tempfile
from argparse import Namespace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

import task
from support.data import Data, add_up, join_samples, losses_and_counts
from support.reporting import Progress, StepLog, print_layout
from support.runtime import (
    Parser,
    count,
    default_processes,
    device_type,
    local_device,
    one_line_errors,
    pin_to_own_cores,
    refuse_copies,
    seed_from,
    set_up_process,
)
from support.saving import RunDirectory, scaled_learning_rate


def ddp_setup(
    device: torch.device, timeout: timedelta, rank: int, world_size: int, directory: str
) -> None:
    # The variables that torchrun would set.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(world_size))
    set_up_process(device)
    pin_to_own_cores(device)
    # The device comes first: a group that is made before it would put every process on device 0.
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)  # The index is the local rank.
    backend = dist.get_default_backend_for_device(device)
    store = dist.FileStore(f"{directory}/store", world_size)  # Unlike TCP, a file needs no port.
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
    totals = add_up(task.totals(model, batch) | {"test_count": size} for batch, size in loader)
    # Not all_reduce: a rank without samples has no tensors to add.
    shards: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shards, totals)
    totals = add_up(shards)
    seen = int(totals.pop("test_count"))
    return task.scores(join_samples(totals, seen), seen) | {"test_count": seen}


def load_data(device: torch.device, args: Namespace) -> Data:
    seed_from(device, args.seed)  # So that a random split is the same on every rank.
    return task.load_data(args)


def build(data: Data, device: torch.device, args: Namespace) -> tuple[DDP, Optimizer]:
    torch.manual_seed(args.seed)
    module = task.build_model(args, data.facts).to(device)
    model = DDP(
        module,
        gradient_as_bucket_view=True,
        find_unused_parameters=args.find_unused_parameters,
    )
    optimizer = task.build_optimizer(args, module)
    torch.manual_seed(args.seed + dist.get_rank())  # So that each rank has its own dropout.
    data.try_scoring(task, module, device, args)
    return model, optimizer


@one_line_errors
def main(rank: int, world_size: int, directory: str, args: Namespace) -> None:
    device = local_device(args.device, rank, world_size)
    ddp_setup(device, timedelta(seconds=args.timeout), rank, world_size, directory)
    print_layout(device, args.batch_size * world_size)

    data = load_data(device, args)
    out = RunDirectory(args, data.facts, writer=rank == 0)
    model, optimizer = build(data, device, args)

    progress = Progress()
    while progress.epochs_run < args.total_epochs:
        train(model, optimizer, data, progress, device, args)
        if progress.epoch % args.save_every == 0 or progress.epoch == args.total_epochs:
            # First, so that a failed evaluation costs no training.
            out.save_checkpoint(model.module.state_dict())
            dist.barrier()  # Otherwise another rank's error could end the job mid-save.
        # Shards differ in length, so use the bare module: DDP would wait for finished ranks.
        scores = evaluate(model.module, data, device, args)
        progress.finish_epoch(**scores)
        out.log_epoch(progress)

    dist.barrier()  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()


@one_line_errors
def spawn(args: Namespace) -> None:
    refuse_copies("Run it with python and --world_size, or move on to multigpu_torchrun.py.")
    args.device = device_type(args.device)
    world_size = args.world_size or default_processes(args.device)
    local_device(args.device, 0, world_size, flag="--world_size")  # Are there as many devices?
    with tempfile.TemporaryDirectory() as directory:
        mp.spawn(main, args=(world_size, directory, args), nprocs=world_size)


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument(
        "total_epochs", nargs="?", type=count, default=5, help="epochs to train in all"
    )
    parser.add_argument("save_every", nargs="?", type=count, default=1, help="epochs between saves")
    parser.add_argument(
        "--world_size", type=count, help="processes (default: one a device, or 2 on the CPU)"
    )
    parser.add_argument(
        "--find_unused_parameters", action="store_true", help="allow unused weights in a step"
    )
    parser.add_run()
    parser.add_workers()
    parser.add_timeout()
    task.add_arguments(parser)
    return parser


if __name__ == "__main__":
    spawn(arguments().parse())
