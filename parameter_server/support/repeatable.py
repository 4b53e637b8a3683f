"""What it takes for a resumed run to compute the same bits as an unbroken one."""

import torch


def seed_from(device: torch.device, *position: int) -> None:
    """Derive the random state from a position such as (seed, step, rank), so that none needs saving."""
    seed = hash(position) % 2**63  # Unlike a string's, the hash of integers is the same in every process.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):  # An RPC thread has no device set.
            torch.get_device_module(device).manual_seed(seed)


def settle_buckets(model: torch.nn.Module, inputs: torch.Tensor) -> None:
    """Run one throw-away step through DDP.

    DDP regroups its gradient buckets after the first backward pass, which changes the order in which
    three or more ranks add. Without this, the first step after a resume would round differently.
    """
    buffers = [buffer.clone() for buffer in model.buffers()]
    model(inputs).sum().mul(0).backward()
    model.zero_grad()
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)
