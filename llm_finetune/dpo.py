"""Direct preference optimization (DPO): make chosen replies likelier than rejected ones.

    torchrun --standalone --nproc-per-node 2 dpo.py \\
        --model HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl --lora_rank 16

A pair's gap is log p(chosen) - log p(rejected). Its margin is how far training has widened that
beyond the gap of the reference, which is --model as it came. So every margin starts at 0.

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
from snapshots import early_reference


def own_micro_batches(run: Run, pairs: list[Example]) -> list[list[Example]]:
    """A pair's loss needs both of its replies, so they share a rank and a pass of the model."""
    lengths = [count_tokens(pair.sequences) for pair in pairs]
    return deal(pairs, lengths, run.args.seq_len, run.packed)


def gaps_of(run: Run, pairs: list[Example]) -> torch.Tensor:
    replies = [reply for pair in pairs for reply in pair.replies]  # Chosen, rejected, chosen, ...
    log_p = log_probabilities(run.model, replies, run.device, run.packed)
    return log_p[0::2] - log_p[1::2]


@torch.no_grad()
def compute_reference(run: Run) -> None:
    """One number for each pair that the run will meet, so that no second model is needed.

    They are saved, so a resume computes only those that are missing.
    """
    began = time.monotonic()
    progress = run.progress
    progress.reference |= early_reference(progress, run.out)
    steps = range(min(run.args.steps, run.steps_per_epoch))  # Later epochs have the same pairs.
    batches = itertools.chain(run.test_batches(), map(run.examples_of_step, steps))
    for number, pairs in enumerate(batches, 1):
        if all(pair.key in progress.reference for pair in pairs):
            continue
        gaps = {}
        for micro_batch in own_micro_batches(run, pairs):
            for pair, gap in zip(micro_batch, gaps_of(run, micro_batch).tolist(), strict=True):
                gaps[pair.key] = gap
        progress.reference |= job.merged_over_ranks(gaps)
        if number % run.args.log_every == 0:
            job.say(f"  computing the reference: {len(progress.reference):,} pairs done")
        if number % run.args.save_every_steps == 0:
            run.save()
        run.stop_if_signalled()
    job.say(f"The reference took {time.monotonic() - began:.1f} s.")


def loss_and_wins(run: Run, pairs: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of the pairs' losses, and how many have a positive margin."""
    reference = [run.progress.reference[pair.key] for pair in pairs]
    margins = gaps_of(run, pairs) - torch.tensor(reference, device=run.device)
    return -F.logsigmoid(run.args.beta * margins).sum(), (margins > 0).sum()


def train_step(run: Run, pairs: list[Example]) -> None:
    totals = torch.zeros(2, device=run.device)
    for micro_batch in own_micro_batches(run, pairs):  # Gradients accumulate over these.
        loss, wins = loss_and_wins(run, micro_batch)
        # FSDP divides the gradients by the world size. Undo that, and divide by the step's pairs
        # instead, because the ranks have different numbers of them.
        (loss * (dist.get_world_size() / len(pairs))).backward()
        totals += torch.stack([loss.detach(), wins])
    dist.all_reduce(totals)
    total_loss, total_wins = totals.tolist()
    sums = {"loss": (total_loss, len(pairs)), "accuracy": (total_wins, len(pairs))}
    run.update(sums, count_tokens(sequences_of(pairs)))  # The optimizer's step.


@torch.no_grad()
def evaluate(run: Run) -> dict[str, Any]:
    totals = torch.zeros(2, device=run.device)
    for pairs in run.test_batches():
        for micro_batch in own_micro_batches(run, pairs):
            totals += torch.stack(loss_and_wins(run, micro_batch))
    dist.all_reduce(totals)
    loss, accuracy = (totals / len(run.test)).tolist()
    return {"test_loss": loss, "test_accuracy": accuracy, "test_count": len(run.test)}


def main() -> None:
    run = Run(flags.parse("dpo", __doc__))
    run.model.eval()  # No dropout.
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
