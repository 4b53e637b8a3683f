"""The command line."""

import argparse
import contextlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from support.runtime import UsageError

SAMPLES = Path(__file__).resolve().parent / "sample_data"
# For all weights, for LoRA and for the tiny model. A model that has learned to reply drifts easily.
LEARNING_RATES = {
    "finetune": (2e-5, 2e-4, 3e-3),
    "dpo": (1e-6, 1e-5, 1e-3),
    "grpo": (1e-6, 1e-5, 3e-3),
}
# A resume refuses a change in these. The data is compared by its tokens, wherever it now lies.
FIXED = (
    "model",
    "global_batch_size",
    "seq_len",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "lora_dropout",
    "freeze_embeddings",
    "optimizer",
    "lr",
    "weight_decay",
    "clip",
    "warmup_steps",
    "schedule",
    "seed",
    "beta",
    "group_size",
    "temperature",
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")

    def flag(self, name: str, help: str, **options: Any) -> None:
        """It can be written with dashes too."""
        spellings = dict.fromkeys([name, name.replace("_", "-")])
        if options.get("default") not in (None, []):
            help += " (default: %(default)s)"
        self.add_argument(*spellings, help=help, **options)


def at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def number(word: str) -> Any:
        if not least <= kind(word) < math.inf:
            raise argparse.ArgumentTypeError(f"needs a number from {least}")
        return kind(word)

    return number


def column(word: str) -> tuple[str, str]:
    ours, equals, theirs = word.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("needs pairs such as instruction=question")
    return ours, theirs


def json_object(word: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(word), dict):
            return value
    raise argparse.ArgumentTypeError(
        """needs a JSON object, such as '{"enable_thinking": false}'"""
    )


def parse(script: str, description: str | None) -> argparse.Namespace:
    parser = Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flag = parser.flag
    count = at_least(1)
    amount = at_least(0, float)
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    flag("--model", "a model or an adapter: a directory, or a name on the hub", default="tiny")
    flag("--data", "files, directories, patterns or names on the hub; or the sample", **several)
    flag("--test_data", "held-out data; or a tenth of --data, at most 500 examples", **several)
    flag("--columns", "which column is which, as in output=answer", type=column, **several)
    flag("--chat_template", "a Jinja file, in place of the model's template", type=Path)
    flag("--chat_template_kwargs", "the template's settings, as JSON", type=json_object)
    flag("--no_new_tokens", "leave that template's unknown markers as text", action="store_true")
    flag("--show", "print this many rows as the model sees them, and exit", type=count)
    flag("--out", "directory for the results", type=Path, default=f"runs/{script}")

    flag("--epochs", "passes over the data; 1, unless --steps is given", type=count)
    flag("--steps", "optimizer steps in all", type=count)
    flag("--global_batch_size", "examples a step, over all ranks", type=count, default=16)
    flag("--seq_len", "most tokens in an example, and in a pass", type=at_least(2), default=2048)
    flag("--lora_rank", "train adapters of this rank, or all weights", type=at_least(0), default=0)
    flag("--lora_alpha", "scales the adapters; by default twice their rank", type=count)
    flag(
        "--lora_targets",
        "the linear layers that get one, such as q_proj; by default all",
        **several,
    )
    flag("--freeze_embeddings", "with LoRA, train no special tokens' rows", action="store_true")

    rates = "peak learning rate; by default {:g}, {:g} with LoRA, {:g} for the tiny model"
    flag("--optimizer", "update rule", choices=["adamw", "sgd"], default="adamw")
    flag("--lr", rates.format(*LEARNING_RATES[script]), type=amount)
    flag("--weight_decay", "of matrices", type=amount, default=0.0)
    flag("--clip", "largest norm of the gradient, or 0 for no limit", type=amount, default=1.0)
    flag("--warmup_steps", "in which the rate rises; by default a twentieth", type=at_least(0))
    flag("--schedule", "the rate after that", choices=["cosine", "constant"], default="cosine")
    flag("--seed", "fixes the split, the order, LoRA and dropout", type=at_least(0), default=0)
    flag("--precision", "of the passes", choices=["auto", "bf16", "fp32"], default="auto")
    flag("--checkpoint_activations", "run each layer twice, to save memory", action="store_true")

    purpose = "the reward, by default exact" if script == "grpo" else "of held-out replies"
    flag("--score", f"{purpose}: exact, or a Python file with score(reply, row)")
    flag("--score_examples", "most held-out prompts to score", type=count, default=500)
    flag("--reply_tokens", "most tokens in a reply; 256, or 32 for GRPO's sample", type=count)
    flag("--gathered_mb", "of layers that stay gathered to generate", type=amount, default=4000)

    positive = at_least(1e-6, float)
    if script == "finetune":
        flag("--lora_dropout", "of the adapters' inputs; by default 0", type=amount)
    if script == "dpo":
        flag("--beta", "higher keeps the model nearer the reference", type=positive, default=0.1)
    if script == "grpo":
        flag("--group_size", "replies for each prompt", type=at_least(2), default=8)
        flag("--temperature", "of the sampling", type=positive, default=1.0)
    parser.set_defaults(script=script, lora_dropout=None)

    flag("--log_every", "steps between lines", type=count, default=10)
    flag("--eval_every", "steps between evaluations", type=count, default=100)
    flag("--save_every_steps", "steps between snapshots", type=count, default=100)
    flag("--tensorboard", "also log to OUT/tensorboard", action="store_true")
    flag("--device", "auto, cpu, or a type of accelerator", default="auto")
    flag("--timeout", "most seconds to wait for a peer", type=at_least(1, float), default=600)
    args = parser.parse_args()

    if args.epochs and args.steps:
        parser.error("give --epochs or --steps, not both")
    if Path(args.model).expanduser().is_dir():
        args.model = str(Path(args.model).expanduser().resolve())
    if (args.lora_dropout or 0) >= 1:
        parser.error("--lora_dropout needs a number below 1")
    if script == "grpo" and not args.data:
        args.score = args.score or str(SAMPLES / "reward.py")
        args.reply_tokens = args.reply_tokens or 32
    elif script == "grpo":
        args.score = args.score or "exact"
    args.reply_tokens = args.reply_tokens or 256
    sample = "pairs.jsonl" if script == "dpo" else "definitions.jsonl"
    args.data = args.data or [str(SAMPLES / sample)]
    return args


def complete(args: argparse.Namespace) -> None:
    """What depends on whether --model is an adapter."""
    out = args.out.resolve()
    for name in (args.model, args.base):
        if Path(name).is_dir() and Path(name).resolve().parent in (out, out / "best"):
            raise UsageError(
                f"--model lies in --out, whose results would replace {name}. Give a new --out."
            )
    for name in ("freeze_embeddings", "lora_targets", "lora_dropout"):
        if getattr(args, name) and not args.lora_rank:
            raise UsageError(f"--{name} needs --lora_rank. See --help.")
    args.lora_dropout = args.lora_dropout or 0.0
    if args.lora_alpha is None:
        args.lora_alpha = 2 * args.lora_rank
    for_all, for_lora, for_tiny = LEARNING_RATES[args.script]
    if args.lr is None and args.model == "tiny":
        args.lr = for_tiny
    elif args.lr is None:
        args.lr = for_lora if args.lora_rank else for_all
