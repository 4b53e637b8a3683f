"""Send Python values between the ranks' CPUs, without waiting for any device."""

import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch.distributed as dist

from .errors import UsageError

T = TypeVar("T")
_cpu_groups: weakref.WeakValueDictionary[str, dist.ProcessGroup] = weakref.WeakValueDictionary()


def gloo_group(timeout: float) -> dist.ProcessGroup:
    # A new group inherits the device that the job's is bound to, and must name a backend for it.
    bound = dist.group.WORLD and dist.group.WORLD.bound_device_id
    unknown = bound and bound.type not in dist.Backend.backend_capability["gloo"]
    backend = f"cpu:gloo,{bound.type}:gloo" if bound and unknown else "gloo"
    return cast(
        dist.ProcessGroup, dist.new_group(backend=backend, timeout=timedelta(seconds=timeout))
    )


def cpu_group(timeout: float) -> dist.ProcessGroup:
    """All ranks over gloo. Every rank must make the first call."""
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


def once_per_node(work: Callable[[], T], timeout: float) -> T:
    """Run `work`, such as a download, on each node's first rank. Every rank gets its node's result.

    The work may outlast `timeout`. The ranks keep exchanging messages, so a frozen one is noticed.
    """
    return result_of_rank(dist.get_rank() - int(os.environ["LOCAL_RANK"]), work, timeout)


def on_every_rank(work: Callable[[], T], timeout: float) -> T:
    """As `once_per_node`, but each rank runs `work`, and waits until the slowest has finished."""
    return result_of_rank(dist.get_rank(), work, timeout)


def result_of_rank(worker: int, work: Callable[[], T], timeout: float) -> T:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work if dist.get_rank() == worker else lambda: None)
    pool.shutdown(wait=False)
    all_done = False
    while not all_done:
        wait([future], min(1, timeout / 4))
        all_done = all(gather(future.done(), timeout))

    if isinstance(future.exception(), UsageError):
        outcomes = gather((None, str(future.exception())), timeout)
    else:
        outcomes = gather((future.result(), None), timeout)
    result, own_problem = outcomes[worker]
    for rank, (_, problem) in enumerate(outcomes):
        if problem and problem == own_problem:
            raise UsageError(problem)
        if problem:
            raise UsageError(f"on the node of rank {rank}, {problem}")
    return result
