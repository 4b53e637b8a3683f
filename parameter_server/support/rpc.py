"""Start an RPC job with or without torchrun, notice a lost peer, and shut it down.

Import it before torch.distributed.rpc: where PyTorch has no RPC, it says what to install.
"""

from __future__ import annotations

import importlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .runtime import (
    CPU,
    Parser,
    UsageError,
    as_usage_error,
    count,
    device_type,
    exit_with_parent,
    fail,
    gloo_group,
    is_first_on_node,
    is_loopback,
    is_rank_zero,
    never_joined,
    note,
    processes_on_node,
    refuse,
    refuse_unrelated_jobs,
    say,
    torchrun_layout,
    up_to,
    wait_until,
    whole,
)
from .saving import on_cpu
from .stopping import Watchdog

INSTALL = (
    'Install a release that has it, on Linux, macOS or WSL: pip install "torch<2.17" torchvision.'
)
try:
    from torch.distributed import rpc

    for module in ("autograd", "nn", "optim"):
        importlib.import_module(f"torch.distributed.{module}")
except ImportError as error:
    refuse(f"PyTorch {torch.__version__} has no RPC ({error}). {INSTALL}")

PARENT = "STARTED_BY_PID"
_stores: list[dist.TCPStore] = []  # A store serves for as long as it is referenced.
_published: list[Any] = []
_watchdogs: list[tuple[Watchdog, float]] = []


# Starting without torchrun


def add_by_hand_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--world_size", type=count, default=3, help="processes, without torchrun")
    add("--rank", type=whole, help="start only this process; rank 0 is the server")
    add("--master_addr", default="127.0.0.1", help="with --rank: the address of rank 0")
    add("--master_port", type=up_to(65535), default=29500, help="with --rank: a free port there")
    parser.per_node("world_size", "rank", "master_addr", "master_port")


def launch(args: Namespace, world_size: int) -> tuple[int, int]:
    """Return this process's rank and the world size.

    Under plain `python` it does not return: it runs `world_size` copies of the script, and exits as
    they do.
    """
    if not rpc.is_available():  # A build may have the modules without what is behind them.
        raise UsageError(f"this build of PyTorch has no RPC. {INSTALL}")
    by_hand = getattr(args, "rank", None) is not None
    if PARENT in os.environ:
        exit_with_parent(int(os.environ.pop(PARENT)))
    elif "LOCAL_WORLD_SIZE" in os.environ:
        torchrun_layout()
        if by_hand:
            raise UsageError(
                "torchrun gives out the ranks. Leave out --rank, or start with python."
            )
    elif by_hand:
        join_by_hand(args.rank, world_size, args.master_addr, args.master_port, args.timeout)
    else:
        refuse_unrelated_jobs("Leave that out, or have it start one torchrun on each node.")
        sys.exit(run_copies(world_size))
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def serve_store(address: str, port: int) -> int:
    """Left to itself, a TCPStore would listen on every interface."""
    listener = socket.create_server((address, port))
    port = listener.getsockname()[1]
    host = address or "127.0.0.1"
    _stores.append(dist.TCPStore(host, port, None, True, master_listen_fd=listener.detach()))
    return port


def environment(
    rank: int, ranks: int, address: str, port: int, one_machine: bool
) -> dict[str, str]:
    """The variables that torchrun would set."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_RANK": str(rank if one_machine else 0),
        "LOCAL_WORLD_SIZE": str(ranks if one_machine else 1),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def run_copies(world_size: int) -> int:
    port = serve_store("127.0.0.1", 0)
    workers: list[subprocess.Popen] = []

    def has_ended() -> bool:
        statuses = [worker.poll() for worker in workers]
        return any(statuses) or None not in statuses

    try:
        for rank in range(world_size):
            variables = os.environ | environment(rank, world_size, "127.0.0.1", port, True)
            variables[PARENT] = str(os.getpid())
            workers.append(subprocess.Popen([sys.executable, *sys.argv], env=variables))
        wait_until(has_ended, float("inf"))  # The workers' heartbeat bounds this wait.
        statuses = [worker.returncode or 0 for worker in workers]
        if min(statuses) < 0:
            rank = statuses.index(min(statuses))
            name = signal.Signals(-min(statuses)).name
            raise UsageError(f"rank {rank} was ended by {name}. Run the command again.")
        return max(statuses)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def join_by_hand(rank: int, world_size: int, address: str, port: int, timeout: float) -> None:
    if rank >= world_size:
        raise UsageError(
            f"--rank {rank} is not in a world of {world_size}. Use 0 to {world_size - 1}."
        )
    with as_usage_error(f"resolve --master_addr {address}", "Give rank 0's address."):
        one_machine = is_loopback(address)

    def answers() -> bool:
        try:
            socket.create_connection((address, port), timeout=2).close()
        except OSError:
            return False
        return True

    if rank == 0:
        with as_usage_error(f"listen on port {port}", "Change --master_port."):
            serve_store(address if one_machine else "", port)
    elif not wait_until(answers, timeout):
        raise never_joined(0, timeout)
    os.environ.update(environment(rank, world_size, address, port, one_machine))


def rpc_options(store: dist.Store, timeout: timedelta, **options: Any) -> Any:
    """Have RPC use the process group's store: no second port, and no stale keys after a restart."""

    def rendezvous(_url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
        yield dist.PrefixStore("rpc", store), dist.get_rank(), dist.get_world_size()

    if interfaces := os.getenv(
        "GLOO_SOCKET_IFNAME"
    ):  # What reaches the peers for gloo does for RPC.
        os.environ.setdefault("TP_SOCKET_IFNAME", interfaces.split(",")[0])
    warnings.filterwarnings("ignore", "You are using a Backend")  # init_rpc, about its own code.
    # It warns that OptimizerProxy holds the GIL. Here there is only one step at a time.
    logging.getLogger("torch.distributed.optim.optimizer").setLevel(logging.ERROR)
    # One note for the job, where each process would print a warning.
    warnings.filterwarnings("ignore", r".*torch\.distributed\.rpc.* is deprecated", FutureWarning)
    if torch.__version__ >= "2.16" and is_rank_zero():
        note("PyTorch has deprecated RPC, and will remove it. See README.md.")
    dist.register_rendezvous_handler("shared", rendezvous)
    return rpc.TensorPipeRpcBackendOptions(
        init_method="shared://",
        rpc_timeout=min(timeout.total_seconds(), 2e6),  # RPC counts milliseconds in 32 bits.
        _transports=["uv"],  # The shared-memory transport spins a whole core in every idle process.
        **options,
    )


# Devices


def server_devices(name: str, wanted: int | None) -> list[torch.device]:
    """The devices for --device and --num_gpus. By default, one accelerator if there is one."""
    kind = device_type(name)
    present = 0 if kind == "cpu" else torch.accelerator.device_count()
    wanted = min(1, present) if wanted is None else wanted
    if wanted > present:
        shortage = f"--num_gpus is {wanted}, but --device {name} has {present} accelerators here"
        if name != "auto":
            raise UsageError(f"{shortage}. Use --num_gpus {present}.")
        say(f"Using {present or 'the CPU'}, because {shortage}.")
    return [torch.device(kind, index) for index in range(min(wanted, present))] or [CPU]


def to_own_device(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.to(next(layer.parameters()).device) for tensor in inputs)


def spread(model: nn.Module, devices: list[torch.device]) -> nn.Module:
    """Give each device a run of the model's layers, which must be applied one after another."""
    if len(devices) == 1:
        return model.to(devices[0])
    layers = [layer for layer in model.children() if list(layer.parameters())]
    for i, layer in enumerate(layers):
        layer.to(devices[i * len(devices) // len(layers)])
        layer.register_forward_pre_hook(to_own_device)
    return model


def role_device(name: str, ranks: Sequence[int]) -> torch.device:
    """One device for each of `ranks`, counted within its node. Other ranks get the CPU."""
    rank = int(os.environ["RANK"])
    kind = device_type(name)
    first = rank - int(os.environ["LOCAL_RANK"])
    neighbours = [r for r in range(first, first + processes_on_node()) if r in ranks]
    if kind == "cpu" or rank not in neighbours:
        return CPU
    if (devices := torch.accelerator.device_count()) >= len(neighbours):
        return torch.device(kind, neighbours.index(rank))
    shortage = (
        f"{len(neighbours)} processes on this node need a device, but it has {devices} {kind} "
        "devices"
    )
    if name != "auto":
        raise UsageError(f"{shortage}. Start fewer on each node, or use --device cpu.")
    if rank == neighbours[0]:
        print(f"Using the CPU, because {shortage}.", flush=True)
    return CPU


# Lost peers


def heartbeat(group: dist.ProcessGroup, finished: threading.Event) -> None:
    """Tell every peer whether this process has finished, and hear the same, until all have.

    A dead process's sockets close, so death shows at once. Mere silence gets the whole timeout,
    because a healthy process can be busy for long.
    """
    me = dist.get_rank()
    flags = [torch.zeros(1) for _ in range(dist.get_world_size())]
    peers = [rank for rank in range(len(flags)) if rank != me]
    while not all(flags):
        flags[me].fill_(finished.wait(0.5))
        messages: list[tuple[int, Any]] = []
        try:
            for peer in peers:
                messages.append((peer, dist.irecv(flags[peer], peer, group)))
                messages.append((peer, dist.isend(flags[me], peer, group)))
            for peer, message in messages:  # noqa: B007 (the handler below names the peer)
                message.wait()
        except RuntimeError as error:
            # After a wait, since the peer may be about to say why.
            fail(
                f"error: rank {me} lost rank {peer}: {error}", delay=1 if is_first_on_node() else 5
            )


@contextmanager
def watching_peers(timeout: float) -> Iterator[dist.ProcessGroup]:
    """Exit non-zero if a peer is lost, which RPC does not notice. At the end, shut RPC down.

    Yields a group of everyone for waits that may be long, such as a server's for the end of an
    epoch. An exception skips the shutdown on purpose: it would tell the peers that all went well.
    """
    finished = threading.Event()
    group = gloo_group(timeout)
    everyone = gloo_group(365 * 24 * 3600)
    thread = threading.Thread(target=heartbeat, args=(group, finished), daemon=True)
    thread.start()
    yield everyone
    finished.set()
    thread.join()
    alarm = threading.Timer(20, refuse, ["a peer was lost as RPC shut down. Results are saved."])
    alarm.daemon = True
    alarm.start()
    rpc.shutdown()
    dist.barrier(group)
    alarm.cancel()


@contextmanager
def watchdog(timeout: float) -> Iterator[None]:
    """Fail if the code inside goes `timeout` seconds without `reset_watchdog`."""
    thread = Watchdog(
        f"rank {dist.get_rank()} has made no progress for {timeout:g} s, at the lines above. "
        "Fix it, or raise --timeout."
    )
    _watchdogs.append((thread, timeout))
    reset_watchdog()
    yield
    _watchdogs.pop()
    thread.cancelled.set()


def reset_watchdog() -> None:
    for thread, timeout in _watchdogs:
        thread.seconds_left = timeout


# What the workers own


def publish(value: Any) -> None:
    """Offer one object to the other workers, who may ask for it after the next barrier."""
    _published[:] = [value]


def published() -> Any:
    """This worker's object. `rpc.remote(worker, published)` is a reference to another's."""
    return _published[0]


class Part:
    """The part of a model that one worker owns, with an optimizer whose state can be saved.

    DistributedOptimizer has no state_dict, and would apply each trainer's gradient by itself. So
    every worker keeps an ordinary optimizer here, and DistributedOptimizer is given a proxy for it.

    `prefix` is the module's name in the whole model.
    `trainers` is how many send it gradients.
    """

    def __init__(
        self,
        prefix: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        trainers: int = 1,
    ):
        self.prefix = f"{prefix}."
        self.module = module
        self.optimizer = optimizer
        self.trainers = trainers
        self.parameters = dict(module.named_parameters(prefix))
        self.gradients: dict[int, list[Any]] = {}

    def contribute(self, trainer: int) -> None:
        """Take a trainer's gradients. With the last of a step, apply their mean."""
        if self.trainers > 1:
            self.gradients[trainer] = [parameter.grad for parameter in self.parameters.values()]
            if len(self.gradients) < self.trainers:
                return
            for i, parameter in enumerate(self.parameters.values()):
                # In the trainers' order, not the order of arrival, so that runs repeat exactly.
                first, *rest = (self.gradients[t][i] for t in sorted(self.gradients))
                parameter.grad = sum(rest, first).div_(self.trainers)
            self.gradients.clear()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        """This part's own tensors, not copies, under the names that they have in a snapshot."""
        states = {
            name: dict(self.optimizer.state[parameter])
            for name, parameter in self.parameters.items()
        }
        return {
            "MODEL_STATE": self.module.state_dict(prefix=self.prefix),
            "OPTIMIZER_STATE": states,
        }

    def load(self, snapshot: dict[str, Any]) -> None:
        """Take what is this part's from a snapshot."""
        weights = {
            name: snapshot["MODEL_STATE"][self.prefix + name] for name in self.module.state_dict()
        }
        self.module.load_state_dict(weights)
        states = {i: snapshot["OPTIMIZER_STATE"][name] for i, name in enumerate(self.parameters)}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})


class OptimizerProxy:
    """DistributedOptimizer makes one on each owner, and calls `step` with `.grad` filled in."""

    def __init__(self, _parameters: list[torch.Tensor], trainer: int = 0) -> None:
        self.trainer = trainer

    def step(self) -> None:
        published().contribute(self.trainer)


def own_module() -> torch.nn.Module:
    return published().module


def own_state() -> dict[str, Any]:
    return on_cpu(published().state())


def joined(shards: list[Any]) -> Any:
    """Merge dicts by key, and tensors by row. A count of steps is the same in every shard."""
    first = shards[0]
    if isinstance(first, dict):
        keys = dict.fromkeys(key for shard in shards for key in shard)
        return {key: joined([shard[key] for shard in shards if key in shard]) for key in keys}
    return torch.cat(shards) if len(shards) > 1 and first.dim() else first


def collect_state(workers: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The whole model's weights, and the optimizers' state by parameter name."""
    state = joined([rpc.rpc_sync(worker, own_state) for worker in workers])
    return state["MODEL_STATE"], state["OPTIMIZER_STATE"]
