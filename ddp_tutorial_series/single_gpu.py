"""Lesson 1: train and evaluate in one process, on any accelerator or the CPU.

python single_gpu.py
"""

from argparse import Namespace

import torch
from torch import nn
from torch.optim import Optimizer

import task
from support.data import Data, add_up, join_samples, losses_and_counts
from support.reporting import Progress, StepLog, print_layout
from support.runtime import (
    Parser,
    count,
    one_line_errors,
    refuse_copies,
    seed_from,
    single_device,
    tune_process_for_cpu,
)
from support.saving import RunDirectory, scaled_learning_rate


def mean_count(counts: torch.Tensor, global_batch: int) -> torch.Tensor:
    """For a task that counts tokens or pixels: how many a sample of this step has, on average."""
    total = counts.sum(dtype=torch.float32)
    return total.where(total > 0, 1) / global_batch


def train(
    model: nn.Module,
    optimizer: Optimizer,
    data: Data,
    progress: Progress,
    device: torch.device,
    args: Namespace,
) -> None:
    """Train for one epoch."""
    global_batch = args.batch_size
    batches = data.shuffled_batches(global_batch, args.seed, progress.epoch)
    loader = data.load(data.train, batches, device, args, progress.epoch)
    # Summed on the device: reading a loss with .item() would make every step wait for it.
    loss_sum = torch.zeros((), device=device)
    log = StepLog(progress, len(batches), args.total_epochs, args)

    model.train()
    for batch, size in loader:
        done = progress.done(args.total_epochs, len(data.train))
        for group in optimizer.param_groups:
            group["lr"] = scaled_learning_rate(group, task.schedule(args, done))
        losses, counts = losses_and_counts(task.losses(model, batch), size)
        loss = losses.mean()
        if counts is not None:
            loss = loss / mean_count(counts, global_batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss_sum.add_(loss.detach(), alpha=size)
        progress.advance(global_batch)
        log.add(loss, optimizer)

    progress.add_loss(loss_sum.item())


@torch.no_grad()
def evaluate(
    model: nn.Module, data: Data, device: torch.device, args: Namespace
) -> dict[str, float]:
    """Score every held-out sample once."""
    samples = torch.arange(len(data.test))
    loader = data.load(data.test, samples.split(args.batch_size), device, args)

    model.eval()
    totals = add_up(task.totals(model, batch) | {"test_count": size} for batch, size in loader)
    seen = int(totals.pop("test_count"))
    return task.scores(join_samples(totals, seen), seen) | {"test_count": seen}


def load_data(device: torch.device, args: Namespace) -> Data:
    seed_from(device, args.seed)  # So that a random split is the same every time.
    return task.load_data(args)


def build(data: Data, device: torch.device, args: Namespace) -> tuple[nn.Module, Optimizer]:
    torch.manual_seed(args.seed)
    module = task.build_model(args, data.facts).to(device)
    optimizer = task.build_optimizer(args, module)
    data.try_scoring(task, module, device, args)
    return module, optimizer


@one_line_errors
def main(args: Namespace) -> None:
    refuse_copies("Run it with python, or move on to multigpu_torchrun.py.")
    device = single_device(args.device)
    tune_process_for_cpu(device)
    print_layout(device, args.batch_size)

    data = load_data(device, args)
    out = RunDirectory(args, data.facts)
    model, optimizer = build(data, device, args)

    progress = Progress()
    while progress.epochs_run < args.total_epochs:
        train(model, optimizer, data, progress, device, args)
        if progress.epoch % args.save_every == 0 or progress.epoch == args.total_epochs:
            # First, so that a failed evaluation costs no training.
            out.save_checkpoint(model.state_dict())
        scores = evaluate(model, data, device, args)
        progress.finish_epoch(**scores)
        out.log_epoch(progress)


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument(
        "total_epochs", nargs="?", type=count, default=5, help="epochs to train in all"
    )
    parser.add_argument("save_every", nargs="?", type=count, default=1, help="epochs between saves")
    parser.add_run()
    parser.add_workers()
    parser.add_timeout()
    task.add_arguments(parser)
    return parser


if __name__ == "__main__":
    main(arguments().parse())
