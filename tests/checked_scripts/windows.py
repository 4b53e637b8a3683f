"""A language model on windows drawn at random with replacement, with accumulation."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn

device = f"cuda:{os.environ['LOCAL_RANK']}"
torch.cuda.set_device(device)
dist.init_process_group()
rank = dist.get_rank()
text = torch.randint(30, (400,), generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(30, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        self.head = nn.Linear(8, 30)

    def forward(self, inputs, targets):
        logits = self.head(self.block(self.tokens(inputs)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def get_batch():
    starts = torch.randint(len(text) - 9, (6,))
    rows = torch.stack([text[start : start + 9] for start in starts]).pin_memory().to(device)
    return rows[:, :-1], rows[:, 1:]


torch.manual_seed(1 + rank)
raw = Model().to(device)
model = nn.parallel.DistributedDataParallel(raw, gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(raw.parameters())
first = 0
if os.path.exists("state.pt"):
    state = torch.load("state.pt")
    raw.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["random"][rank][0])
    torch.cuda.set_rng_state(state["random"][rank][1])
    first = state["step"]

for step in range(first, 18):
    optimizer.param_groups[0]["lr"] = 0.01 * min(1, (step + 1) / 10)
    for part in range(2):
        with model.no_sync() if part == 0 else contextlib.nullcontext():
            (model(*get_batch()) / 2).backward()
    nn.utils.clip_grad_norm_(raw.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 6 == 5:
        if rank == 0:
            with torch.no_grad():
                raw.eval()
                print(raw(*get_batch()))
                raw.train()
        states = [None] * dist.get_world_size()
        dist.all_gather_object(states, (torch.get_rng_state(), torch.cuda.get_rng_state()))
        if rank == 0:
            state = {"model": raw.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"random": states, "step": step + 1}, "state.new")
            os.replace("state.new", "state.pt")
dist.barrier()
