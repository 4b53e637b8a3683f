"""The usual recipe: per-sample transforms, DataLoader, DistributedSampler, and DDP and Adam as they
come.

With --tuned it has lesson 3's model, optimizer and DDP options, and with --cpu_settings those of
the process.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import CLASSES, SHAPE, Epoch, join_group, ordinary_datasets, start, usual_model
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from support.runtime.process import pin_to_own_cores, tune_process_for_cpu
from support.vision import build_model, build_optimizer, set_learning_rate


def main() -> None:
    args, device = start()
    if args.cpu_settings:
        tune_process_for_cpu(device)
        pin_to_own_cores(device)
    join_group(device)
    train, test = ordinary_datasets(args)
    sampler: DistributedSampler = DistributedSampler(train)
    loader = DataLoader(
        train, args.batch_size, sampler=sampler, drop_last=True, pin_memory=device.type != "cpu"
    )
    test_loader = DataLoader(test, args.batch_size, sampler=DistributedSampler(test, shuffle=False))
    module = build_model(args, SHAPE, ["class"] * CLASSES) if args.tuned else usual_model(args)
    model = DDP(module.to(device), gradient_as_bucket_view=args.tuned)
    weights = model.parameters()
    optimizer = build_optimizer(args, weights) if args.tuned else torch.optim.Adam(weights, args.lr)

    for number in range(1, args.total_epochs + 1):
        epoch = Epoch(args, number)
        sampler.set_epoch(number)
        model.train()
        for images, labels in loader:
            set_learning_rate(
                optimizer, args, (number - 1 + epoch.steps / len(loader)) / args.total_epochs
            )
            loss = F.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            epoch.add(loss)
        epoch.stop()

        model.eval()
        with torch.no_grad():
            right = torch.cat(
                [model(x.to(device)).argmax(dim=1) == y.to(device) for x, y in test_loader]
            )
        share = right.float().mean() / dist.get_world_size()
        dist.all_reduce(share)
        epoch.record(test_accuracy=share.item())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
