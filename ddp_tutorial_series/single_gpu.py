"""Lesson 1: train and evaluate in one process, on any accelerator or the CPU.

python single_gpu.py
"""

from argparse import Namespace

import torch
from torch import nn
from torch.optim import Optimizer

import task
from support import process
from support.cli import Parser, count, one_line_errors, refuse_copies
from support.data import Data, add_up, one_each
from support.devices import announce, single_device
from support.progress import Progress, scale_learning_rates, seed_from
from support.run_directory import RunDirectory
from support.step_log import StepLog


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
        scale_learning_rates(optimizer, task.schedule(args, progress.done(args.total_epochs, len(data.train))))
        loss = one_each(task.losses(model, batch), size).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss_sum.add_(loss.detach(), alpha=size)
        progress.advance(global_batch)
        log.add(loss, optimizer)

    progress.add_loss(loss_sum.item())


@torch.no_grad()
def evaluate(model: nn.Module, data: Data, device: torch.device, args: Namespace) -> dict[str, float]:
    """Score every held-out sample once."""
    samples = torch.arange(len(data.test))
    loader = data.load(data.test, samples.split(args.batch_size), device, args)

    model.eval()
    totals = add_up(task.totals(model, batch) | {"test_count": size} for batch, size in loader)
    seen = int(totals.pop("test_count"))
    return task.scores(totals, seen) | {"test_count": seen}


@one_line_errors
def main(args: Namespace) -> None:
    refuse_copies("Run it with python, or move on to multigpu_torchrun.py.")
    device = single_device(args.device)
    process.tune_process_for_cpu(device)
    announce(device, args.batch_size)

    seed_from(device, args.seed)  # A random split or generated data is then the same every time.
    data = task.load_data(args)
    out = RunDirectory(args, data.facts)
    torch.manual_seed(args.seed)
    module = task.build_model(args, data.facts).to(device)
    optimizer = task.build_optimizer(args, module)
    data.try_scoring(task, module, device, args)
    progress = Progress()

    while progress.epochs_run < args.total_epochs:
        train(module, optimizer, data, progress, device, args)
        if progress.epoch % args.save_every == 0 or progress.epoch == args.total_epochs:
            out.save_checkpoint(module.state_dict())  # First, so that a failed evaluation costs nothing.
        progress.finish_epoch(**evaluate(module, data, device, args))
        out.log_epoch(progress)


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("total_epochs", nargs="?", type=count, default=5, help="epochs to train in all")
    parser.add_argument("save_every", nargs="?", type=count, default=1, help="epochs between saves")
    parser.add_run()
    parser.add_workers()
    parser.add_timeout()
    task.add_arguments(parser)
    return parser


if __name__ == "__main__":
    main(arguments().parse())
