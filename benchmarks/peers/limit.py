"""The hardware's limit: lesson 3's computation on every rank, with no loading and no DDP."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import Epoch, join_group, start

from support.data import load_batch
from support.runtime.process import set_allocator_to_keep_memory
from support.vision import build_model, build_optimizer, load_images


def main() -> None:
    args, device = start()
    join_group(device)
    data = load_images(args)
    set_allocator_to_keep_memory()
    model = build_model(args, data.shape, data.classes).to(device)
    optimizer = build_optimizer(args, model.parameters())
    # All loaded beforehand. One batch over and over would be learnt by heart, and its tiny
    # gradients are slow.
    rows = torch.arange(len(data.train) // dist.get_world_size()).split(args.batch_size)
    batches = [
        load_batch(data.train, row, device, args.seed, 0)
        for row in rows
        if len(row) == args.batch_size
    ]

    for number in range(1, args.total_epochs + 1):
        dist.barrier()
        epoch = Epoch(args, number)
        for images, labels in batches:
            loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            epoch.add(loss)
        epoch.stop()
        epoch.record()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
