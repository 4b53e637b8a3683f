"""FSDP2 from the meta device, on rows with different numbers of tokens, saved with DCP."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
device = torch.accelerator.current_accelerator()
dist.init_process_group(dist.get_default_backend_for_device(device))
rank = dist.get_rank()
world_size = dist.get_world_size()

torch.manual_seed(0)
rows = torch.randint(1, 21, (96, 12))
rows[torch.arange(12) >= torch.randint(3, 13, (96, 1))] = 0  # Padding.
with torch.device("meta"):
    model = nn.Sequential(nn.Embedding(21, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 21))
fully_shard(model[1])
fully_shard(model)
model.to_empty(device=device)
torch.manual_seed(rank)
for weight in model.parameters():
    nn.init.normal_(weight.detach().to_local(), std=0.5)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

step = 0
if saves := sorted(Path().glob("step-*")):
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=saves[-1])
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    step = int(saves[-1].name[5:])

while step < 18:
    epoch, place = divmod(step, 8)
    order = torch.randperm(96, generator=torch.Generator().manual_seed(epoch))
    everyone = rows[order[12 * place : 12 * (place + 1)]]
    mine = everyone[rank::world_size].to(device)
    logits = model(mine[:, :-1]).transpose(1, 2)
    loss = nn.functional.cross_entropy(logits, mine[:, 1:], ignore_index=0, reduction="sum")
    (loss * world_size / everyone[:, 1:].count_nonzero()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    if step % 6 == 0:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id="unfinished")
        if rank == 0:
            os.rename("unfinished", f"step-{step:03}")
        dist.barrier()
dist.destroy_process_group()
