"""Notice a dead or frozen peer, which RPC does not: its shutdown waits for one for ever."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed import rpc

from ..runtime.collectives import gloo_group
from ..runtime.errors import fail

SECONDS_BETWEEN_BEATS = 0.5
SECONDS_TO_SHUT_DOWN = 20
A_YEAR = 365 * 24 * 3600


def beat(group: dist.ProcessGroup, finished: threading.Event) -> None:
    """Tell every peer whether this process has finished, and hear the same, until all have.

    A dead process's sockets close, so death shows at once. Mere silence gets the whole timeout,
    because a healthy process can be busy for long.
    """
    me = dist.get_rank()
    flags = [torch.zeros(1) for _ in range(dist.get_world_size())]
    peers = [rank for rank in range(len(flags)) if rank != me]
    while not all(flags):
        flags[me].fill_(finished.wait(SECONDS_BETWEEN_BEATS))
        messages = []
        try:
            for peer in peers:
                messages += [
                    (peer, dist.irecv(flags[peer], peer, group)),
                    (peer, dist.isend(flags[me], peer, group)),
                ]
            for peer, message in messages:  # noqa: B007 (the handler below names the peer)
                assert message is not None
                message.wait()
        except RuntimeError as error:
            fail(f"rank {me} lost rank {peer}: {error}", secondary=True)


@contextmanager
def watching_peers(timeout: float) -> Iterator[dist.ProcessGroup]:
    """Exit non-zero if a peer is lost. At the end, wait for all to finish and shut RPC down.

    Yields a group of everyone for waits that may be long, such as a server's for the end of an
    epoch. An exception skips the shutdown on purpose: it would tell the peers that all went well.
    """
    finished = threading.Event()
    group = gloo_group(timeout)
    everyone = gloo_group(A_YEAR)
    heart = threading.Thread(target=beat, args=(group, finished), daemon=True)
    heart.start()
    yield everyone
    finished.set()
    heart.join()
    alarm = threading.Timer(
        SECONDS_TO_SHUT_DOWN, fail, ["a peer was lost as RPC shut down. Results are saved."]
    )
    alarm.daemon = True
    alarm.start()
    rpc.shutdown()
    dist.barrier(group)
    alarm.cancel()
