"""Time DDP with dense gradients all-reduced, and sparse ones averaged by a parameter server.

    python sparse_rpc_benchmark.py
    torchrun --standalone --nproc-per-node 3 sparse_rpc_benchmark.py --table_rows 1000000

The first --servers ranks are the servers. The others run each --trainer, in turns, on the same
batches.
"""

from argparse import Namespace
from datetime import timedelta
from pathlib import Path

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
from torch.distributed import rpc

from sparse_rpc.device_maps import device_maps, server_device
from sparse_rpc.metrics import Metrics
from sparse_rpc.report import Findings, findings, report, require_own_report
from sparse_rpc.servers import SERVERS
from sparse_rpc.trainers import TRAINERS
from sparse_rpc.workload import make_batch
from support.runtime import (
    Parser,
    UsageError,
    count,
    gather,
    non_negative,
    one_line_errors,
    positive,
    restart_safe_store,
    set_up_process,
    whole,
)
from support.saving import RunDirectory, require_same

STEPS_A_TURN = 10
LOCAL_SETTINGS = ("out", "device", "rank", "world_size", "master_addr", "master_port", "timeout")


def rpc_setup(name: str, device: torch.device, timeout: timedelta, args: Namespace) -> None:
    set_up_process(device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    # Servers may have no accelerator, so the group of everyone is a CPU group.
    backend = dist.get_default_backend_for_device("cpu")
    trainer_device = device.type if name.startswith("trainer") else None
    store, rank, world_size = restart_safe_store(timeout, trainer_device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    maps = device_maps(store, rank, args.servers, device) if args.device_rpc else None
    options = rpc_options(store, timeout, device_maps=maps)
    rpc.init_rpc(name, rank=rank, world_size=world_size, rpc_backend_options=options)


def run_trainer(group: dist.ProcessGroup, device: torch.device, args: Namespace) -> Findings:
    backend = dist.get_backend(group)
    names = args.trainer or [name for name in TRAINERS if name != "ddp_sparse" or backend == "gloo"]
    if "ddp_sparse" in names and backend != "gloo":
        raise UsageError(
            f"{backend} cannot all-reduce sparse gradients. Leave out --trainer ddp_sparse."
        )
    if group.rank() == 0:
        print(
            f"device {device} | backend {backend} | {group.size()} trainers | {args.servers} "
            "servers",
            flush=True,
        )

    trainers = {name: TRAINERS[name](group, device, args) for name in names}
    steps = range(args.warm_up + args.steps)
    # In turns, so that a change in the machine's speed affects all alike.
    with watchdog(args.timeout):
        for start in steps[::STEPS_A_TURN]:
            batches = [
                make_batch(args, group.rank(), step) for step in steps[start : start + STEPS_A_TURN]
            ]
            for trainer in trainers.values():
                for batch in batches:
                    trainer.train_step(batch)
                    reset_watchdog()
    return findings(trainers)


@one_line_errors
def main(args: Namespace) -> None:
    rank, world_size = launch(args, args.world_size)
    trainer_ranks = range(args.servers, world_size)
    timeout = timedelta(seconds=args.timeout)
    if not trainer_ranks:
        raise UsageError(
            f"{world_size} processes leave no trainer beside {args.servers} servers. Start more."
        )
    is_server = rank < args.servers
    device = role_device(args.device, trainer_ranks)
    if args.device_rpc:
        # With a named type, too few devices is an error. `auto` would fall back to the CPU.
        shared = server_device(args.device)
        device = shared if is_server else role_device(shared.type, trainer_ranks)
    name = f"server{rank}" if is_server else f"trainer{rank - args.servers}"
    rpc_setup(name, device, timeout, args)
    # Every rank must call new_group, members or not. Unless it is told, NCCL takes the local rank
    # for the device, and here the servers come first.
    backend = dist.get_default_backend_for_device(device)
    bound = None if device.type == "cpu" else device
    group = dist.new_group(list(trainer_ranks), timeout, backend, device_id=bound)
    # These checks are off by default, but PyTorch warns unless they are turned off explicitly.
    torch.sparse.check_sparse_tensor_invariants.disable()

    with watching_peers(args.timeout) as everyone:
        results = RunDirectory(args, {}, writer=rank == 0, results=())
        if results.writer:
            require_own_report(args.out)
        metrics = Metrics(args.warm_up)
        if is_server:
            publish(SERVERS[args.server](len(trainer_ranks), device, metrics))
        settings = {k: v for k, v in results.settings.items() if k not in LOCAL_SETTINGS}
        require_same(settings, args.timeout)
        found = (
            run_trainer(group, device, args) if isinstance(group, dist.ProcessGroup) else metrics
        )
        dist.barrier(everyone)  # Until the trainers get here, the servers' RPC threads answer them.
        everything = gather(found, args.timeout)
        if rank == 0:
            report(everything[: args.servers], everything[args.servers :], results.settings, args)
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument(
        "--trainer",
        nargs="+",
        choices=TRAINERS,
        help="kinds to run (default: all that the backend can)",
    )
    parser.add_argument(
        "--server", choices=SERVERS, default="average", help="how gradients are combined"
    )
    parser.add_argument("--servers", type=count, default=1, help="processes that share the rows")
    parser.add_argument(
        "--device_rpc", action="store_true", help="send CUDA tensors through RPC as they are"
    )
    parser.add_argument("--steps", type=count, default=100, help="steps to measure")
    parser.add_argument("--warm_up", type=whole, default=10, help="steps to run before measuring")
    parser.add_argument("--tables", type=count, default=1, help="embedding tables")
    parser.add_argument("--table_rows", type=count, default=100_000, help="rows of a table")
    parser.add_argument("--embedding_dim", type=count, default=32, help="numbers in a row")
    parser.add_argument("--hidden_size", type=count, default=64, help="width of the dense layers")
    parser.add_argument("--batch_size", type=count, default=256, help="samples for each trainer")
    parser.add_argument("--ids", type=count, default=20, help="ids in a sample, for each table")
    parser.add_argument(
        "--skew", type=non_negative, default=1.1, help="Zipf exponent of the ids; 0 is uniform"
    )
    parser.add_argument("--lr", type=positive, default=0.5, help="learning rate of SGD")
    parser.add_argument("--seed", type=whole, default=0, help="fixes weights and batches")
    parser.add_argument(
        "--out",
        action="store",
        type=Path,
        default="runs/sparse_rpc_benchmark",
        help="directory for benchmark.json",
    )
    add_by_hand_arguments(parser)
    parser.uses_memory("table_rows", "embedding_dim", "batch_size")
    parser.add_device()
    parser.add_timeout()
    return parser


if __name__ == "__main__":
    main(arguments().parse())
