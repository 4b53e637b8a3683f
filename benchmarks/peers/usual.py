"""The usual recipe: per-sample transforms, DataLoader, DistributedSampler, and DDP and Adam as they
come.

With --tuned it has lesson 3's model, optimizer and DDP options, and with --cpu_settings those of
the process.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import FACTS, Epoch, join_group, ordinary_datasets, start, usual_model
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

import task
from support.runtime import pin_to_own_cores, tune_process_for_cpu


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
    module = task.build_model(args, FACTS) if args.tuned else usual_model(args)
    model = DDP(module.to(device), gradient_as_bucket_view=args.tuned)
    weights = model.parameters()
    optimizer = (
        task.build_optimizer(args, model) if args.tuned else torch.optim.Adam(weights, args.lr)
    )

    for number in range(1, args.total_epochs + 1):
        epoch = Epoch(args, number)
        sampler.set_epoch(number)
        model.train()
        for images, labels in loader:
            done = (number - 1 + epoch.steps / len(loader)) / args.total_epochs
            optimizer.param_groups[0]["lr"] = args.lr * task.schedule(args, done)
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
