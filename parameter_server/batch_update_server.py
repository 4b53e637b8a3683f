"""Trainers compute gradients. A server owns the weights and the optimizer, and updates them.

    python batch_update_server.py --mode async
    torchrun --standalone --nproc-per-node 3 batch_update_server.py

Rank 0 is the server, whose code is in update_servers.py.
"""

from __future__ import annotations

import statistics
from argparse import Namespace
from datetime import timedelta

# First, so that it can say what to install where PyTorch has no RPC.
from support.rpc import (
    add_by_hand_arguments,
    launch,
    publish,
    reset_watchdog,
    role_device,
    rpc_options,
    watchdog,
    watching_peers,
)

# isort: split
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import rpc

from support.data import require_a_full_batch, shuffled_batches
from support.image_job import (
    add_image_arguments,
    as_scores,
    build_model,
    flatten,
    load_batch,
    score,
    unflatten,
)
from support.reporting import Progress, print_layout
from support.runtime import (
    Parser,
    UsageError,
    count,
    gather,
    one_line_errors,
    restart_safe_store,
    say,
    seed_from,
    set_up_process,
    whole,
)
from support.saving import RunDirectory, Snapshots, load_optimizer
from support.vision import ImageData, load_images
from update_servers import AsyncServer, SyncServer, exchange

SERVERS = {"sync": SyncServer, "async": AsyncServer}


def rpc_setup(device: torch.device, timeout: timedelta) -> None:
    set_up_process(device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    # Wherever the trainers compute, the workers send each other only CPU tensors.
    backend = dist.get_default_backend_for_device("cpu")
    store, rank, world_size = restart_safe_store(timeout, None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    name = "server" if rank == 0 else f"trainer{rank - 1}"
    rpc.init_rpc(
        name, rank=rank, world_size=world_size, rpc_backend_options=rpc_options(store, timeout)
    )


def train(model: nn.Module, data: ImageData, epoch: int, args: Namespace) -> None:
    """Compute a gradient for each batch that the server hands out."""
    trainer = dist.get_rank() - 1
    trainers = dist.get_world_size() - 1
    parameters = list(model.parameters())
    buffers = list(model.buffers())
    device = parameters[0].device
    batches = shuffled_batches(len(data.train), args.batch_size * trainers, args.seed, epoch)

    model.train()
    weights, batch = rpc.rpc_sync("server", exchange, args=(trainer, None, 0.0))
    while batch is not None:
        unflatten(weights, into=parameters + buffers)
        step, part = divmod(batch, trainers)
        samples = batches[step, part::trainers]
        images, labels = load_batch(data.train, samples, device, args.seed, epoch)
        seed_from(device, args.seed, epoch, batch)
        loss = F.cross_entropy(model(images), labels)
        gradient = flatten([*torch.autograd.grad(loss, parameters), *buffers])
        weights, batch = rpc.rpc_sync("server", exchange, args=(trainer, gradient, loss.item()))
        reset_watchdog()
    unflatten(weights, into=parameters + buffers)


def run_trainer(
    model: nn.Module,
    data: ImageData,
    results: RunDirectory,
    everyone: dist.ProcessGroup,
    args: Namespace,
) -> None:
    snapshots = Snapshots(results, data.fingerprints(args))
    snapshot = snapshots.load_newest()
    resumed = snapshots.resume(snapshot, args.epochs) if snapshot else Progress()
    held_out = torch.arange(len(data.test))[dist.get_rank() - 1 :: dist.get_world_size() - 1]
    weights = [*model.parameters(), *model.buffers()]
    for epoch in range(resumed.epoch, args.epochs + 1):
        lacks_only_evaluation = epoch == resumed.epoch and resumed.trained
        if not lacks_only_evaluation:
            dist.barrier(everyone)  # The server is ready.
            # A trainer that is stuck in a loop still sends heartbeats, so its peers cannot tell.
            with watchdog(args.timeout):
                train(model, data, epoch, args)
            dist.barrier(everyone)
        newest = flatten(weights)
        dist.broadcast(newest, src=0, group=everyone)
        unflatten(newest, into=weights)
        with watchdog(args.timeout):
            totals = score(model.eval(), data, held_out, args, reset_watchdog)
        dist.all_reduce(totals, group=everyone)


def run_server(
    model: nn.Module,
    data: ImageData,
    results: RunDirectory,
    everyone: dist.ProcessGroup,
    args: Namespace,
) -> None:
    server = SERVERS[args.mode](model, dist.get_world_size() - 1, len(data.train), args)
    snapshots = Snapshots(results, data.fingerprints(args))
    snapshot = snapshots.load_newest(like=model.state_dict())
    if snapshot:
        model.load_state_dict(snapshot.pop("MODEL_STATE"))
        load_optimizer(server.optimizer, snapshot.pop("OPTIMIZER_STATE"))
        server.progress = snapshots.resume(snapshot, args.epochs)
        server.staleness = snapshot.get("STALENESS", [])
    publish(server)

    def save() -> None:
        state = server.progress.state_dict()
        state["MODEL_STATE"] = model.state_dict()
        state["OPTIMIZER_STATE"] = server.optimizer.state_dict()
        state["STALENESS"] = server.staleness
        snapshots.save(state)

    while server.progress.epochs_run < args.epochs:
        if not server.progress.trained:
            server.start_epoch()
            dist.barrier(everyone)
            # Between these two, RPC threads serve the trainers for an epoch.
            dist.barrier(everyone)
            server.progress.trained = True
            save()  # So that a failed evaluation costs no training.
        dist.broadcast(flatten(server.weights), src=0, group=everyone)  # The trainers score these.
        totals = torch.zeros(3, dtype=torch.float64)
        dist.all_reduce(totals, group=everyone)
        staleness = {
            "max_staleness": max(server.staleness),
            "mean_staleness": statistics.fmean(server.staleness),
        }
        server.progress.finish_epoch(**as_scores(totals), **staleness)
        results.log_epoch(server.progress, unprinted=staleness)
        if args.mode == "async":
            say("  staleness: mean {mean_staleness:.2f}, most {max_staleness}".format(**staleness))
        server.staleness = []
        save()
    results.save_checkpoint(model.state_dict())


@one_line_errors
def main(args: Namespace) -> None:
    rank, world_size = launch(args, args.world_size)
    if world_size < 2:
        raise UsageError("one process cannot be both the server and a trainer. Start 2 or more.")
    device = role_device(args.device, ranks=range(1, world_size))
    rpc_setup(device, timedelta(seconds=args.timeout))
    first_trainers_device = gather(device, args.timeout)[1]
    batches_per_update = world_size - 1 if args.mode == "sync" else 1
    print_layout(first_trainers_device, args.batch_size * batches_per_update)

    with watching_peers(args.timeout) as everyone:
        data = load_images(args)
        require_a_full_batch(len(data.train), args.batch_size * (world_size - 1))
        results = RunDirectory(args, data.facts, writer=rank == 0, resumes=True)
        torch.manual_seed(args.seed)
        model = build_model(args, data.shape, data.classes).to(device)
        if rank == 0:
            run_server(model, data, results, everyone, args)
        else:
            run_trainer(model, data, results, everyone, args)
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("--epochs", type=count, default=3, help="epochs to train in all")
    parser.add_argument(
        "--mode", choices=SERVERS, default="sync", help="average gradients, or apply each"
    )
    parser.add_argument(
        "--max_staleness", type=whole, default=4, help="async: most updates a gradient may miss"
    )
    add_image_arguments(parser)
    add_by_hand_arguments(parser)
    parser.add_timeout()
    parser.add_resuming()
    parser.may_change("epochs", "mode", "max_staleness")
    return parser


if __name__ == "__main__":
    main(arguments().parse())
