"""expert_parallel.py, noting how much a rank holds of the experts' weights and AdamW's moments."""

from argparse import Namespace
from typing import Any

import expert_parallel as lesson
import torch
import torch.distributed as dist
from figures import report

train_step = lesson.train_step


def watched_step(model: Any, optimizer: Any, batch: Any, args: Namespace) -> Any:
    result = train_step(model, optimizer, batch, args)
    tensors = []
    for name, weight in model.named_parameters():
        if ".experts." in name:
            moments = optimizer.state[weight]
            tensors += [weight, moments["exp_avg"], moments["exp_avg_sq"]]
    held = torch.tensor(sum(tensor.to_local().untyped_storage().nbytes() for tensor in tensors))
    dist.all_reduce(held, dist.ReduceOp.MAX)
    report(args.out, experts_mb=held.item() / 1e6 / dist.get_world_size())
    return result


if __name__ == "__main__":
    lesson.train_step = watched_step
    lesson.main(lesson.arguments().parse())
