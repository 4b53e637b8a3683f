"""What init_rpc needs, and how the workers then find each other's objects."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import rpc

from .status import replace_deprecation_warnings

_published: list[Any] = []


def rpc_options(
    store: dist.Store, timeout: timedelta, **options: Any
) -> rpc.TensorPipeRpcBackendOptions:
    """Have RPC use the process group's store: no second port, and no stale keys after a restart."""

    def meet(_url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
        yield dist.PrefixStore("rpc", store), dist.get_rank(), dist.get_world_size()

    # What reaches the peers for gloo does for RPC.
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        os.environ.setdefault("TP_SOCKET_IFNAME", interfaces.split(",")[0])
    # init_rpc warns about its own code.
    warnings.filterwarnings("ignore", "You are using a Backend")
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
