"""Group relative policy optimization (GRPO): sample replies, and make the better ones likelier.

    torchrun --standalone --nproc-per-node 2 grpo.py \\
        --model HuggingFaceTB/SmolLM2-135M-Instruct --data prompts.jsonl --score reward.py

The loss is -advantage * log p(token), averaged over all reply tokens of the step, as in DAPO. A
mean within each reply would punish each token of a long, bad reply less than that of a short one.
Each batch of replies makes one update, so PPO's ratio is 1 and there is nothing to clip. There is
no KL penalty, and so no reference model. The loss does not show progress: the reward does.

Dropout stays off, so that the model that learns is the one that sampled.
"""

import statistics
from typing import Any

import flags
import job
import torch
import torch.distributed as dist
from examples import Example
from packing import count_tokens, deal, log_probabilities
from run import Run
from scoring import Reply
from template import IGNORED, Sequence


def sample_groups(run: Run, prompts: list[Example]) -> list[list[Reply]]:
    """--group_size rewarded replies for each prompt, on every rank.

    The ranks share the replies, not the groups, so nothing has to divide by anything. A reply has
    a seed of its own, so it is the same whichever rank samples it, and after a resume.
    """
    size = run.args.group_size
    questions = []
    seeds = []
    for prompt_number, prompt in enumerate(prompts):
        for reply_number in range(size):
            questions.append(prompt.question)
            position = (run.args.seed, run.progress.step, prompt_number, reply_number)
            seeds.append(hash(position) % 2**63)
    replies = run.scored_replies(questions, seeds)
    return [replies[start : start + size] for start in range(0, len(replies), size)]


def advantages_of(group: list[Reply]) -> list[float]:
    """How much better each reply is than its group. With equal rewards, all are exactly 0."""
    rewards = [reply.score for reply in group]
    mean = statistics.mean(rewards)
    spread = statistics.stdev(rewards) + 1e-4  # So that a tie does not divide by 0.
    return [(reward - mean) / spread for reward in rewards]


def as_sequence(reply: Reply) -> Sequence:
    """Just what was sampled: an empty reply is its end token, and one that was cut has none."""
    prompt = reply.question.prompt
    return prompt + reply.tokens, [IGNORED] * len(prompt) + reply.tokens


def train_step(run: Run, groups: list[list[Reply]]) -> None:
    replies = [reply for group in groups for reply in group]
    advantages = [advantage for group in groups for advantage in advantages_of(group)]
    reply_tokens = sum(len(reply.tokens) for reply in replies)

    # A reply with no advantage has no gradient, so it needs no pass of the model.
    useful = [(reply, value) for reply, value in zip(replies, advantages, strict=True) if value]
    if not useful and run.progress.step % run.args.log_every == 0:
        job.say(
            "note: every group is tied, so this step learns nothing. "
            "samples.jsonl shows whether the replies need another --score or more --reply_tokens."
        )
    lengths = [len(reply.question.prompt) + len(reply.tokens) for reply, _ in useful]
    total = torch.zeros((), device=run.device)
    for micro_batch in deal(useful, lengths, run.args.seq_len, run.packed):  # This rank's share.
        each_alone = [[as_sequence(reply)] for reply, _ in micro_batch]
        log_p = log_probabilities(
            run.model, each_alone, run.device, run.packed, run.args.temperature
        )
        advantage = torch.tensor([value for _, value in micro_batch], device=run.device)
        loss = -(advantage * log_p).sum()
        # FSDP divides the gradients by the world size. Undo that, and divide by the step's reply
        # tokens instead, because the ranks have different numbers of them.
        (loss * (dist.get_world_size() / reply_tokens)).backward()
        total += loss.detach()
    dist.all_reduce(total)

    sums = {
        "loss": (total.item(), reply_tokens),
        "score": (sum(reply.score for reply in replies), len(replies)),
        "reply_length": (reply_tokens, len(replies)),
        "cut_share": (sum(reply.is_cut for reply in replies), len(replies)),
        "tied_share": (sum(not any(advantages_of(group)) for group in groups), len(groups)),
    }
    run.update(sums, count_tokens([*map(as_sequence, replies)]))  # The optimizer's step.


def evaluate(run: Run) -> dict[str, Any]:
    """There is no held-out loss. `run` adds test_score, the reward of the likeliest replies."""
    return {"train_score": None, "test_loss": None, "test_count": len(run.scorer.questions)}


def main() -> None:
    run = Run(flags.parse("grpo", __doc__))
    run.model.eval()  # No dropout.
    run.resume()
    run.evaluate_and_save(evaluate)
    for step in range(run.progress.step, run.args.steps):
        groups = sample_groups(run, run.examples_of_step(step))
        train_step(run, groups)
        run.evaluate_and_save(evaluate)
    run.export()


if __name__ == "__main__":
    with job.one_line_errors():
        main()
    job.leave(0)
