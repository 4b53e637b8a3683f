"""Make one rank slow, between each forward pass and its backward pass."""

import os
import time

import torch
import torch.distributed.autograd as dist_autograd


def install(rank, seconds):
    def slowed(real):
        def call(*args, **kwargs):
            me = int(os.environ["RANK"])
            os.write(1, f"backward on rank {me}\n".encode())
            time.sleep(seconds * (me == rank))
            return real(*args, **kwargs)

        return call

    torch.autograd.grad, dist_autograd.backward = (
        slowed(torch.autograd.grad),
        slowed(dist_autograd.backward),
    )
