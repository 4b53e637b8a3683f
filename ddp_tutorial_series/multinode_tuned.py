"""Lesson 5: lesson 4 with the options that can make it faster, and a profiler to tell which do.

torchrun --standalone --nproc-per-node 2 multinode_tuned.py --accumulate 4 --profile
"""

from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

import task
from support import process
from support.best import Best
from support.cli import Parser, count, one_line_errors, positive, torchrun_layout
from support.collectives import gather
from support.data import Data, add_up, one_each
from support.devices import announce, local_device
from support.errors import UsageError
from support.profiling import profiled
from support.progress import Progress, scale_learning_rates, seed_from
from support.rendezvous import restart_safe_store
from support.resuming import Snapshots, load_optimizer, throwaway_step
from support.run_directory import RunDirectory
from support.step_log import StepLog
from support.stopping import StopVote
from support.writers import elect_writer

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
COMPRESSORS = {
    # DDP refuses a hook of this name on a CPU-only wheel, although gloo can add bf16.
    "bf16": lambda group, bucket: default_hooks.bf16_compress_hook(group, bucket),
    "fp16": default_hooks.fp16_compress_hook,
}


def ddp_setup(device: torch.device, timeout: timedelta) -> None:
    process.exit_with_launcher()
    process.set_backend_environment()
    process.tune_process_for_cpu(device)
    # The device comes first: a group that is made before it would put every process on device 0.
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)  # The index is the local rank.
    backend = dist.get_default_backend_for_device(device)
    # Not the default env://, whose store still lists the dead workers after a restart.
    store, rank, world_size = restart_safe_store(timeout, device.type)
    bound = None if device.type == "cpu" else device  # Or the backend guesses the group's device.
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
    rank, world_size = dist.get_rank(), dist.get_world_size()
    global_batch = global_batch_size(args)
    batches = data.shuffled_batches(global_batch, args.seed, progress.epoch, progress.samples)
    # Every rank has the same table of batches, and loads only its own columns.
    rows = [part for row in batches[:, rank::world_size] for part in row.tensor_split(args.accumulate)]
    loader = data.load(data.train, rows, device, args, progress.epoch)
    steps = profiled(zip(*[loader] * args.accumulate, strict=True), len(batches), device, args)
    log = StepLog(progress, len(batches), args.total_epochs, args)

    model.train()
    for micro_batches in steps:
        vote.begin_step()
        seed_from(device, args.seed, progress.step, rank)  # So there is no random state to save.
        scale_learning_rates(optimizer, task.schedule(args, progress.done(args.total_epochs, len(data.train))))
        optimizer.zero_grad()
        loss_sum = torch.zeros((), device=device)
        for part, (batch, size) in enumerate(micro_batches, start=1):
            # Only the last micro-batch needs an all-reduce. no_sync must cover the forward pass too.
            with model.no_sync() if part < args.accumulate else nullcontext():
                with autocast(device, args):
                    loss = one_each(task.losses(model, batch), size).sum(dtype=torch.float32)
                # DDP averages over ranks. This makes it the mean over samples, however they are shared.
                scaler.scale(loss * (world_size / global_batch)).backward()
            loss_sum += loss.detach()
        if args.clip:
            scaler.unscale_(optimizer)  # The limit is meant for the true gradients.
            nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        scaler.step(optimizer)  # Gradients are equal on all ranks, so all skip an overflow together.
        scaler.update()
        progress.advance(global_batch)
        log.add(loss_sum, optimizer, sum(size for _, size in micro_batches))

        stopping = vote.result()
        if stopping or (args.save_every_steps and progress.step % args.save_every_steps == 0):
            progress.add_loss(sum(gather(log.take_loss(), args.timeout)))
            save()
        if stopping:
            vote.leave(progress)

    progress.add_loss(sum(gather(log.take_loss(), args.timeout)))
    progress.trained = True


@torch.no_grad()
def evaluate(model: nn.Module, data: Data, device: torch.device, args: Namespace) -> dict[str, float]:
    """Score every held-out sample once."""
    for buffer in model.buffers():  # Such as batch-norm statistics: score with the ones that get saved.
        dist.broadcast(buffer, src=0)
    # Not DistributedSampler, which repeats samples to make the shards equal.
    samples = torch.arange(len(data.test))[dist.get_rank() :: dist.get_world_size()]
    loader = data.load(data.test, samples.split(args.batch_size), device, args)

    model.eval()
    seed_from(device, args.seed, dist.get_rank())
    totals = add_up(task.totals(model, batch) | {"test_count": size} for batch, size in loader)
    totals = add_up(gather(totals, args.timeout))  # Not all_reduce: a rank without samples has no tensors.
    seen = int(totals.pop("test_count"))
    return task.scores(totals, seen) | {"test_count": seen}


@one_line_errors
def main(args: Namespace) -> None:
    vote = StopVote()  # First: from here on, a signal means save and stop.
    # The local rank picks a device on this node. The global rank picks a share of the data.
    local_rank, local_world_size = torchrun_layout()
    device = local_device(args.device, local_rank, local_world_size)
    ddp_setup(device, timedelta(seconds=args.timeout))
    vote.join(args.timeout)
    announce(device, global_batch := global_batch_size(args))

    seed_from(device, args.seed)  # A random split or generated data is then the same on every rank.
    data = task.load_data(args)
    out = RunDirectory(args, data.facts, writer=elect_writer(args.out, args.timeout), resumes=True)
    snapshots = Snapshots(out, data.fingerprints(args.workers, args.timeout))
    snapshots.require_one_job()
    torch.manual_seed(args.seed)
    module = task.build_model(args, data.facts).to(device)
    device_ids, unused = None if device.type == "cpu" else [device.index], args.find_unused_parameters
    # The compiled wrapper shares the module's weights. Saving `module` keeps its prefix out of their names.
    forward = torch.compile(module) if args.compile else module
    model = DDP(forward, device_ids=device_ids, gradient_as_bucket_view=True, find_unused_parameters=unused)
    if args.compress:
        model.register_comm_hook(None, COMPRESSORS[args.compress])
    optimizer = task.build_optimizer(args, module)
    # Small gradients round to zero in fp16 unless the loss is scaled up. bf16 has the range of fp32.
    scaler = GradScaler(device.type, enabled=args.precision == "fp16")
    parts = dist.get_world_size() * args.accumulate
    # DDP's first step rounds differently from all the others.
    with throwaway_step(model), autocast(device, args):
        task.losses(model, data.first_batch(global_batch, parts, device, args)).sum().backward()
    best = Best(out, data.try_scoring(task, module, device, args))

    # To keep more state, such as an average of the weights, add a line here and a line in save().
    progress = Progress()
    if snapshot := snapshots.load_newest(into=module.state_dict()):
        module.load_state_dict(snapshot.pop("MODEL_STATE"))
        load_optimizer(optimizer, snapshot.pop("OPTIMIZER_STATE"))
        if snapshot.get("SCALER_STATE"):
            scaler.load_state_dict(snapshot["SCALER_STATE"])
        progress = snapshots.resume(snapshot, args.total_epochs, mid_epoch=True)
        best.resume(snapshot.get("BEST", {}), progress, module.state_dict())

    def save() -> None:
        snapshot = progress.state_dict()
        snapshot["MODEL_STATE"] = module.state_dict()
        snapshot["OPTIMIZER_STATE"] = optimizer.state_dict()
        snapshot["SCALER_STATE"] = scaler.state_dict()
        snapshot["BEST"] = best.state
        snapshots.save(snapshot)

    while progress.epochs_run < args.total_epochs and not best.out_of_patience(progress):
        save_is_due = progress.epoch % args.save_every == 0 or progress.epoch == args.total_epochs
        if not progress.trained:
            train(model, optimizer, scaler, data, progress, device, args, vote, save)
        if save_is_due:
            save()  # Before the evaluation, so that not even a kill in it costs any training.
            dist.barrier()  # Or an error on another rank could end the job in the middle of this save.
        with vote.at_rest(progress, save):
            # Shards differ in length, so use the bare module: DDP would wait for ranks that have finished.
            scores = evaluate(module, data, device, args)
        progress.finish_epoch(**scores)
        out.log_epoch(progress)
        if best.keep_if_better(progress, module.state_dict()) or save_is_due:
            save()
    save()  # After an early stop. It writes nothing if there is nothing new.
    out.save_checkpoint(module.state_dict())

    vote.close()
    dist.barrier()  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("total_epochs", nargs="?", type=count, default=5, help="epochs to train in all")
    parser.add_argument("save_every", nargs="?", type=count, default=1, help="epochs between saves")
    parser.add_argument("--find_unused_parameters", action="store_true", help="allow unused weights in a step")
    parser.add_argument("--save_every_steps", type=count, help="also save in mid-epoch, this often")
    parser.add_argument("--global_batch_size", type=count, help="samples a step in all; overrides --batch_size")
    parser.add_argument(
        "--precision", choices=PRECISIONS, default="fp32", help="number format of the forward pass"
    )
    parser.add_argument("--accumulate", type=count, default=1, help="micro-batches of --batch_size a step")
    parser.add_argument("--clip", type=positive, help="largest norm of the gradients")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--compress", choices=COMPRESSORS, help="send gradients at half the size")
    parser.add_argument("--profile", action="store_true", help="trace a few steps, and say where time goes")
    parser.per_node("compile", "profile")
    parser.may_change("save_every_steps", "global_batch_size", "precision", "accumulate", "clip", "compress")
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
