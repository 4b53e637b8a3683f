"""The hardware's limit: lesson 3's computation on every rank, with no loading and no DDP."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import Epoch, join_group, start

import task
from support.runtime import tune_process_for_cpu
from support.vision import load_images


def main() -> None:
    args, device = start()
    join_group(device)
    data = load_images(args)
    tune_process_for_cpu(device)
    model = task.build_model(args, data.facts).to(device)
    optimizer = task.build_optimizer(args, model)
    # All loaded beforehand. One batch over and over would be learnt by heart, and its tiny
    # gradients are slow.
    rows = torch.arange(len(data.train) // dist.get_world_size()).split(args.batch_size)
    batches = [
        batch
        for batch, size in data.load(data.train, rows, device, args)
        if size == args.batch_size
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
