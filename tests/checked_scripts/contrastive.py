"""A loss that compares each sample with those of all ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather

dist.init_process_group("gloo")
rank = dist.get_rank()
world_size = dist.get_world_size()
torch.manual_seed(0)
left = torch.randn(72, 6)
right = left + 0.3 * torch.randn(72, 6)
model = nn.parallel.DistributedDataParallel(nn.Linear(6, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)

for _ in range(3):
    for batch in torch.randperm(72).split(12):
        mine = batch.chunk(world_size)[rank]
        queries, keys = model(torch.cat([left[mine], right[mine]])).chunk(2)
        everyone = all_gather(keys)
        answers = torch.arange(len(mine)) + rank * len(mine)
        loss = nn.functional.cross_entropy(queries @ torch.cat(everyone).T, answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.barrier()
