"""A GAN on the CPU: two models and two optimizers, which take turns."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
world_size = dist.get_world_size()
torch.manual_seed(0)
generator = DDP(nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.ReLU(), nn.Linear(8, 2)))
critic = DDP(nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1)))
generator_optimizer = torch.optim.Adam(generator.parameters(), 0.01)
critic_optimizer = torch.optim.Adam(critic.parameters(), 0.01)
parts = [generator, critic, generator_optimizer, critic_optimizer]

first = 0
if os.path.exists("gan.pt"):
    first, *states = torch.load("gan.pt")
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)

for turn in range(first, 12):
    torch.manual_seed(turn)
    real = (torch.randn(24, 2) + 3)[rank::world_size]
    noise = torch.randn(24, 3)[rank::world_size]
    torch.manual_seed(1000 * turn + rank)

    with torch.no_grad():
        fake = generator(noise)
    critic_optimizer.zero_grad()
    real_scores, fake_scores = critic(torch.cat([real, fake])).chunk(2)
    (softplus(-real_scores) + softplus(fake_scores)).mean().backward()
    critic_optimizer.step()

    generator_optimizer.zero_grad()
    softplus(-critic(generator(noise))).mean().backward()
    generator_optimizer.step()
    if turn % 4 == 3 and rank == 0:
        torch.save([turn + 1, *(part.state_dict() for part in parts)], "gan.new")
        os.replace("gan.new", "gan.pt")
dist.barrier()
