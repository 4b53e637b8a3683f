"""rpc_parameter_server.py with one change: trainers load through per-sample transforms."""

import functools
from argparse import Namespace
from typing import Any

import rpc_parameter_server as example
import torch
from per_sample import usual_dataset
from torch.utils.data import DataLoader

dataset = functools.cache(usual_dataset)


def usual_batches(
    _data: Any, batches: torch.Tensor, _device: Any, args: Namespace, _epoch: int
) -> DataLoader:
    return DataLoader(dataset(args.data), batch_sampler=batches.tolist())


if __name__ == "__main__":
    args = example.arguments().parse()
    dataset(args.data)  # Read before the clock starts.
    example.load_batches = usual_batches
    example.main(args)
