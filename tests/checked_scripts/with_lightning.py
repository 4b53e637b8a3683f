"""Lightning's Trainer, on as many GPUs as it finds."""

import os
import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.1), nn.Linear(8, 2))

    def on_train_epoch_start(self):
        torch.manual_seed(100 * self.current_epoch + self.global_rank)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


lightning.seed_everything(0)
points = torch.randn(292, 6)
labels = (points.sum(1) > 0).long()
train = DataLoader(TensorDataset(points[:192], labels[:192]), int(sys.argv[1]), shuffle=True)
test = DataLoader(TensorDataset(points[192:], labels[192:]), 25)
saver = lightning.pytorch.callbacks.ModelCheckpoint("saves", save_last=True)
trainer = lightning.Trainer(
    accelerator="gpu", strategy="ddp", max_epochs=4, logger=False, callbacks=[saver]
)
last = "saves/last.ckpt"
trainer.fit(Task(), train, test, ckpt_path=last if os.path.exists(last) else None)
