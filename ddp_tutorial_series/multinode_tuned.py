"""Lesson 5: lesson 4 with the options that can make it faster, and a profiler to tell which do.

torchrun --standalone --nproc-per-node 2 multinode_tuned.py --accumulate 4 --profile
"""

from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.amp import GradScaler
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from support.cli import Parser, count, positive
from support.console import announce, show_progress
from support.devices import local_device
from support.errors import UsageError, one_line_errors
from support.image_data import ImageData
from support.images import add_image_arguments, load_data
from support.job import join_job, torchrun_layout
from support.loading import load_batches
from support.memory import keep_freed_memory
from support.models import build_model, build_optimizer, set_learning_rate
from support.profiling import profiled
from support.progress import Progress
from support.repeatable import seed_from, settle_buckets
from support.results import Results
from support.shuffle import shuffled_batches
from support.signals import StopVote
from support.snapshots import newest_snapshot, resume, save_snapshot
from support.writers import elect_writer

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
COMPRESSORS = {"bf16": default_hooks.bf16_compress_hook, "fp16": default_hooks.fp16_compress_hook}


def ddp_setup(device: torch.device, timeout: timedelta) -> None:
    # The device comes first: a group that is made before it would put every process on device 0.
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)  # The index is the local rank.
    backend = dist.get_default_backend_for_device(device)
    # Not the default env://, whose store still lists the dead workers after a restart.
    store, rank, world_size = join_job(timeout, device.type)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)


def global_batch_size(args: Namespace) -> int:
    parts = dist.get_world_size() * args.accumulate
    size = args.global_batch_size or args.batch_size * parts
    if size < parts:
        raise UsageError(f"--global_batch_size {size} cannot fill {parts} micro-batches. Raise it.")
    return size


def autocast(device: torch.device, args: Namespace) -> torch.autocast:
    return torch.autocast(device.type, PRECISIONS[args.precision], enabled=args.precision != "fp32")


def train(
    model: DDP,
    optimizer: Optimizer,
    scaler: GradScaler,
    data: ImageData,
    progress: Progress,
    device: torch.device,
    args: Namespace,
    vote: StopVote,
    save: Callable[[], None],
) -> None:
    """Train for what is left of the current epoch."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    global_batch = global_batch_size(args)
    batches = shuffled_batches(len(data.train), global_batch, args.seed, progress.epoch, progress.samples)
    # Every rank has the same table of batches, and loads only its own columns.
    loader = load_batches(data.train, batches[:, rank::world_size], device, args, progress.epoch)
    loader = profiled(loader, len(batches), device, args)
    # Summed on the device: reading a loss with .item() would make every step wait for it.
    # In float64, the total does not depend on where snapshots divided the epoch.
    loss_sum = torch.zeros((), dtype=torch.float64, device=device)

    def collect_loss() -> None:
        dist.all_reduce(loss_sum)
        progress.add_loss(loss_sum.item())
        loss_sum.zero_()

    model.train()
    for images, labels in show_progress(loader, len(batches), progress.epoch):
        vote.cast()
        seed_from(device, args.seed, progress.step, rank)
        epochs_done = progress.epochs_run + progress.samples / len(data.train)
        set_learning_rate(optimizer, args, epochs_done / args.total_epochs)
        optimizer.zero_grad()
        parts = zip(images.tensor_split(args.accumulate), labels.tensor_split(args.accumulate), strict=True)
        for part, (inputs, targets) in enumerate(parts, start=1):
            # Only the last micro-batch needs an all-reduce. no_sync must cover the forward pass too.
            with model.no_sync() if part < args.accumulate else nullcontext():
                with autocast(device, args):
                    loss = F.cross_entropy(model(inputs), targets, reduction="sum")
                # DDP averages over ranks. This makes it the mean over samples, however they are shared.
                scaler.scale(loss * (world_size / global_batch)).backward()
            loss_sum.add_(loss.detach())
        if args.clip:
            scaler.unscale_(optimizer)  # The limit is meant for the true gradients.
            nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        scaler.step(optimizer)  # Gradients are equal on all ranks, so all skip an overflow together.
        scaler.update()
        progress.advance(global_batch)

        stopping = vote.result()
        if stopping or (args.save_every_steps and progress.step % args.save_every_steps == 0):
            collect_loss()
            save()
        if stopping:
            vote.leave(progress)

    collect_loss()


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
    # The local rank picks a device on this node. The global rank picks a share of the data.
    local_rank, local_world_size = torchrun_layout()
    device = local_device(args.device, local_rank, local_world_size)
    ddp_setup(device, timedelta(seconds=args.timeout))
    announce(device, global_batch_size(args))

    data = load_data(args)
    keep_freed_memory()
    results = Results(args, data.facts, writer=elect_writer(args.out, args.timeout), resumes=True)
    torch.manual_seed(args.seed)
    module = build_model(args, data.shape, data.classes).to(device)
    device_ids = None if device.type == "cpu" else [device.index]
    # The compiled wrapper shares the module's weights. Saving `module` keeps its prefix out of their names.
    forward = torch.compile(module) if args.compile else module
    model = DDP(forward, device_ids=device_ids, gradient_as_bucket_view=True)
    if args.compress:
        model.register_comm_hook(None, COMPRESSORS[args.compress])
    optimizer = build_optimizer(args, module.parameters())
    # Small gradients round to zero in fp16 unless the loss is scaled up. bf16 has the range of fp32.
    scaler = GradScaler(device.type, enabled=args.precision == "fp16")
    micro_batch = global_batch_size(args) // (dist.get_world_size() * args.accumulate)
    with autocast(device, args):
        settle_buckets(model, data.blank_batch(micro_batch, device))

    progress = Progress()
    if snapshot := newest_snapshot(results, like=module.state_dict()):
        module.load_state_dict(snapshot.pop("MODEL_STATE"))
        optimizer.load_state_dict(snapshot.pop("OPTIMIZER_STATE"))
        if snapshot.get("SCALER_STATE"):
            scaler.load_state_dict(snapshot["SCALER_STATE"])
        progress = resume(results, snapshot, args.total_epochs, mid_epoch=True)

    def save() -> None:
        states = module.state_dict(), optimizer.state_dict()
        save_snapshot(results, progress, *states, SCALER_STATE=scaler.state_dict())

    vote = StopVote(args.timeout)
    while progress.epochs_run < args.total_epochs:
        train(model, optimizer, scaler, data, progress, device, args, vote, save)
        # Shards differ in length, so use the bare module: DDP would wait for ranks that have finished.
        results.record(progress, evaluate(module, data, device, args))
        if progress.epochs_run % args.save_every == 0 or progress.epochs_run == args.total_epochs:
            save()
    results.save_checkpoint(module.state_dict())

    dist.barrier(device_ids=device_ids)  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("total_epochs", nargs="?", type=count, default=5, help="epochs to train in all")
    parser.add_argument("save_every", nargs="?", type=count, default=1, help="epochs between saves")
    parser.add_argument("--save_every_steps", type=count, help="also save in mid-epoch, this often")
    parser.add_argument("--global_batch_size", type=count, help="samples a step in all; overrides --batch_size")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="of the forward pass")
    parser.add_argument("--accumulate", type=count, default=1, help="micro-batches of --batch_size a step")
    parser.add_argument("--clip", type=positive, help="largest norm of the gradients")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--compress", choices=COMPRESSORS, help="send gradients at half the size")
    parser.add_argument("--profile", action="store_true", help="trace a few steps, and say where time goes")
    add_image_arguments(parser)
    parser.add_timeout()
    return parser


if __name__ == "__main__":
    main(arguments().parse())
