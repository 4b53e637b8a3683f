"""Find the other workers through a store that is new to this attempt, and name missing ones."""

import json
import socket
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import process
from .errors import UsageError
from .launchers import refuse_copies
from .network import binds_loopback, network_id

Peer = dict[str, Any]


def restart_safe_store(timeout: timedelta, device_type: str | None) -> tuple[dist.Store, int, int]:
    """The store, rank and world size for init_process_group.

    `device_type` is where this rank computes. Ranks must agree on it, unless they give None.

    After a restart, torchrun's store still holds the dead workers' addresses. So the ranks move to
    keys under a new token, which rank 0 sends in answer to a nonce that no earlier attempt can have
    seen.
    """
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    me = dict(
        host=socket.gethostname(),
        network=network_id(),
        loopback=binds_loopback(),
        device=device_type,
    )
    if rank == 0:
        token = lead_handshake(store, world_size, me, timeout.total_seconds())
    else:
        token = join_handshake(store, rank, me, timeout.total_seconds())
    return dist.PrefixStore(token, store), rank, world_size


def wait_until(ready: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def lead_handshake(store: dist.Store, world_size: int, me: Peer, seconds: float) -> str:
    token = uuid.uuid4().hex
    peers = {0: me}

    def all_here() -> bool:
        for rank in set(range(world_size)) - set(peers):
            if store.check([f"{token}/peer/{rank}"]):
                peers[rank] = json.loads(store.get(f"{token}/peer/{rank}"))
            elif store.check([f"nonce/{rank}"]):
                store.set(f"answer/{store.get(f'nonce/{rank}').decode()}", token)
        return len(peers) == world_size

    if wait_until(all_here, seconds):
        problem = why_it_would_hang(peers)
    else:
        problem = never_arrived([rank for rank in range(world_size) if rank not in peers], seconds)
    store.set(f"{token}/problem", problem)
    if problem:
        # The store may go down with this process, so let the others hear why first.
        wait_until(lambda: store.add(f"{token}/told", 0) >= len(peers) - 1, 2)
        raise UsageError(problem)
    return token


def join_handshake(store: dist.Store, rank: int, me: Peer, seconds: float) -> str:
    nonce = uuid.uuid4().hex
    store.set(f"nonce/{rank}", nonce)
    if not wait_until(lambda: store.check([f"answer/{nonce}"]), seconds):
        raise UsageError(never_arrived([0], seconds))
    token = store.get(f"answer/{nonce}").decode()
    store.set(f"{token}/peer/{rank}", json.dumps(me))
    store.wait([f"{token}/problem"], timedelta(seconds=seconds + 5))
    if problem := store.get(f"{token}/problem").decode():
        store.add(f"{token}/told", 1)
        raise UsageError(problem)
    return token


def never_arrived(ranks: list[int], seconds: float) -> str:
    return (
        f"waited {seconds:g} s for rank {', '.join(map(str, ranks))} to join the job. "
        "Check that it was started with the same address and world size, or raise --timeout."
    )


def why_it_would_hang(peers: dict[int, Peer]) -> str:
    if len({peer["network"] for peer in peers.values()}) > 1:
        for rank, peer in sorted(peers.items()):
            if peer["loopback"]:
                return (
                    f"rank {rank} would listen on loopback, where other nodes cannot reach it: "
                    f"its host name ({peer['host']}) or GLOO_SOCKET_IFNAME leads there. On each "
                    "node, set GLOO_SOCKET_IFNAME to the interface that reaches the others, such "
                    "as eth0."
                )
    if len(kinds := {peer["device"] for peer in peers.values()} - {None}) > 1:
        return (
            f"the nodes chose different devices ({', '.join(sorted(kinds))}). Give all the same "
            "--device."
        )
    return ""


def start_group_of_one(device: torch.device) -> None:
    """Let a single process use the snapshots and the stop vote, which need a process group."""
    refuse_copies("Run it with python, or use fsdp.py.")
    process.exit_with_launcher()
    process.set_rank_environment(0, 1)
    process.set_backend_environment()
    process.tune_process_for_cpu(device)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
