"""Direct preference optimization (DPO): make chosen replies likelier than rejected ones.

    torchrun --standalone --nproc-per-node 2 dpo.py \\
        --model HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl --lora_rank 16

A pair's log-ratio is log p(chosen) - log p(rejected). Its margin is how far training has raised
that above the log-ratio of the reference, which is --model as it came.

Dropout stays off, or the model would differ from the reference before it had learned anything.
"""

import itertools
import time
from typing import Any

import flags
import job
import torch
import torch.distributed as dist
import torch.nn.functional as F
from examples import Example, sequences_of
from packing import count_tokens, deal, log_probabilities
from run import Run


def own_rows(run: Run, pairs: list[Example]) -> list[list[Example]]:
    """A pair's loss needs both of its replies, so they share a rank and a pass of the model."""
    lengths = [count_tokens(pair.sequences) for pair in pairs]
    return deal(pairs, lengths, run.args.seq_len, run.packed)


def log_ratios(run: Run, row: list[Example]) -> torch.Tensor:
    replies = [reply for pair in row for reply in pair.replies]  # Chosen, rejected, chosen, ...
    log_p = log_probabilities(run.model, replies, run.device, run.packed)
    return log_p[0::2] - log_p[1::2]


@torch.no_grad()
def compute_reference(run: Run) -> None:
    """One number for each pair that the run will meet, so that no second model is needed.

    Snapshots hold them. A resume computes only those that a longer run adds.
    """
    began = time.monotonic()
    reference = run.progress.reference
    steps = range(min(run.args.steps, run.steps_per_epoch))
    batches = itertools.chain(run.test_batches(), map(run.examples_of_step, steps))
    for number, pairs in enumerate(batches):
        if all(pair.key in reference for pair in pairs):
            continue
        if number % run.args.log_every == 0:
            job.say(f"  computing the reference: {len(reference):,} pairs done")
        own = {}
        for row in own_rows(run, pairs):
            for pair, log_ratio in zip(row, log_ratios(run, row).tolist(), strict=True):
                own[pair.key] = log_ratio
        reference |= job.merged_over_ranks(own)
        run.stop_if_signalled()
    job.say(f"The reference took {time.monotonic() - began:.1f} s.")


def loss_and_wins(run: Run, row: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of the pairs' losses, and how many have a positive margin."""
    reference = [run.progress.reference[pair.key] for pair in row]
    margins = log_ratios(run, row) - torch.tensor(reference, device=run.device)
    return -F.logsigmoid(run.args.beta * margins).sum(), (margins > 0).sum()


def train_step(run: Run, pairs: list[Example]) -> None:
    totals = torch.zeros(2, device=run.device)
    for row in own_rows(run, pairs):  # Gradients accumulate over the rows.
        loss, wins = loss_and_wins(run, row)
        # FSDP divides the gradients by the world size. Undo that, and divide by the step's pairs
        # instead, because the ranks have different numbers of them.
        (loss * (dist.get_world_size() / len(pairs))).backward()
        totals += torch.stack([loss.detach(), wins])
    dist.all_reduce(totals)
    total_loss, total_wins = totals.tolist()
    sums = {"loss": (total_loss, len(pairs)), "accuracy": (total_wins, len(pairs))}
    run.update(sums, count_tokens(sequences_of(pairs)))


@torch.no_grad()
def evaluate(run: Run) -> dict[str, Any]:
    totals = torch.zeros(2, device=run.device)
    for pairs in run.test_batches():
        for row in own_rows(run, pairs):
            totals += torch.stack(loss_and_wins(run, row))
    dist.all_reduce(totals)
    loss, accuracy = (totals / len(run.test)).tolist()
    return {"test_loss": loss, "test_accuracy": accuracy, "test_count": len(run.test)}


def main() -> None:
    run = Run(flags.parse("dpo", __doc__))
    run.model.eval()
    compute_reference(run)  # Before a snapshot's weights replace those of --model.
    run.resume()
    run.evaluate_and_save(evaluate)
    for step in range(run.progress.step, run.args.steps):
        train_step(run, run.examples_of_step(step))
        run.evaluate_and_save(evaluate)
    run.export()


if __name__ == "__main__":
    with job.one_line_errors():
        main()
    job.leave(0)
