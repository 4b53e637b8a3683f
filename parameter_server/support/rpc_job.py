"""What init_rpc needs, and how the workers then find each other's objects."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import rpc

from .devices import CPU, device_type
from .errors import UsageError
from .rpc_status import replace_deprecation_warnings

_published: list[Any] = []


def role_device(name: str, ranks: Sequence[int]) -> torch.device:
    """One device for each of `ranks`, counted within its node. Other ranks get the CPU."""
    rank, kind = int(os.environ["RANK"]), device_type(name)
    first = rank - int(os.environ["LOCAL_RANK"])
    neighbours = [r for r in range(first, first + int(os.environ["LOCAL_WORLD_SIZE"])) if r in ranks]
    if kind == "cpu" or rank not in neighbours:
        return CPU
    if (devices := torch.accelerator.device_count()) >= len(neighbours):
        return torch.device(kind, neighbours.index(rank))
    shortage = f"{len(neighbours)} processes on this node need a device, but it has {devices} {kind} devices"
    if name != "auto":
        raise UsageError(f"{shortage}. Start fewer on each node, or use --device cpu.")
    if rank == neighbours[0]:
        print(f"Using the CPU, because {shortage}.", flush=True)
    return CPU


def rpc_options(store: dist.Store, timeout: timedelta, **options: Any) -> rpc.TensorPipeRpcBackendOptions:
    """Make RPC meet in the process group's store: no second port, and nothing stale after a restart."""

    def meet(_url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
        yield dist.PrefixStore("rpc", store), dist.get_rank(), dist.get_world_size()

    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):  # What reaches the peers for gloo does for RPC.
        os.environ.setdefault("TP_SOCKET_IFNAME", interfaces.split(",")[0])
    warnings.filterwarnings("ignore", "You are using a Backend")  # init_rpc warns about its own code.
    replace_deprecation_warnings()
    dist.register_rendezvous_handler("shared", meet)
    return rpc.TensorPipeRpcBackendOptions(
        init_method="shared://",
        rpc_timeout=min(timeout.total_seconds(), 2e6),  # RPC counts milliseconds in 32 bits.
        _transports=["uv"],  # The shared-memory transport spins a whole core in every idle process.
        **options,
    )


def publish(value: Any) -> None:
    """Offer one object to the other workers, who may ask for it after the next barrier."""
    _published[:] = [value]


def published() -> Any:
    """This worker's object. `rpc.remote(worker, published)` is a reference to another's."""
    return _published[0]
