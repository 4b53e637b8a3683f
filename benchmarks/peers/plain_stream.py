"""stream.py's job on a plain IterableDataset: its own shards for each rank, and a shuffle buffer.

Its batches change with the world size, and it neither saves nor evaluates.
"""

import itertools
import json
import random
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import stream
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

import basics


class Shards(IterableDataset):
    def __init__(self, paths: list[Path], buffer_size: int) -> None:
        self.paths = paths
        self.buffer_size = buffer_size

    def in_order(self) -> Iterator[dict[str, bytes]]:
        while True:
            for path in random.sample(self.paths, len(self.paths)):
                with tarfile.open(path, "r:") as tar:
                    for _, members in itertools.groupby(tar, lambda m: m.name.partition(".")[0]):
                        read: Any = tar.extractfile
                        yield {m.name.partition(".")[2]: read(m).read() for m in members}

    def __iter__(self) -> Iterator[Any]:
        samples = self.in_order()
        buffer = list(itertools.islice(samples, self.buffer_size))
        for fields in samples:
            place = random.randrange(len(buffer))
            yield stream.decode(buffer[place], 10)
            buffer[place] = fields


if __name__ == "__main__":
    args = stream.arguments().parse()
    device = basics.ddp_setup(args)
    world_size = dist.get_world_size()
    paths = stream.list_shards(args.data)[dist.get_rank() :: world_size]
    shards = Shards(paths, args.buffer_size * args.lanes // world_size)
    model = DDP(stream.make_model(10).to(device))
    optimizer = stream.OPTIMIZERS[args.optimizer](model.parameters(), lr=args.lr)
    loader = DataLoader(shards, args.global_batch_size // world_size)
    for step, (inputs, labels) in enumerate(itertools.islice(loader, args.steps), 1):
        loss = F.cross_entropy(model(inputs.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % args.eval_every == 0 and dist.get_rank() == 0:
            print(f"step {step} | train loss {loss.item():.4g}", flush=True)
            with open(args.out / "metrics.jsonl", "a") as file:
                print(json.dumps({"step": step, "train_loss": loss.item()}), file=file)
    dist.barrier()
    dist.destroy_process_group()
