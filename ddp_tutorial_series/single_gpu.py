"""Lesson 1: train and evaluate in one process, on any accelerator or the CPU.

python single_gpu.py
"""

from argparse import Namespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from support.cli import Parser, count
from support.console import announce, show_progress
from support.devices import single_device
from support.errors import one_line_errors
from support.image_data import ImageData
from support.images import add_image_arguments, load_data
from support.job import refuse_copies
from support.loading import load_batches
from support.memory import keep_freed_memory
from support.models import build_model, build_optimizer, set_learning_rate
from support.progress import Progress
from support.results import Results
from support.shuffle import shuffled_batches


def train(
    model: nn.Module,
    optimizer: Optimizer,
    data: ImageData,
    progress: Progress,
    device: torch.device,
    args: Namespace,
) -> None:
    """Train for one epoch."""
    global_batch = args.batch_size
    batches = shuffled_batches(len(data.train), global_batch, args.seed, progress.epoch)
    loader = load_batches(data.train, batches, device, args, progress.epoch)
    # Summed on the device: reading a loss with .item() would make every step wait for it.
    loss_sum = torch.zeros((), device=device)

    model.train()
    for images, labels in show_progress(loader, len(batches), progress.epoch):
        epochs_done = progress.epochs_run + progress.samples / len(data.train)
        set_learning_rate(optimizer, args, epochs_done / args.total_epochs)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss_sum.add_(loss.detach(), alpha=len(labels))
        progress.advance(global_batch)

    progress.add_loss(loss_sum.item())


@torch.no_grad()
def evaluate(model: nn.Module, data: ImageData, device: torch.device, args: Namespace) -> dict[str, float]:
    """Score every held-out image once."""
    samples = torch.arange(len(data.test))
    loss_sum = torch.zeros((), device=device)
    counts = torch.zeros(2, dtype=torch.int64, device=device)

    model.eval()
    for images, labels in load_batches(data.test, samples.split(args.batch_size), device, args):
        logits = model(images)
        loss_sum += F.cross_entropy(logits, labels, reduction="sum")
        counts[0] += (logits.argmax(dim=1) == labels).sum()
        counts[1] += len(labels)

    correct, seen = counts.tolist()
    return {"test_loss": loss_sum.item() / seen, "test_accuracy": correct / seen, "test_count": seen}


@one_line_errors
def main(args: Namespace) -> None:
    refuse_copies("Run it with python, or move on to multigpu_torchrun.py.")
    device = single_device(args.device)
    announce(device, args.batch_size)

    data = load_data(args)
    keep_freed_memory()
    results = Results(args, data.facts)
    torch.manual_seed(args.seed)
    module = build_model(args, data.shape, data.classes).to(device)
    optimizer = build_optimizer(args, module.parameters())
    progress = Progress()

    while progress.epochs_run < args.total_epochs:
        train(module, optimizer, data, progress, device, args)
        results.record(progress, evaluate(module, data, device, args))
        if progress.epochs_run % args.save_every == 0 or progress.epochs_run == args.total_epochs:
            results.save_checkpoint(module.state_dict())


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("total_epochs", nargs="?", type=count, default=5, help="epochs to train in all")
    parser.add_argument("save_every", nargs="?", type=count, default=1, help="epochs between saves")
    add_image_arguments(parser)
    return parser


if __name__ == "__main__":
    main(arguments().parse())
