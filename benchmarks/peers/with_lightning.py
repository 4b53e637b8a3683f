"""The usual recipe under Lightning.

With --tuned, Lightning gets everything that makes lesson 3 fast.
"""

import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import Epoch, start, usual_model
from lightning.pytorch.strategies import DDPStrategy
from per_sample import usual_dataset
from torch.utils.data import DataLoader

import task
from support.runtime import pin_to_own_cores, tune_process_for_cpu
from support.vision import load_images


class OurBatches:
    def __init__(self, args: Namespace, device: torch.device) -> None:
        self.args = args
        self.device = device
        self.data = load_images(args)
        self.epoch = 0
        self.rank = int(os.environ["RANK"])
        self.world_size = int(os.environ["WORLD_SIZE"])

    def __len__(self) -> int:
        return len(self.data.train) // (self.args.batch_size * self.world_size)

    def __iter__(self) -> Iterator[Any]:
        self.epoch += 1
        args = self.args
        batches = self.data.shuffled_batches(
            args.batch_size * self.world_size, args.seed, self.epoch
        )
        rows = batches[:, self.rank :: self.world_size]
        return (batch for batch, _ in self.data.load(self.data.train, rows, self.device, args))


class Classifier(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module, args: Namespace) -> None:
        super().__init__()
        self.model = model
        self.args = args

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.args.tuned:
            return task.build_optimizer(self.args, self)
        return torch.optim.Adam(self.parameters(), self.args.lr)

    def on_train_epoch_start(self) -> None:
        self.epoch = Epoch(self.args, self.current_epoch + 1)

    def training_step(self, batch: Any) -> torch.Tensor:
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        self.epoch.add(loss)
        return loss

    def on_train_epoch_end(self) -> None:
        self.epoch.stop()
        self.epoch.record()


def main() -> None:
    args, device = start()
    loader: Any
    if args.tuned:
        loader = OurBatches(args, device)
        tune_process_for_cpu(device)
        pin_to_own_cores(device)
        model = task.build_model(args, loader.data.facts)
    else:
        loader = DataLoader(usual_dataset(args.data), args.batch_size, shuffle=True, drop_last=True)
        model = usual_model(args)
    # Without a logger, checkpoints and a progress bar, all of which would only slow it down.
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        strategy=DDPStrategy(gradient_as_bucket_view=args.tuned),
        max_epochs=args.total_epochs,
        barebones=True,
    )
    trainer.fit(Classifier(model, args), loader)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
