"""Lesson 1: train a Llama in one process. The other lessons must give the same model.

    python single_gpu.py

SIGTERM, SIGINT or SIGUSR1 makes it save, and exit with status 75. The same command carries on.
"""

from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import recipe
from llama import Config, Llama
from support.cli import Parser, one_line_errors
from support.devices import single_device
from support.export import export_model
from support.group_of_one import start_group_of_one
from support.layouts import choose_layout
from support.memory_plan import fit_in_memory, print_plan
from support.model_source import fill_weights, open_model
from support.sequences import Batch, load_text
from support.sharded_snapshots import ShardedSnapshots, claim_shared_directory
from support.stopping import StopVote
from support.token_log import TokenLog


def precision(device: torch.device, args: Namespace) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=args.precision == "bf16")


def train_step(
    model: Llama, optimizer: torch.optim.Optimizer, batch: Batch, args: Namespace
) -> tuple[float, float]:
    """Returns the sum of the tokens' losses, and the norm of the gradient."""
    total = torch.zeros(1, device=batch.device)
    for inputs, targets in batch.pieces:
        with precision(batch.device, args):
            loss = model(inputs, targets)
        (loss / batch.tokens).backward()  # The mean over the step's tokens, however it is split.
        total += loss.detach()
    grads: Any = [weight.grad for weight in model.parameters()]
    norm = nn.utils.get_total_norm(grads)
    if args.clip:
        nn.utils.clip_grads_with_norm_(model.parameters(), args.clip, norm)
    optimizer.step()
    optimizer.zero_grad()
    return total.item(), norm.item()


@torch.no_grad()
def evaluate(model: Llama, batches: Iterable[Batch], stop_if_signalled: Callable[[], None]) -> float:
    """The sum of the held-out tokens' losses."""
    total = 0.0
    for batch in batches:
        losses = torch.cat([model(inputs, targets) for inputs, targets in batch.pieces])
        total += losses.sum().item()
        stop_if_signalled()
    return total


@one_line_errors
def main(args: Namespace) -> None:
    if args.plan is not None:
        return print_plan(args)
    vote = StopVote()  # From here on, a signal means save and stop.
    device = single_device(args.device)
    start_group_of_one(device)
    vote.join(args.timeout)

    out, source = claim_shared_directory(args), open_model(args)
    layout = choose_layout(source.shape, 1, args)
    fit_in_memory(source.shape, layout, device, args)
    train_data, test_data, facts = load_text(source.tokenizer, layout, device, args)
    args.lr = args.lr or recipe.usual_rate(source.shape["hidden_size"], source.pretrained, args)

    with torch.device("meta"):  # Shapes without memory.
        model = Llama(Config(**source.shape), recompute=args.checkpoint_activations)
    for layer in model.layers.values() if args.compile else ():
        layer.compile()
    weights = dict(model.to_empty(device=device).named_parameters())
    optimizer = recipe.build_optimizer(weights.values(), args)
    snapshots = ShardedSnapshots(out, weights, optimizer, facts | {"shape": source.shape})
    progress = snapshots.load_newest()
    if not progress.step:
        fill_weights(weights, source, args.seed)
    log = TokenLog(out, progress, layout, device)

    def stop_if_signalled() -> None:
        if vote.result():
            snapshots.save(progress)
            vote.leave(progress)

    vote.begin_step()
    while True:
        if progress.owes_an_evaluation(args):  # First, so that a resume finishes one that was interrupted.
            with precision(device, args):
                log.evaluation(evaluate(model, test_data.in_order(), stop_if_signalled), test_data.tokens)
        if progress.step >= args.steps:
            break
        batch = train_data.shuffled(progress.sequences)
        rate = recipe.set_learning_rate(optimizer, progress.step, args)
        loss, norm = train_step(model, optimizer, batch, args)
        progress.advance(args.global_batch_size, batch.tokens, loss)
        log.step(loss, batch.tokens, rate, norm)
        if progress.step % args.save_every_steps == 0 or progress.step == args.steps:
            snapshots.save(progress, in_background=progress.step < args.steps)
        stop_if_signalled()

    with vote.at_rest(progress, save=lambda: None):  # The last step is saved already.
        export_model(weights, source, out, progress.step)
    log.finish()
    vote.close()
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    recipe.add_arguments(parser)
    return parser


if __name__ == "__main__":
    main(arguments().parse())
