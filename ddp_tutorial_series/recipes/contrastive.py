"""A contrastive loss, as CLIP's: every rank compares its samples with those of all ranks.

    torchrun --standalone --nproc-per-node 2 contrastive.py

Two towers learn to match the top half of a picture with its bottom half. The other halves in the
global batch are the negatives, so the ranks gather their embeddings, with gradients.
"""

import math
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import TensorDataset

import basics
import sample
from support.runtime import UsageError, one_line_errors

OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}


def make_data() -> tuple[Any, Any]:
    """Put your own Datasets of pairs here, such as a picture and its caption."""
    train = sample.images("train").tensors[0].chunk(2, dim=1)
    test = sample.images("t10k").tensors[0].chunk(2, dim=1)
    return TensorDataset(*train), TensorDataset(*test)


def make_tower() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(392, 256), nn.GELU(), nn.Linear(256, 64))


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query_tower = make_tower()
        self.key_tower = make_tower()
        self.log_scale = nn.Parameter(torch.tensor(math.log(10)))  # One over the temperature.

    def forward(self, queries: torch.Tensor, keys: torch.Tensor) -> tuple[torch.Tensor, ...]:
        queries = F.normalize(self.query_tower(queries), dim=1)
        keys = F.normalize(self.key_tower(keys), dim=1)
        # The scale is applied in here, because DDP looks for its weights in what forward returns.
        return queries * self.log_scale.exp().clamp(max=100), keys


class GatherRows(torch.autograd.Function):
    """From this rank's share of `total` rows to all of them. dist.all_gather has no gradient."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, total: int) -> torch.Tensor:
        sizes = [len(basics.share(total, rank)) for rank in range(dist.get_world_size())]
        # all_gather needs equal shapes. The padding is cut off again, or it would be a negative.
        padded = F.pad(rows, (0, 0, 0, max(sizes) - len(rows)))
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)  # Every rank's loss depends on this rank's rows.
        own = basics.share(len(gradient), dist.get_rank())
        return gradient[own.start : own.stop], None


def contrast(queries: torch.Tensor, keys: torch.Tensor, total: int) -> tuple[torch.Tensor, ...]:
    """For this rank's pairs among `total`: the summed loss, and how many queries found their key.

    Accumulation would change this loss: a micro-batch has fewer negatives than the whole batch.
    """
    all_queries = GatherRows.apply(queries, total)
    all_keys = GatherRows.apply(keys, total)
    own = basics.share(total, dist.get_rank())
    targets = torch.arange(own.start, own.stop, device=queries.device)
    # Only this rank's rows of the two matrices, so that their memory is shared out too.
    by_query = queries @ all_keys.T
    by_key = keys @ all_queries.T
    query_loss = F.cross_entropy(by_query, targets, reduction="sum")
    key_loss = F.cross_entropy(by_key, targets, reduction="sum")
    return (query_loss + key_loss) / 2, (by_query.argmax(dim=1) == targets).sum()


@torch.no_grad()
def evaluate(module: nn.Module, test: Any, device: torch.device, args: Namespace) -> list[float]:
    """The mean loss and the accuracy, with all other held-out pairs as the negatives."""
    basics.share_buffers(module)
    module.eval()
    loader = basics.held_out_loader(test, args)
    embedded = [module(queries.to(device), keys.to(device)) for queries, keys in loader]
    module.train()
    queries = torch.cat([queries for queries, _ in embedded])
    keys = torch.cat([keys for _, keys in embedded])
    loss_sum, correct = contrast(queries, keys, len(test))
    dist.all_reduce(loss_sum)
    dist.all_reduce(correct)
    return [loss_sum.item() / len(test), correct.item() / len(test)]


@one_line_errors
def main(args: Namespace) -> None:
    device = basics.ddp_setup(args)
    run = basics.Run(args)
    basics.seed_from(args.seed)
    train, test = make_data()
    if len(test) < dist.get_world_size():
        raise UsageError(f"{len(test)} held-out pairs leave some ranks without one. Give more.")

    module = TwoTowers().to(device)
    model = DDP(module)
    queries, keys = torch.utils.data.default_collate([train[0], train[1]])
    basics.warm_up(model, queries.to(device), keys.to(device))
    optimizer = OPTIMIZERS[args.optimizer](module.parameters(), lr=args.lr)

    parts = {"MODEL_STATE": module, "OPTIMIZER_STATE": optimizer}
    run.resume(parts, *basics.identify(train, test, args))

    def evaluate_if_due() -> None:
        if run.evaluation_is_due:
            with run.evaluating():
                test_loss, accuracy = evaluate(module, test, device, args)
            run.report(test_loss=test_loss, test_accuracy=accuracy)
            run.save()

    evaluate_if_due()
    # DDP divides the gradients by the world size. Undo that, and divide by the global batch.
    scale = dist.get_world_size() / args.global_batch_size
    for queries, keys in run.steps(basics.training_loader(train, run.step, args)):
        queries, keys = model(queries.to(device), keys.to(device))
        loss_sum, _ = contrast(queries, keys, args.global_batch_size)
        loss = loss_sum * scale
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.finish_step(train_loss=loss)
        evaluate_if_due()

    run.save_weights(module.state_dict())
    run.close()


if __name__ == "__main__":
    main(basics.arguments(__doc__, steps=300, rates={"adam": 0.002, "sgd": 0.05}).parse())
