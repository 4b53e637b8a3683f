"""Lesson 2: start a process for each device, and let DDP average their gradients.

python multigpu.py
"""

import tempfile
from argparse import Namespace
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

import task
from support import process
from support.cli import Parser, count, one_line_errors, refuse_copies
from support.data import Data, add_up, one_each
from support.devices import announce, default_processes, local_device
from support.progress import Progress, scale_learning_rates, seed_from
from support.run_directory import RunDirectory
from support.step_log import StepLog


def ddp_setup(device: torch.device, timeout: timedelta, rank: int, world_size: int, directory: str) -> None:
    process.set_rank_environment(rank, world_size)
    process.exit_with_launcher()
    process.set_backend_environment()
    process.tune_process_for_cpu(device)
    # The device comes first: a group that is made before it would put every process on device 0.
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)  # The index is the local rank.
    backend = dist.get_default_backend_for_device(device)
    store = dist.FileStore(f"{directory}/store", world_size)  # Meeting in a file needs no port.
    bound = None if device.type == "cpu" else device  # Or the backend guesses the group's device.
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=bound
    )


def train(
    model: DDP,
    optimizer: Optimizer,
    data: Data,
    progress: Progress,
    device: torch.device,
    args: Namespace,
) -> None:
    """Train for one epoch."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    global_batch = args.batch_size * world_size
    batches = data.shuffled_batches(global_batch, args.seed, progress.epoch)
    # Every rank has the same table of batches, and loads only its own columns.
    loader = data.load(data.train, batches[:, rank::world_size], device, args, progress.epoch)
    # Summed on the device: reading a loss with .item() would make every step wait for it.
    loss_sum = torch.zeros((), device=device)
    log = StepLog(progress, len(batches), args.total_epochs, args)

    model.train()
    for batch, size in loader:
        scale_learning_rates(optimizer, task.schedule(args, progress.done(args.total_epochs, len(data.train))))
        loss = one_each(task.losses(model, batch), size).mean()
        optimizer.zero_grad()
        loss.backward()  # DDP averages the gradients over the ranks in here.
        optimizer.step()
        loss_sum.add_(loss.detach(), alpha=size)
        progress.advance(global_batch)
        log.add(loss, optimizer)

    dist.all_reduce(loss_sum)
    progress.add_loss(loss_sum.item())


@torch.no_grad()
def evaluate(model: nn.Module, data: Data, device: torch.device, args: Namespace) -> dict[str, float]:
    """Score every held-out sample once."""
    for buffer in model.buffers():  # Such as batch-norm statistics: score with the ones that get saved.
        dist.broadcast(buffer, src=0)
    # Not DistributedSampler, which repeats samples to make the shards equal.
    samples = torch.arange(len(data.test))[dist.get_rank() :: dist.get_world_size()]
    loader = data.load(data.test, samples.split(args.batch_size), device, args)

    model.eval()
    totals = add_up(task.totals(model, batch) | {"test_count": size} for batch, size in loader)
    shards = [totals] * dist.get_world_size()
    dist.all_gather_object(shards, totals)  # Not all_reduce: a rank without samples has no tensors to add.
    totals = add_up(shards)
    seen = int(totals.pop("test_count"))
    return task.scores(totals, seen) | {"test_count": seen}


@one_line_errors
def main(rank: int, world_size: int, directory: str, args: Namespace) -> None:
    device = local_device(args.device, rank, world_size)
    ddp_setup(device, timedelta(seconds=args.timeout), rank, world_size, directory)
    announce(device, args.batch_size * world_size)

    seed_from(device, args.seed)  # A random split or generated data is then the same on every rank.
    data = task.load_data(args)
    out = RunDirectory(args, data.facts, writer=rank == 0)
    torch.manual_seed(args.seed)
    module = task.build_model(args, data.facts).to(device)
    device_ids, unused = None if device.type == "cpu" else [device.index], args.find_unused_parameters
    model = DDP(module, device_ids=device_ids, gradient_as_bucket_view=True, find_unused_parameters=unused)
    optimizer = task.build_optimizer(args, module)
    torch.manual_seed(args.seed + rank)  # Or every rank would drop the same units.
    data.try_scoring(task, module, device, args)
    progress = Progress()

    while progress.epochs_run < args.total_epochs:
        train(model, optimizer, data, progress, device, args)
        if progress.epoch % args.save_every == 0 or progress.epoch == args.total_epochs:
            out.save_checkpoint(module.state_dict())  # First, so that a failed evaluation costs nothing.
            dist.barrier()  # Or an error on another rank could end the job in the middle of this save.
        # Shards differ in length, so use the bare module: DDP would wait for ranks that have finished.
        progress.finish_epoch(**evaluate(module, data, device, args))
        out.log_epoch(progress)

    dist.barrier()  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()


@one_line_errors
def spawn(args: Namespace) -> None:
    refuse_copies("Run it with python and --world_size, or move on to multigpu_torchrun.py.")
    world_size = args.world_size or default_processes(args.device)
    args.device = local_device(args.device, 0, world_size, flag="--world_size").type
    with tempfile.TemporaryDirectory() as directory:
        mp.spawn(main, args=(world_size, directory, args), nprocs=world_size)


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("total_epochs", nargs="?", type=count, default=5, help="epochs to train in all")
    parser.add_argument("save_every", nargs="?", type=count, default=1, help="epochs between saves")
    parser.add_argument("--world_size", type=count, help="processes (default: one a device, or 2 on the CPU)")
    parser.add_argument("--find_unused_parameters", action="store_true", help="allow unused weights in a step")
    parser.add_run()
    parser.add_workers()
    parser.add_timeout()
    task.add_arguments(parser)
    return parser


if __name__ == "__main__":
    spawn(arguments().parse())
