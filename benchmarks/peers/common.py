"""What lesson 3's peers share: its flags, its model, the data set and its line of metrics."""

import json
import os
import time
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
from per_sample import usual_dataset
from torch import nn
from torch.utils.data import Dataset

import task
from support.runtime import LOOPBACK, Parser, count, local_device
from support.vision import MODELS

SHAPE = (1, 28, 28)
CLASSES = 10
FACTS = {"shape": SHAPE, "classes": list(range(CLASSES))}


def start() -> tuple[Namespace, torch.device]:
    parser = Parser(None)
    parser.add_argument("total_epochs", type=count)
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--cpu_settings", action="store_true")
    parser.add_argument("--light", action="store_true")
    parser.add_run()
    parser.add_workers()
    task.add_arguments(parser)
    parser.add_timeout()
    args = parser.parse()
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, LOOPBACK)
    device = local_device(
        args.device, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    )
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    torch.manual_seed(args.seed)
    return args, device


def join_group(device: torch.device) -> None:
    bound = None if device.type == "cpu" else device
    dist.init_process_group(dist.get_default_backend_for_device(device), device_id=bound)


def usual_model(args: Namespace) -> nn.Module:
    return MODELS[args.model](SHAPE, CLASSES, args.dropout)


class Light(Dataset):
    """The least that a Dataset can do for a sample, so that a loader's own cost shows most."""

    def __init__(self, source: Any) -> None:
        self.images = source.data.unsqueeze(1) / 127.5 - 1
        self.labels = source.targets.tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index], self.labels[index]


def ordinary_datasets(args: Namespace) -> tuple[Dataset, Dataset]:
    train = usual_dataset(args.data)
    test = usual_dataset(args.data, train=False)
    return (Light(train), Light(test)) if args.light else (train, test)


class Epoch:
    """Times an epoch as the lessons do: from its first batch until its loss is all-reduced."""

    def __init__(self, args: Namespace, number: int) -> None:
        self.args = args
        self.number = number
        self.steps = 0
        self.start = time.perf_counter()
        self.loss_sum = torch.zeros(())

    def add(self, loss: torch.Tensor) -> None:
        self.loss_sum = self.loss_sum + loss.detach()
        self.steps += 1

    def stop(self) -> None:
        if dist.is_initialized():
            dist.all_reduce(self.loss_sum)
        self.loss = self.loss_sum.item() / (self.steps * int(os.environ["WORLD_SIZE"]))
        self.seconds = time.perf_counter() - self.start

    def record(self, **scores: float) -> None:
        if os.environ["RANK"] == "0":
            samples = self.steps * self.args.batch_size * int(os.environ["WORLD_SIZE"])
            row = dict(
                epoch=self.number, step=self.steps * self.number, train_loss=self.loss, **scores
            )
            self.args.out.mkdir(parents=True, exist_ok=True)
            with open(self.args.out / "metrics.jsonl", "a") as file:
                print(json.dumps(row | {"samples_per_s": samples / self.seconds}), file=file)
            print(f"epoch {self.number} | train loss {self.loss:.4f}", flush=True)
