"""mp.spawn on a fixed port, with no seed of its own and no snapshots."""

import os
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def work(rank, world_size, batch_size):
    os.environ["MASTER_ADDR"] = "localhost"
    os.environ["MASTER_PORT"] = "12355"
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=world_size)
    x = torch.linspace(-1, 1, 96 * 3).view(96, 3)
    sampler = DistributedSampler(range(96))
    loader = DataLoader(TensorDataset(x, x.sum(1, True)), batch_size, sampler=sampler)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).to(rank), [rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            (model(inputs.to(rank)) - targets.to(rank)).square().mean().backward()
            optimizer.step()
    if rank == 0:
        torch.save(model.module.state_dict(), "model.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    mp.spawn(work, args=(gpus, int(sys.argv[1])), nprocs=gpus)
