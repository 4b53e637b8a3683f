"""Hugging Face Accelerate, which saves into a directory that is then renamed."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
set_seed(0)
points = torch.randn(192, 6)
data = TensorDataset(points, (points.sum(1) > 0).long())
model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.1), nn.Linear(8, 2))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
loader = DataLoader(data, int(sys.argv[1]), shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

saves = sorted(Path().glob("epoch-*"))
if saves:
    accelerator.load_state(saves[-1])
for epoch in range(len(saves), 3):
    loader.set_epoch(epoch)
    set_seed(100 * epoch, device_specific=True)
    for x, y in loader:
        accelerator.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    accelerator.save_state("unfinished")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        Path("unfinished").rename(f"epoch-{epoch}")
    accelerator.wait_for_everyone()
accelerator.end_training()
