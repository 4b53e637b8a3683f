"""An IterableDataset whose shards differ in length, under DDP's join, reading a relative path."""

import itertools
import json

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset


class Lines(IterableDataset):
    def __iter__(self):
        with open("data/rows.jsonl") as file:
            for line in itertools.islice(file, dist.get_rank(), None, dist.get_world_size()):
                yield torch.tensor(json.loads(line))


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
with model.join():
    for rows in DataLoader(Lines(), 12 // dist.get_world_size()):
        optimizer.zero_grad()
        (model(rows[:, :2]) - rows[:, 2:]).square().mean().backward()
        optimizer.step()
dist.destroy_process_group()
