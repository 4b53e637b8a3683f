"""Save and load with torch.distributed.checkpoint (DCP), and resume only the same job."""

import contextlib
import dataclasses
import json
from argparse import Namespace
from collections import Counter
from typing import Any

import flags
import job
import torch.distributed.checkpoint as dcp
from job import say
from progress import Progress
from results import RunDirectory
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim import Optimizer

from support.checkpoints import (
    AtomicWriter,
    SafeReader,
    newest_whole,
    plain_errors,
    read_position,
    write_position,
)
from support.runtime import UsageError

FORMAT = 2
CHECKSUM = "the checksum of the data's tokens"
BASE = "the checksum of the base model"
HELD_OUT = "the checksum of --test_data"
ADAPTER = "the checksum of the adapter"
REWARD = "the checksum of --score"
EARLY_REFERENCE = ".finetune/reference.json"  # Until a snapshot holds it.
# What a snapshot had, if it does not say.
UNSTATED = {"the script": "finetune", "--lora_targets": [], "--lora_dropout": 0.0}


def state_that_trains(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """A frozen base is read from --model again, so a LoRA run's snapshots are small."""
    model_state, optimizer_state = get_state_dict(model, optimizer)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if not weight.requires_grad:
            del model_state[name]
    return {"model": model_state, "optimizer": optimizer_state}


@plain_errors()
def save(model: nn.Module, optimizer: Optimizer, progress: Progress, out: RunDirectory) -> None:
    """Each rank writes its own shards. Any number of ranks can load them."""
    if progress.step == 0:  # There is no training to save, but DPO's reference is hours of work.
        if progress.reference:
            out.write(EARLY_REFERENCE, json.dumps([progress.settings, progress.reference]))
        return
    snapshot = out.snapshot(progress.step)
    position = dataclasses.asdict(progress) | {"format": FORMAT}
    if progress.step in out.saved_steps():  # Only an evaluation can have been added since.
        with job.on_every_rank():
            if out.is_writer:
                write_position(snapshot, json.dumps(position))
        return
    writer = AtomicWriter(snapshot, position, keep=2, spared=out.snapshot(progress.best_step))
    dcp.save(state_that_trains(model, optimizer), storage_writer=writer)


@plain_errors()
def load(model: nn.Module, optimizer: Optimizer, step: int, out: RunDirectory) -> None:
    """DCP reads into the model's and the optimizer's own tensors, which get_state_dict makes."""
    state = state_that_trains(model, optimizer)
    weights = state["model"]
    moments = state["optimizer"]["state"]
    reader = SafeReader(out.snapshot(step))
    saved = reader.metadata.state_dict_metadata
    names = saved_names(weights, saved)
    owners = {key.rpartition(".")[0] for key in saved}
    for name in list(moments):
        # A weight that has had no gradient, as in an unused vision tower, has no moments.
        if f"optimizer.state.{names.get(name)}" not in owners:
            del moments[name]
            del optimizer.state[model.get_parameter(name)]
    wanted = {
        "model": {names[name]: weights[name] for name in names},
        "optimizer": {"state": {names[name]: moments[name] for name in moments}},
    }
    dcp.load(wanted, storage_reader=reader)


def early_reference(progress: Progress, out: RunDirectory) -> dict[str, float]:
    """What this same job had computed, if it stopped before its first snapshot."""
    found: dict[str, float] = {}
    if out.is_writer and not progress.step:
        with contextlib.suppress(OSError, ValueError):
            settings, reference = json.loads((out.path / EARLY_REFERENCE).read_bytes())
            found = reference if settings == progress.settings else {}
    return job.merged_over_ranks(found)


def saved_names(weights: dict[str, Any], saved: dict[str, Any]) -> dict[str, str]:
    """Each weight's name in a snapshot. Format 1 has only the text part of some models."""
    in_snapshot = {key.removeprefix("model.") for key in saved if key.startswith("model.")}
    text_part = {name: name.replace("language_model.", "") for name in weights}
    if not in_snapshot <= weights.keys() and in_snapshot <= set(text_part.values()):
        return {name: old for name, old in text_part.items() if old in in_snapshot}
    return {name: name for name in weights}


def find_progress(
    out: RunDirectory, checksums: Counter, trained_tokens: list[int], args: Namespace
) -> Progress:
    """That of the newest snapshot, if it is of this same job."""
    settings: dict[str, Any] = {"the script": args.script}
    settings |= {f"--{name}": getattr(args, name) for name in flags.FIXED if name in args}
    if args.script == "grpo":
        settings |= {"--reply_tokens": args.reply_tokens, REWARD: args.score_checksum}
    checksum = checksums["checksum"]
    settings |= {CHECKSUM: checksum, HELD_OUT: checksums["held-out checksum"]}
    step = newest_whole(out.snapshots, out.saved_steps(), args.timeout)
    if not step:
        return Progress(settings, args.steps, trained_tokens)
    saved = read_position(out.snapshot(step), FORMAT)
    version = saved.pop("format")
    if "learned" in saved:
        saved["sums"] = {"loss": (saved.pop("loss"), saved.pop("learned"))}
    progress = Progress(**saved)
    # Format 1's tokens had faults, so its checksum cannot tell whether the same files have changed.
    if version == 1 and progress.settings[CHECKSUM] != checksum and out.has_data_named(args.data):
        say(
            "note: the data's tokens are not those that this run began with. Either this version "
            "corrects them, or the data has changed. Earlier held-out losses do not compare."
        )
        progress.settings[CHECKSUM] = checksum
        progress.first_comparable_step = progress.step + 1
    progress.settings = UNSTATED | progress.settings
    for name, value in settings.items():
        if progress.settings.setdefault(name, value) != value:
            raise UsageError(
                f"{name} is {value}, and was {progress.settings[name]} in {out.path}. Use the same "
                "settings and data, or another --out."
            )
    left = args.steps - progress.step
    if left < 0:
        raise UsageError(f"{out.path} has {progress.step} steps already. Ask for at least as many.")
    say(f"Resuming from {out.snapshot(progress.step)}, with {left} steps to go.")
    if progress.planned_steps != args.steps:
        say(f"note: the schedule was for {progress.planned_steps} steps, and is planned anew.")
        progress.planned_steps = args.steps
    return progress


def require_same_base(checksums: dict[str, Any], progress: Progress, args: Namespace) -> None:
    """Snapshots lack LoRA's base and DPO's reference, and a name on the hub can get new weights."""
    if progress.step and BASE not in progress.settings:
        say("note: an earlier version saved this, so its base model could not be compared.")
    if any(progress.settings.setdefault(name, new) != new for name, new in checksums.items()):
        raise UsageError(
            f"--model {args.model} has changed since {args.out} was trained from it. "
            "Put the earlier revision back, or choose another --out."
        )
