"""Have one process of each node do something slow, such as a download, while the others wait."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch.distributed as dist

from .collectives import gather
from .errors import UsageError

T = TypeVar("T")


def once_a_node(work: Callable[[], T], timeout: float) -> T:
    """Every rank gets its own node's result. The work may outlast `timeout`, yet a frozen rank is noticed."""
    first = dist.get_rank() - int(os.environ["LOCAL_RANK"])
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work if dist.get_rank() == first else lambda: None)
    pool.shutdown(wait=False)
    while not all(gather(bool(wait([future], min(1, timeout / 4)).done), timeout)):
        pass
    error = future.exception()
    outcomes = gather((None, str(error)) if isinstance(error, UsageError) else (future.result(), None), timeout)
    for rank, (_, problem) in enumerate(outcomes):
        if problem:
            raise UsageError(
                problem if outcomes[first][1] == problem else f"on the node of rank {rank}, {problem}"
            )
    return outcomes[first][0]
