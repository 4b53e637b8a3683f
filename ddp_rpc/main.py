"""Classify the rows of a table with an embedding table on parameter servers, under a DDP head.

    python main.py
    torchrun --standalone --nproc-per-node 3 main.py

The last --servers ranks are the servers. The others are trainers.
"""

from __future__ import annotations

import os
from argparse import Namespace
from datetime import timedelta

from support import rpc_status  # noqa: F401 (first, to say what to install where PyTorch has no RPC)

# isort: split
import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
import torch.distributed.nn as dist_nn
import torch.distributed.optim as dist_optim
import torch.nn.functional as F
from torch.distributed import rpc
from torch.nn.parallel import DistributedDataParallel as DDP

from features import UNSEEN, Split
from hybrid_model import HybridModel, build_head, build_table, shard_rows
from node_data import load_once_a_node
from recipe import OPTIMIZERS, add_arguments
from support import process
from support.cli import Parser, count
from support.errors import UsageError, one_line_errors
from support.heartbeat import watching_peers
from support.limits import require_memory
from support.parts import Part, StandIn, collect_state, own_module
from support.printing import Percent, say
from support.progress import Progress, seed_from
from support.rendezvous import restart_safe_store
from support.resuming import Snapshots, throwaway_step
from support.rpc_job import publish, published, role_device, rpc_options
from support.rpc_launch import launch
from support.run_directory import RunDirectory
from support.shuffle import shuffled_batches
from support.step_log import StepLog
from support.watchdog import feed_watchdog, watchdog


def rpc_setup(name: str, device: torch.device, timeout: timedelta) -> None:
    process.exit_with_launcher()
    process.set_backend_environment()
    process.tune_process_for_cpu(device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    # The servers keep the table in main memory, so the group of everyone is a CPU group.
    backend = dist.get_default_backend_for_device("cpu")
    store, rank, world_size = restart_safe_store(timeout, device.type if name.startswith("trainer") else None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    rpc.init_rpc(name, rank=rank, world_size=world_size, rpc_backend_options=rpc_options(store, timeout))


def train(
    model: HybridModel,
    optimizer: dist_optim.DistributedOptimizer,
    data: Split,
    progress: Progress,
    trainers: dist.ProcessGroup,
    args: Namespace,
) -> None:
    """Train for one epoch."""
    device, global_batch = next(model.parameters()).device, args.batch_size * trainers.size()
    batches = shuffled_batches(len(data), global_batch, args.seed, progress.epoch)
    seed_from(device, args.seed, progress.epoch, trainers.rank())
    log = StepLog(progress, len(batches), args.epochs, args)

    model.train()
    for samples in batches[:, trainers.rank() :: trainers.size()]:
        ids, offsets, labels = data.batch(samples)
        with dist_autograd.context() as context:
            loss = F.cross_entropy(model(ids, offsets), labels.to(device))
            # One backward pass: DDP averages the head's gradients, and the table's go to the servers.
            dist_autograd.backward(context, [loss])
            optimizer.step(context)
        # A server updates once all trainers have stepped. Waiting for this sum puts the next look-up after it.
        total = loss.detach() * len(labels)
        dist.all_reduce(total, group=trainers)
        progress.advance(global_batch)
        log.add(total.item(), published().optimizer, global_batch)
    progress.add_loss(log.take_loss())
    progress.trained = True


@torch.no_grad()
def evaluate(model: HybridModel, data: Split, trainers: dist.ProcessGroup) -> dict[str, float]:
    """Score every held-out row once. A label that training never saw is wrong, and adds no loss."""
    device = next(model.parameters()).device
    loss_sum, counts = torch.zeros((), device=device), torch.zeros(2, dtype=torch.int64, device=device)
    model.eval()
    for samples in torch.arange(len(data))[trainers.rank() :: trainers.size()].split(256):
        if len(samples):
            ids, offsets, labels = data.batch(samples)
            logits, labels = model(ids, offsets), labels.to(device)
            loss_sum += F.cross_entropy(logits, labels, ignore_index=UNSEEN, reduction="sum")
            counts[0] += (logits.argmax(dim=1) == labels).sum()
            counts[1] += len(labels)
            feed_watchdog()
    dist.all_reduce(loss_sum, group=trainers)
    dist.all_reduce(counts, group=trainers)
    correct, seen = counts.tolist()
    return {"test_loss": loss_sum.item() / seen, "test_accuracy": Percent(correct / seen), "test_count": seen}


def build_part(trainers: int, device: torch.device, results: RunDirectory, args: Namespace) -> Progress:
    """A trainer builds the head and a server its shard. Each takes its share of any snapshot."""
    if dist.get_rank() < trainers:
        name, rows, senders = "head", slice(None), 1  # DDP has averaged the gradients already.
        module = build_head(len(results.facts["classes"]), args).to(device)
    else:
        rows = shard_rows(args.table_rows, args.servers)[dist.get_rank() - trainers]
        name, senders = "table", trainers
        module = build_table(rows.stop - rows.start, args)
    part = Part(name, module, OPTIMIZERS[args.optimizer](module.parameters(), lr=args.lr), senders)
    publish(part)
    snapshots = Snapshots(results)
    snapshots.require_one_job()
    if snapshot := snapshots.load_part((part.prefix, rows), into=part.state()):
        part.load(snapshot)
        return snapshots.resume(snapshot, args.epochs)
    return Progress()


def run_trainer(
    splits: list[Split], results: RunDirectory, progress: Progress, trainers: dist.ProcessGroup, args: Namespace
) -> None:
    head, servers = own_module(), [f"server{i}" for i in range(args.servers)]
    device = next(head.parameters()).device
    say(
        f"device {device} | backend {dist.get_backend(trainers)} | world size {dist.get_world_size()} "
        f"| global batch {args.batch_size * trainers.size()}\n{results.facts['data']}"
    )
    # own_module returns the shard that the server has built, so all trainers get the same one.
    shards = [dist_nn.RemoteModule(f"{server}/cpu", own_module) for server in servers]  # type: ignore[arg-type]
    ddp_head = DDP(head, device_ids=None if device.type == "cpu" else [device.index], process_group=trainers)
    with throwaway_step(ddp_head):
        ddp_head(torch.zeros(1, args.embedding_dim, device=device)).sum().backward()
    model = HybridModel(shards, args.table_rows, ddp_head)
    parameters = [rref for shard in shards for rref in shard.remote_parameters()]
    parameters += [rpc.RRef(parameter) for parameter in head.parameters()]
    optimizer = dist_optim.DistributedOptimizer(StandIn, parameters, trainer=trainers.rank())
    snapshots = Snapshots(results)

    def save() -> None:
        if results.writer:  # The others cannot change the table meanwhile: a step needs every trainer.
            weights, states = collect_state(["trainer0", *servers])
            snapshots.save(progress.state_dict() | {"MODEL_STATE": weights, "OPTIMIZER_STATE": states})

    while progress.epochs_run < args.epochs:
        if not progress.trained:
            train(model, optimizer, splits[0], progress, trainers, args)
            save()  # So that a failed evaluation costs no training.
            dist.barrier(trainers)  # Or an error on another rank could end the job in the middle of this save.
        # The bare head, because the trainers' shares of the held-out rows differ in length.
        progress.finish_epoch(**evaluate(HybridModel(shards, args.table_rows, head), splits[1], trainers))
        results.log_epoch(progress)
        save()
    if results.writer:
        results.save_checkpoint(collect_state(["trainer0", *servers], weights_only=True)[0])


@one_line_errors
def main(args: Namespace) -> None:
    if os.environ.get("RANK", "0") == "0":  # It gathers the table for a snapshot.
        table_bytes = 4 * args.table_rows * args.embedding_dim * (2 if args.optimizer == "adagrad" else 1)
        require_memory(table_bytes, "the table", "Lower --table_rows or --embedding_dim.")
    rank, world_size = launch(args, args.trainers + args.servers)
    args.trainers = world_size - args.servers
    if args.trainers < 1:
        raise UsageError(f"{world_size} processes leave no trainer beside {args.servers} servers. Start more.")
    is_trainer, timeout = rank < args.trainers, timedelta(seconds=args.timeout)
    device = role_device(args.device, ranks=range(args.trainers))
    rpc_setup(f"trainer{rank}" if is_trainer else f"server{rank - args.trainers}", device, timeout)
    # Every rank must call new_group, members or not.
    backend, bound = dist.get_default_backend_for_device(device), None if device.type == "cpu" else device
    trainers = dist.new_group(list(range(args.trainers)), timeout, backend, device_id=bound)
    torch.sparse.check_sparse_tensor_invariants.disable()  # As by default. Saying so avoids a warning.

    with watching_peers(args.timeout) as everyone:
        splits, facts = load_once_a_node(args, is_trainer)
        results = RunDirectory(args, facts, writer=rank == 0, resumes=True)
        progress = build_part(args.trainers, device, results, args)
        dist.barrier(everyone)
        if isinstance(trainers, dist.ProcessGroup):  # Only its members got a real group.
            with watchdog(args.timeout):  # The heartbeat of a trainer that loops for ever goes on.
                run_trainer(splits, results, progress, trainers, args)
        # A server has no loop. Its RPC threads answer calls until the trainers have finished.
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    add_arguments(parser)
    parser.add_argument("--servers", type=count, default=1, help="processes that share the table")
    parser.add_argument("--trainers", type=count, default=2, help="trainers to start, without torchrun")
    parser.may_change("servers", "trainers")
    return parser


if __name__ == "__main__":
    main(arguments().parse())
