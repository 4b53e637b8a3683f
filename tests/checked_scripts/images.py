"""Loader workers, augmentation, batch norm, mixed precision, a fused optimizer and torch.compile.

It keeps a file for each epoch, and each rank's random state.
"""

import os
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Pictures(Dataset):
    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.pixels = torch.rand(144, 1, 6, 6, generator=generator)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        picture = self.pixels[index] + 0.1 * torch.randn(1, 6, 6)
        return picture.flip(2) if random.random() < 0.5 else picture, index % 3


def main(batch_size, out):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", device_id=device)
    rank = dist.get_rank()
    torch.manual_seed(100 + rank)  # Other weights on each rank, until DDP broadcasts rank 0's.
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)]
    net = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    model = torch.compile(nn.parallel.DistributedDataParallel(net, device_ids=[device]))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    scaler = torch.amp.GradScaler("cuda")
    sampler = DistributedSampler(Pictures(), seed=7)
    loader = DataLoader(Pictures(), batch_size, sampler=sampler, num_workers=1, pin_memory=True)

    saves = sorted(out.glob("epoch-*.pt"))
    if saves:
        saved = torch.load(saves[-1], map_location=device)
        net.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        scaler.load_state_dict(saved["scaler"])
        torch.set_rng_state(saved["random"][rank].cpu())
    for epoch in range(len(saves), 3):
        sampler.set_epoch(epoch)
        for x, y in loader:
            with torch.autocast("cuda", torch.float16):
                loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
        torch.cuda.synchronize(device)

        states = [None] * dist.get_world_size()
        dist.all_gather_object(states, torch.get_rng_state())
        if rank == 0:
            saved = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
            saved |= {"scaler": scaler.state_dict(), "random": states}
            with open(out / "next", "wb") as file:
                torch.save(saved, file)
            (out / "next").rename(out / f"epoch-{epoch}.pt")
    averaged = torch.optim.swa_utils.AveragedModel(net)
    torch.optim.swa_utils.update_bn(loader, averaged, device)  # Training mode, and no gradient.
    dist.barrier(device_ids=[device.index])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
