"""What the three training scripts do alike: start, update, evaluate, save, stop and export."""

import functools
import json
import math
import signal
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import flags
import job
import scoring
import torch
import torch.distributed as dist
import weights
from adapter import Adapter, read_adapter
from examples import Example, load_examples, show
from export import export_adapter, export_model, stop_tokens
from job import say
from lora import whole
from packing import try_packing
from progress import Log, Sums
from results import RunDirectory
from sharding import build, set_up
from snapshots import REWARD, find_progress, load, save
from template import Template, add_markers
from torch import nn
from torch.optim import Optimizer

from support.checkpoints import is_whole
from support.runtime import UsageError
from support.stopping import STOP_SIGNALS


def build_optimizer(model: nn.Module, args: Namespace) -> Optimizer:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in trained if w.dim() > 1], "weight_decay": args.weight_decay},
        {"params": [w for w in trained if w.dim() <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if args.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=args.lr, momentum=0.9)
    return torch.optim.AdamW(groups, lr=args.lr, fused=True)


def learning_rate(step: int, args: Namespace) -> float:
    """It follows from the step, so there is no scheduler to save."""
    warmup = args.steps // 20 if args.warmup_steps is None else args.warmup_steps
    if step < warmup:
        return args.lr * (step + 1) / warmup
    if args.schedule == "constant":
        return args.lr
    done = (step - warmup) / (args.steps - warmup)
    return args.lr * (0.55 + 0.45 * math.cos(math.pi * done))  # Down to a tenth.


@functools.lru_cache(maxsize=1)
def shuffled(examples: int, seed: int, epoch: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(hash((seed, epoch)) % 2**63)
    return torch.randperm(examples, generator=generator)


def require_finite(value: float) -> None:
    if not math.isfinite(value):
        raise UsageError(
            "the loss or its gradient is not finite. Try a lower --lr and a new --out."
        )


def load_template(adapter: Adapter | None, args: Namespace) -> tuple[Template, list[int]]:
    """And the tokens that were added for it."""
    tokenizer = weights.load_tokenizer(
        args.model if adapter and adapter.has_tokenizer else args.base
    )
    settings = args.chat_template_kwargs or {}
    added = []
    if args.chat_template:
        own_template = str(tokenizer.chat_template)
        with job.on_every_rank():
            tokenizer.chat_template = args.chat_template.read_text("utf-8-sig")
        if not args.no_new_tokens:
            added = add_markers(tokenizer, own_template, settings)
    if added:
        say(f"note: the template's markers {tokenizer.decode(added)} are new tokens.")
    if added and adapter:
        raise UsageError("an adapter cannot learn new tokens. Merge it, or give --no_new_tokens.")
    return Template(tokenizer, settings, args.seq_len), added


class Run:
    def __init__(self, args: Namespace) -> None:
        """Read the data, and load --model. A snapshot's weights come with `resume`."""
        self.args = args
        self.device = set_up(args)
        adapter = read_adapter(args)
        flags.complete(args)
        template, added = load_template(adapter, args)
        self.tokenizer = template.tokenizer
        score = scoring.load_score(args) if args.score else None
        if args.show:
            show(template, args)
            job.leave(0)

        self.out = RunDirectory(args.out, args.timeout)
        examples = load_examples(template, self.out.scratch / "tokens", args)
        self.train = examples.train
        self.test = examples.test
        self.steps_per_epoch = math.ceil(len(self.train) / args.global_batch_size)
        args.steps = args.steps or (args.epochs or 1) * self.steps_per_epoch
        special_tokens = examples.summary.vocabulary & {*template.markers.values()}
        tokens = added if args.freeze_embeddings else sorted({*special_tokens, *added})
        progress = find_progress(self.out, examples.summary.counts, tokens, args)
        self.progress = progress
        if not set(added) <= set(progress.trained_tokens):
            raise UsageError(f"{args.out} began with the markers as text. Give --no_new_tokens.")
        if score:
            progress.score_by(scoring.fingerprint(args))
        elif progress.scoring:
            say("note: there is no --score, so the best step stays the one that scored best.")

        self.pretrained = build(
            self.out, adapter, self.tokenizer, examples, progress, self.device, args
        )
        model = self.pretrained.model
        self.model = model
        self.stop = stop_tokens(model, self.tokenizer, examples.summary.ends)
        self.scorer: Any = None
        if score:
            questions = scoring.held_out_questions(model, template, examples, args)
            self.scorer = scoring.Scorer(score, questions, template, self.stop)
        self.optimizer = build_optimizer(model, args)
        self.packed = try_packing(model, self.device, args.precision)
        say(
            f"{model.num_parameters(only_trainable=True):,} of {model.num_parameters():,} weights "
            f"train | {args.steps:,} steps, which is {args.steps / self.steps_per_epoch:.3g} epochs"
        )
        versions = {name: metadata.version(name) for name in ("torch", "transformers", "peft")}
        record = {"settings": vars(args), "versions": versions}
        self.out.write("run.json", json.dumps(record, indent=2, default=str))
        self.out.write_metrics(progress.rows)

        # A handler can run in the middle of an update, so it only records the signal.
        self.signals: list[int] = []
        for number in STOP_SIGNALS:
            signal.signal(number, lambda received, _frame: self.signals.append(received))

    def resume(self) -> None:
        if self.progress.step:
            load(self.model, self.optimizer, self.progress.step, self.out)
        self.log = Log(self.progress, self.device, self.args)

    def examples_of_step(self, step: int) -> list[Example]:
        """The same at any number of ranks. An epoch's last step takes what is left."""
        size = self.args.global_batch_size
        epoch, place = divmod(step, self.steps_per_epoch)
        order = shuffled(len(self.train), self.args.seed, epoch)
        return self.train.examples(order[place * size : (place + 1) * size])

    def test_batches(self) -> Iterator[list[Example]]:
        for indices in torch.arange(len(self.test)).split(32 * dist.get_world_size()):
            yield self.test.examples(indices)
            self.stop_if_signalled()

    def update(self, sums: Sums, tokens: int) -> None:
        """Clip the gradient, update the weights, count the step, and log the means of `sums`."""
        # The gradients are DTensors, so this is the norm over all shards.
        norm = whole(nn.utils.clip_grad_norm_(self.model.parameters(), self.args.clip or math.inf))
        require_finite(sums["loss"][0] + norm.item())
        rate = learning_rate(self.progress.step, self.args)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.log.step(sums, tokens, rate, norm.item())

    def evaluate_and_save(self, evaluate: Callable[["Run"], dict[str, Any]]) -> None:
        """Whichever is due. A resume finishes an evaluation that was interrupted."""
        progress = self.progress
        is_last = progress.step == self.args.steps
        save_is_due = progress.step % self.args.save_every_steps == 0 or is_last
        if (progress.step % self.args.eval_every == 0 or is_last) and not progress.is_evaluated:
            metrics = evaluate(self)
            require_finite(metrics["test_loss"] or 0)
            if self.scorer:
                metrics["test_score"] = self.test_score()
            self.log.evaluation(metrics)
            self.out.write_metrics(progress.rows)
            save_is_due = save_is_due or progress.best_step == progress.step
        if save_is_due:
            self.save()
        if not is_last:
            self.stop_if_signalled()
        self.log.step_began = time.monotonic()

    def save(self) -> None:
        save(self.model, self.optimizer, self.progress, self.out)

    def stop_if_signalled(self) -> None:
        # All ranks must stop at the same place, whichever of them got the signal.
        count = torch.tensor(len(self.signals), device=self.device)
        dist.all_reduce(count)
        if count.item():
            self.save()
            step = self.progress.step
            say(f"Stopped by a signal at step {step}. Run the same command to carry on.")
            job.leave(75)

    def scored_replies(
        self, questions: list[scoring.Question], seeds: list[int] | None = None
    ) -> list[scoring.Reply]:
        """With seeds they are sampled. Without, each is the likeliest."""
        try:
            return self.scorer.replies(
                self.model, questions, seeds, self.device, self.stop_if_signalled, self.args
            )
        except UsageError:  # In the user's function. Once that is mended, the run carries on here.
            self.progress.settings.pop(REWARD, None)
            self.save()
            raise

    def test_score(self) -> float:
        began = time.monotonic()
        replies = self.scored_replies(self.scorer.questions)
        cut = sum(reply.is_cut for reply in replies)
        say(f"  {len(replies):,} replies in {time.monotonic() - began:.1f} s | {cut:,} cut short")
        self.out.write("samples.jsonl", self.scorer.as_lines(replies, self.progress.step))
        return statistics.fmean(reply.score for reply in replies)

    def export(self) -> None:
        pretrained = self.pretrained
        progress = self.progress
        out = self.out
        if pretrained.with_lora:
            with out.exporting("adapter") as directory:
                export_adapter(pretrained, self.tokenizer, directory)
        with out.exporting("model") as directory:
            export_model(pretrained, self.tokenizer, self.stop, directory)
        say(f"The model is in {out.path / 'model'}.")

        if progress.best_step == 0:
            was_best = "score was highest" if progress.scoring else "loss was lowest"
            say(f"note: the held-out {was_best} before training. Look at --lr and the log.")
        elif progress.best_step < progress.step or (out.path / "best").exists():
            # A best/ from an earlier, shorter run is replaced too.
            if not is_whole(out.snapshot(progress.best_step), out.timeout):
                raise UsageError(
                    f"{out.snapshot(progress.best_step)} is damaged, so best/ is not made."
                )
            load(self.model, self.optimizer, progress.best_step, out)
            with out.exporting("best") as directory:
                if pretrained.with_lora:
                    export_adapter(pretrained, self.tokenizer, directory / "adapter")
                export_model(pretrained, self.tokenizer, self.stop, directory)
            say(f"Step {progress.best_step} scored best. That model is in {out.path / 'best'}.")
