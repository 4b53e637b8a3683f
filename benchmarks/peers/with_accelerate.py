"""The usual recipe, distributed by Accelerate."""

import os

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from common import Epoch, start, usual_model
from per_sample import usual_dataset
from torch.utils.data import DataLoader


def main() -> None:
    args, device = start()
    accelerator = Accelerator(cpu=device.type == "cpu")
    model = usual_model(args)
    loader = DataLoader(usual_dataset(args.data), args.batch_size, shuffle=True, drop_last=True)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.Adam(model.parameters(), args.lr), loader
    )
    assert os.environ["WORLD_SIZE"] == "1" or isinstance(
        model, torch.nn.parallel.DistributedDataParallel
    )

    for number in range(1, args.total_epochs + 1):
        epoch = Epoch(args, number)
        for images, labels in loader:
            loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            epoch.add(loss)
        epoch.stop()
        epoch.record()
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main()
