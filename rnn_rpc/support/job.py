"""Join a job: find the peers, name any that are missing, and never outlive the launcher."""

import json
import os
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist

from .devices import share_cores
from .errors import UsageError, exit_now
from .network import binds_loopback, network_id, stay_on_loopback

_cpu_groups: weakref.WeakValueDictionary[str, dist.ProcessGroup] = weakref.WeakValueDictionary()


def torchrun_layout() -> tuple[int, int]:
    """This process's local rank, and the number of processes on its node."""
    if not {"RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ):
        raise UsageError(
            "this script needs torchrun to start its processes. "
            "Put `torchrun --standalone --nproc-per-node 2` in place of `python`."
        )
    return int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])


def refuse_copies(fix: str) -> None:
    """For scripts that torchrun must not start more than once."""
    if (copies := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise UsageError(f"torchrun started {copies} copies of this script, each a whole job. {fix}")


def follow_launcher() -> None:
    """Exit when the parent does. After `kill -9`, a launcher cannot end its workers itself."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        exit_now(1)

    threading.Thread(target=watch, daemon=True).start()


def join_spawned_job(directory: str, rank: int, world_size: int) -> dist.Store:
    """Meet the other children of `mp.spawn` in a file, which needs no port."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(world_size))
    follow_launcher()
    stay_on_loopback()
    share_cores(world_size)
    return dist.FileStore(os.path.join(directory, "store"), world_size)


def join_job(timeout: timedelta, device_type: str | None) -> tuple[dist.Store, int, int]:
    """Meet the other workers. Returns a store that is new to this attempt, the rank and the world size.

    `device_type` is what this process will hand to collectives, if anything.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        follow_launcher()
    if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]:
        stay_on_loopback()
    share_cores(int(os.environ["LOCAL_WORLD_SIZE"]))
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    card = dict(host=socket.gethostname(), network=network_id(), loopback=binds_loopback(), device=device_type)

    # After a restart torchrun's store still holds the dead workers' addresses, so the ranks move to
    # keys under a new token. Rank 0 sends it in answer to a nonce, which no earlier attempt can have seen.
    if rank == 0:
        token = call_roll(store, world_size, card, timeout.total_seconds())
    else:
        token = answer_roll(store, rank, card, timeout.total_seconds())
    return dist.PrefixStore(token, store), rank, world_size


def wait_until(ready: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def call_roll(store: dist.Store, world_size: int, card: dict[str, Any], seconds: float) -> str:
    token, cards = uuid.uuid4().hex, {0: card}

    def all_here() -> bool:
        for rank in set(range(world_size)) - set(cards):
            if store.check([f"{token}/card/{rank}"]):
                cards[rank] = json.loads(store.get(f"{token}/card/{rank}"))
            elif store.check([f"nonce/{rank}"]):
                store.set(f"answer/{store.get(f'nonce/{rank}').decode()}", token)
        return len(cards) == world_size

    if wait_until(all_here, seconds):
        problem = why_it_would_hang(cards)
    else:
        problem = never_arrived([rank for rank in range(world_size) if rank not in cards], seconds)
    store.set(f"{token}/problem", problem)
    if problem:
        # The store may go down with this process, so let the others hear why first.
        wait_until(lambda: store.add(f"{token}/told", 0) >= len(cards) - 1, 2)
        raise UsageError(problem)
    return token


def answer_roll(store: dist.Store, rank: int, card: dict[str, Any], seconds: float) -> str:
    nonce = uuid.uuid4().hex
    store.set(f"nonce/{rank}", nonce)
    if not wait_until(lambda: store.check([f"answer/{nonce}"]), seconds):
        raise UsageError(never_arrived([0], seconds))
    token = store.get(f"answer/{nonce}").decode()
    store.set(f"{token}/card/{rank}", json.dumps(card))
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


def why_it_would_hang(cards: dict[int, dict[str, Any]]) -> str:
    if len({card["network"] for card in cards.values()}) > 1:
        for rank, card in sorted(cards.items()):
            if card["loopback"]:
                return (
                    f"rank {rank} would listen on loopback, where other nodes cannot reach it: its host name "
                    f"({card['host']}) or GLOO_SOCKET_IFNAME leads there. On each node, set "
                    "GLOO_SOCKET_IFNAME to the interface that reaches the others, such as eth0."
                )
    if len(kinds := {card["device"] for card in cards.values()} - {None}) > 1:
        return f"the nodes chose different devices ({', '.join(sorted(kinds))}). Give all the same --device."
    return ""


def gloo_group(timeout: float) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout)))


def cpu_group(timeout: float) -> dist.ProcessGroup:
    """All ranks over gloo, for small talk that must not wait for a device. All must make the first call."""
    if (group := _cpu_groups.get("world")) is None:
        group = _cpu_groups["world"] = gloo_group(timeout)
    return group


def gather(value: Any, timeout: float) -> list[Any]:
    """Every rank's `value`, in rank order."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=cpu_group(timeout))
    return values


def require_same(settings: dict[str, Any], timeout: float) -> None:
    """Ranks that disagree on the data or the batch would hang, or quietly train something else."""
    everyone = gather(settings, timeout)
    for rank, theirs in enumerate(everyone):
        for name, value in everyone[0].items():
            if theirs.get(name) != value:
                raise UsageError(
                    f"rank 0 has {name} {value}, but rank {rank} has {theirs.get(name)}. "
                    "Give every process the same data and flags."
                )
