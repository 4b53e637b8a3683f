"""Fine-tune a Hugging Face language model on chat data, with FSDP2, and with LoRA if you like.

    torchrun --standalone --nproc-per-node 2 finetune.py \\
        --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora_rank 16

SIGTERM, SIGINT or SIGHUP makes it save, and exit with status 75. The same command carries on.
"""

from typing import Any

import flags
import job
import torch
import torch.distributed as dist
import torch.nn.functional as F
from balance import balance_coefficient, balance_loss
from examples import Example, sequences_of
from packing import count_learned, count_tokens, deal, predict
from run import Run
from template import Sequence


def own_rows(run: Run, sequences: list[Sequence]) -> list[list[Sequence]]:
    lengths = [len(tokens) for tokens, _ in sequences]
    return deal(sequences, lengths, run.args.seq_len, run.packed)


def train_step(run: Run, examples: list[Example], balance: float) -> None:
    sequences = sequences_of(examples)
    learned = count_learned(sequences)  # Over all ranks.
    # For dropout. Random state that follows from the position needs no saving.
    torch.manual_seed(hash((run.args.seed, run.progress.step, dist.get_rank())) % 2**63)
    run.model.train()
    total = torch.zeros((), device=run.device)
    for row in own_rows(run, sequences):  # Gradients accumulate over the rows.
        prediction = predict(run.model, row, run.device, with_routers=balance > 0)
        loss = F.cross_entropy(prediction.logits, prediction.targets, reduction="sum")
        total += loss.detach()
        if balance:
            loss = loss + balance * balance_loss(run.model, prediction.router_logits, row)
        # FSDP divides the gradients by the world size. Undo that, and divide by the step's learned
        # tokens instead, because the ranks have different numbers of them.
        (loss * (dist.get_world_size() / learned)).backward()
    dist.all_reduce(total)
    run.update({"loss": (total.item(), learned)}, count_tokens(sequences))


@torch.no_grad()
def evaluate(run: Run) -> dict[str, Any]:
    """The mean loss of the held-out learned tokens, and their number."""
    run.model.eval()
    total = 0.0
    learned = 0
    for examples in run.test_batches():
        sequences = sequences_of(examples)
        loss = torch.zeros((), device=run.device)
        for row in own_rows(run, sequences):
            prediction = predict(run.model, row, run.device)
            loss += F.cross_entropy(prediction.logits, prediction.targets, reduction="sum")
        dist.all_reduce(loss)
        total += loss.item()
        learned += count_learned(sequences)
    return {"test_loss": total / learned, "test_count": learned}


def main() -> None:
    run = Run(flags.parse("finetune", __doc__))
    balance = balance_coefficient(run.model)
    if balance:
        job.say(f"adding {balance:g} times the load-balancing loss, as the model's config asks")
    run.resume()
    run.evaluate_and_save(evaluate)
    for step in range(run.progress.step, run.args.steps):
        train_step(run, run.examples_of_step(step), balance)
        run.evaluate_and_save(evaluate)
    run.export()


if __name__ == "__main__":
    with job.one_line_errors():
        main()
    job.leave(0)
