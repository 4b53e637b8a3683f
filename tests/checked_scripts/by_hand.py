"""No DDP: the script averages its own gradients, inside a closure. A teacher stays fixed."""

import functools

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo", init_method="env://")
rank = dist.get_rank()
world_size = dist.get_world_size()
torch.manual_seed(rank)
student = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))
for weight in student.parameters():
    dist.broadcast(weight.data, src=0)
student[0].bias.requires_grad_(False)
torch.manual_seed(5)
teacher = nn.Linear(5, 2).eval()
data = torch.randn(60, 5)
optimizer = torch.optim.RMSprop(student.parameters(), 0.01)


def closure(inputs):
    student.zero_grad()
    loss = (student(inputs) - teacher(inputs)).square().mean()
    loss.backward()
    for weight in student.parameters():
        if weight.grad is not None:
            dist.all_reduce(weight.grad)
            weight.grad /= world_size
    return loss


for _ in range(3):
    for batch in data.split(12):  # In the same order each time, on purpose.
        loss = optimizer.step(functools.partial(closure, batch[rank::world_size]))
    total = loss.detach()
    count = torch.ones(())
    dist.all_reduce(total)
    dist.all_reduce(count)
dist.barrier()
