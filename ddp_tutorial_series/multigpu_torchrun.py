"""Lesson 3: let torchrun start the processes, and survive the loss of one.

torchrun --standalone --nproc-per-node 2 --max-restarts 3 multigpu_torchrun.py
"""

from argparse import Namespace
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from support.cli import Parser, count
from support.console import announce, show_progress
from support.devices import local_device
from support.errors import one_line_errors
from support.image_data import ImageData
from support.images import add_image_arguments, load_data
from support.job import join_job, torchrun_layout
from support.loading import load_batches
from support.memory import keep_freed_memory
from support.models import build_model, build_optimizer, set_learning_rate
from support.progress import Progress
from support.repeatable import seed_from, settle_buckets
from support.results import Results
from support.shuffle import shuffled_batches
from support.snapshots import newest_snapshot, resume, save_snapshot


def ddp_setup(device: torch.device, timeout: timedelta) -> None:
    # The device comes first: a group that is made before it would put every process on device 0.
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)  # The index is the local rank.
    backend = dist.get_default_backend_for_device(device)
    # Not the default env://, whose store still lists the dead workers after a restart.
    store, rank, world_size = join_job(timeout, device.type)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)


def train(
    model: DDP,
    optimizer: Optimizer,
    data: ImageData,
    progress: Progress,
    device: torch.device,
    args: Namespace,
) -> None:
    """Train for one epoch."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    global_batch = args.batch_size * world_size
    batches = shuffled_batches(len(data.train), global_batch, args.seed, progress.epoch)
    # Every rank has the same table of batches, and loads only its own columns.
    loader = load_batches(data.train, batches[:, rank::world_size], device, args, progress.epoch)
    # Summed on the device: reading a loss with .item() would make every step wait for it.
    loss_sum = torch.zeros((), device=device)

    model.train()
    for images, labels in show_progress(loader, len(batches), progress.epoch):
        seed_from(device, args.seed, progress.step, rank)
        epochs_done = progress.epochs_run + progress.samples / len(data.train)
        set_learning_rate(optimizer, args, epochs_done / args.total_epochs)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()  # DDP averages the gradients over the ranks in here.
        optimizer.step()
        loss_sum.add_(loss.detach(), alpha=len(labels))
        progress.advance(global_batch)

    dist.all_reduce(loss_sum)
    progress.add_loss(loss_sum.item())


@torch.no_grad()
def evaluate(model: nn.Module, data: ImageData, device: torch.device, args: Namespace) -> dict[str, float]:
    """Score every held-out image once."""
    for buffer in model.buffers():  # Such as batch-norm statistics: score with the ones that get saved.
        dist.broadcast(buffer, src=0)
    # Not DistributedSampler, which repeats samples to make the shards equal.
    samples = torch.arange(len(data.test))[dist.get_rank() :: dist.get_world_size()]
    loss_sum = torch.zeros((), device=device)
    counts = torch.zeros(2, dtype=torch.int64, device=device)

    model.eval()
    for images, labels in load_batches(data.test, samples.split(args.batch_size), device, args):
        logits = model(images)
        loss_sum += F.cross_entropy(logits, labels, reduction="sum")
        counts[0] += (logits.argmax(dim=1) == labels).sum()
        counts[1] += len(labels)

    dist.all_reduce(loss_sum)
    dist.all_reduce(counts)
    correct, seen = counts.tolist()
    return {"test_loss": loss_sum.item() / seen, "test_accuracy": correct / seen, "test_count": seen}


@one_line_errors
def main(args: Namespace) -> None:
    local_rank, local_world_size = torchrun_layout()
    device = local_device(args.device, local_rank, local_world_size)
    ddp_setup(device, timedelta(seconds=args.timeout))
    announce(device, args.batch_size * dist.get_world_size())

    data = load_data(args)
    keep_freed_memory()
    results = Results(args, data.facts, writer=dist.get_rank() == 0, resumes=True)
    torch.manual_seed(args.seed)
    module = build_model(args, data.shape, data.classes).to(device)
    device_ids = None if device.type == "cpu" else [device.index]
    model = DDP(module, device_ids=device_ids, gradient_as_bucket_view=True)
    optimizer = build_optimizer(args, module.parameters())
    settle_buckets(model, data.blank_batch(args.batch_size, device))

    progress = Progress()
    if snapshot := newest_snapshot(results, like=module.state_dict()):
        module.load_state_dict(snapshot.pop("MODEL_STATE"))
        optimizer.load_state_dict(snapshot.pop("OPTIMIZER_STATE"))
        progress = resume(results, snapshot, args.total_epochs)

    while progress.epochs_run < args.total_epochs:
        train(model, optimizer, data, progress, device, args)
        # Shards differ in length, so use the bare module: DDP would wait for ranks that have finished.
        results.record(progress, evaluate(module, data, device, args))
        if progress.epochs_run % args.save_every == 0 or progress.epochs_run == args.total_epochs:
            save_snapshot(results, progress, module.state_dict(), optimizer.state_dict())
    results.save_checkpoint(module.state_dict())

    dist.barrier(device_ids=device_ids)  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("total_epochs", nargs="?", type=count, default=5, help="epochs to train in all")
    parser.add_argument("save_every", nargs="?", type=count, default=1, help="epochs between saves")
    add_image_arguments(parser)
    parser.add_timeout()
    return parser


if __name__ == "__main__":
    main(arguments().parse())
