"""Classify the rows of a table with an embedding table on parameter servers, under a DDP head.

    python main.py
    torchrun --standalone --nproc-per-node 3 main.py

The last --servers ranks are the servers. The others are trainers.
"""

from __future__ import annotations

from argparse import Namespace
from datetime import timedelta

# First, so that it can say what to install where PyTorch has no RPC.
from support.rpc import (
    OptimizerProxy,
    Part,
    collect_state,
    launch,
    own_module,
    publish,
    published,
    reset_watchdog,
    role_device,
    rpc_options,
    watchdog,
    watching_peers,
)

# isort: split
import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
import torch.distributed.nn as dist_nn
import torch.distributed.optim as dist_optim
import torch.nn.functional as F
from torch.distributed import rpc
from torch.nn.parallel import DistributedDataParallel as DDP

from features import Split
from hybrid_model import HybridModel, build_head, build_table, shard_rows
from node_data import load_once_a_node
from recipe import OPTIMIZERS, add_arguments
from scores import Totals
from support.data import shuffled_batches
from support.reporting import Progress, StepLog
from support.runtime import (
    Parser,
    UsageError,
    count,
    one_line_errors,
    restart_safe_store,
    say,
    seed_from,
    set_up_process,
)
from support.saving import RunDirectory, Snapshots, warming_up
from support.shards import load_shard


def rpc_setup(name: str, device: torch.device, timeout: timedelta) -> None:
    set_up_process(device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    # The servers keep the table in main memory, so the group of everyone is a CPU group.
    backend = dist.get_default_backend_for_device("cpu")
    trainer_device = device.type if name.startswith("trainer") else None
    store, rank, world_size = restart_safe_store(timeout, trainer_device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    rpc.init_rpc(
        name, rank=rank, world_size=world_size, rpc_backend_options=rpc_options(store, timeout)
    )


def train(
    model: HybridModel,
    optimizer: dist_optim.DistributedOptimizer,
    data: Split,
    progress: Progress,
    trainers: dist.ProcessGroup,
    args: Namespace,
) -> None:
    """Train for one epoch."""
    device = next(model.parameters()).device
    global_batch = args.batch_size * trainers.size()
    batches = shuffled_batches(len(data), global_batch, args.seed, progress.epoch)
    seed_from(device, args.seed, progress.epoch, trainers.rank())
    log = StepLog(progress, len(batches), args.epochs, args)

    model.train()
    for samples in batches[:, trainers.rank() :: trainers.size()]:
        ids, offsets, labels = data.batch(samples)
        with dist_autograd.context() as context:
            loss = F.cross_entropy(model(ids, offsets), labels.to(device))
            # DDP averages the head's gradients, and the table's go to the servers.
            dist_autograd.backward(context, [loss])
            optimizer.step(context)
        # A server updates its shard once every trainer has stepped. This all-reduce is also a
        # barrier, so no trainer starts its next look-up before that update.
        total = loss.detach() * len(labels)
        dist.all_reduce(total, group=trainers)
        progress.advance(global_batch)
        log.add(total.item(), published().optimizer, global_batch)
        reset_watchdog()
    progress.add_loss(log.take_loss())
    progress.trained = True


@torch.no_grad()
def evaluate(model: HybridModel, data: Split, trainers: dist.ProcessGroup) -> dict[str, float]:
    """Score every held-out row once."""
    totals = Totals()
    model.eval()
    own_samples = torch.arange(len(data))[trainers.rank() :: trainers.size()]
    for samples in own_samples.split(256):
        if len(samples):
            ids, offsets, labels = data.batch(samples)
            totals.add(model(ids, offsets), labels)
            reset_watchdog()
    return totals.scores(trainers)


def build_part(
    trainers: int, device: torch.device, snapshots: Snapshots, args: Namespace
) -> Progress:
    """A trainer builds the head and a server its shard. Each takes its share of any snapshot."""
    if dist.get_rank() < trainers:
        name = "head"
        rows = slice(None)
        senders = 1  # DDP has averaged the gradients already.
        module = build_head(len(snapshots.out.facts["classes"]), args).to(device)
    else:
        rows = shard_rows(args.table_rows, args.servers)[dist.get_rank() - trainers]
        name = "table"
        senders = trainers
        module = build_table(rows.stop - rows.start, args)
    optimizer = OPTIMIZERS[args.optimizer](module.parameters(), lr=args.lr)
    part = Part(name, module, optimizer, senders)
    publish(part)
    if snapshot := load_shard(snapshots, part.state(), rows):
        part.load(snapshot)
        return snapshots.resume(snapshot, args.epochs)
    return Progress()


def run_trainer(
    splits: list[Split],
    snapshots: Snapshots,
    progress: Progress,
    trainers: dist.ProcessGroup,
    args: Namespace,
) -> None:
    results = snapshots.out
    head = own_module()
    servers = [f"server{i}" for i in range(args.servers)]
    device = next(head.parameters()).device
    train_data, test_data = splits
    say(
        f"device {device} | backend {dist.get_backend(trainers)} | world size "
        f"{dist.get_world_size()} | global batch "
        f"{args.batch_size * trainers.size()}\n{results.facts['data']}"
    )
    # own_module returns the shard that the server has built, so all trainers get the same one.
    shards = [dist_nn.RemoteModule(f"{server}/cpu", own_module) for server in servers]  # type: ignore[arg-type]
    ddp_head = DDP(head, process_group=trainers)
    with warming_up(ddp_head):
        ddp_head(torch.zeros(1, args.embedding_dim, device=device)).sum().backward()
    model = HybridModel(shards, args.table_rows, ddp_head)
    parameters = [rref for shard in shards for rref in shard.remote_parameters()]
    parameters += [rpc.RRef(parameter) for parameter in head.parameters()]
    optimizer = dist_optim.DistributedOptimizer(OptimizerProxy, parameters, trainer=trainers.rank())

    def save() -> None:
        # The others cannot change the table meanwhile: a step needs every trainer.
        if results.writer:
            weights, states = collect_state(["trainer0", *servers])
            snapshots.save(
                progress.state_dict() | {"MODEL_STATE": weights, "OPTIMIZER_STATE": states}
            )

    while progress.epochs_run < args.epochs:
        if not progress.trained:
            train(model, optimizer, train_data, progress, trainers, args)
            save()  # So that a failed evaluation costs no training.
            dist.barrier(trainers)  # Otherwise another rank's error could end the job mid-save.
        # The bare head, because the trainers' shards of the held-out rows differ in length.
        bare_model = HybridModel(shards, args.table_rows, head)
        scores = evaluate(bare_model, test_data, trainers)
        progress.finish_epoch(**scores)
        results.log_epoch(progress)
        save()
    if results.writer:
        weights, _ = collect_state(["trainer0", *servers])
        results.save_checkpoint(weights)


@one_line_errors
def main(args: Namespace) -> None:
    rank, world_size = launch(args, args.trainers + args.servers)
    args.trainers = world_size - args.servers
    if args.trainers < 1:
        raise UsageError(
            f"{world_size} processes leave no trainer beside {args.servers} servers. Start more."
        )
    is_trainer = rank < args.trainers
    timeout = timedelta(seconds=args.timeout)
    device = role_device(args.device, ranks=range(args.trainers))
    name = f"trainer{rank}" if is_trainer else f"server{rank - args.trainers}"
    rpc_setup(name, device, timeout)
    # Every rank must call new_group, members or not.
    backend = dist.get_default_backend_for_device(device)
    bound = None if device.type == "cpu" else device
    trainers = dist.new_group(list(range(args.trainers)), timeout, backend, device_id=bound)
    # These checks are off by default, but PyTorch warns unless they are turned off explicitly.
    torch.sparse.check_sparse_tensor_invariants.disable()

    with watching_peers(args.timeout) as everyone:
        splits, facts = load_once_a_node(args, is_trainer)
        results = RunDirectory(args, facts, writer=rank == 0, resumes=True)
        snapshots = Snapshots(results, {})
        progress = build_part(args.trainers, device, snapshots, args)
        dist.barrier(everyone)
        if isinstance(trainers, dist.ProcessGroup):  # Only its members got a real group.
            # A trainer that is stuck in a loop still sends heartbeats, so its peers cannot tell.
            with watchdog(args.timeout):
                run_trainer(splits, snapshots, progress, trainers, args)
        # A server has no loop. Its RPC threads answer calls until the trainers have finished.
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    add_arguments(parser)
    parser.add_argument("--servers", type=count, default=1, help="processes that share the table")
    parser.add_argument(
        "--trainers", type=count, default=2, help="trainers to start, without torchrun"
    )
    parser.may_change("servers", "trainers")
    return parser


if __name__ == "__main__":
    main(arguments().parse())
