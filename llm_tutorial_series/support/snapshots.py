"""Around a lesson's dcp.save and dcp.load: which snapshot, and whether it is this job's."""

import contextlib
import json
import os
import re
import sys
import warnings
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .checkpoints import (
    AtomicWriter,
    SafeReader,
    complete_snapshots,
    newest_whole,
    plain_errors,
    read_position,
)
from .layouts import peak_memory_mb
from .runtime import (
    CPU,
    UsageError,
    broadcast,
    gather,
    gloo_group,
    one_line_errors,
    processes_on_node,
    say,
)
from .saving import (
    RunDirectory,
    changes_since,
    elect_writer,
    map_tensors,
    require_finite,
    require_same,
    settings_of,
    shared_settings,
)
from .token_log import TokenProgress, last_good_snapshot

FORMAT = 1
ANOTHER_MODEL = "Go back to that model, or choose another --out."


def claim_shared_directory(args: Namespace) -> RunDirectory:
    """Call on every rank. Each writes its own shards, and may later need any other's."""
    writers = gather(elect_writer(args.out, args.timeout), args.timeout)
    if sum(writers) > 1:
        raise UsageError(
            f"rank 0 and rank {writers.index(True, 1)} do not see the same directory at "
            f"{args.out}, so no snapshot could be resumed. Put --out on a file system that all "
            "nodes share."
        )
    require_same(shared_settings(args), args.timeout)
    # Beside a snapshot, these files are its run's, and are written anew.
    results = () if complete_snapshots(args.out / "snapshots") else ("run.json", "metrics.jsonl")
    return RunDirectory(args, {}, writer=dist.get_rank() == 0, results=results)


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or the cap of this process's cgroup or one above it, as Slurm sets."""
    caps = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = root / "proc/self/cgroup"
    for name in re.findall(
        r":(?:|\S*memory\S*):/(.*)", groups.read_text() if groups.exists() else ""
    ):
        for group in (name, *Path(name).parents):
            for file in (f"{group}/memory.max", f"memory/{group}/memory.limit_in_bytes"):
                with contextlib.suppress(OSError, ValueError):
                    caps.append(int(Path(f"{root}/sys/fs/cgroup/{file}").read_text()))
    return min(caps)


class ShardedSnapshots:
    """Call each method on every rank. `facts` identify the data, and `shape` the model."""

    saved_step = 0
    under_way: Any = None
    copy: Any = None  # Of the state, in main memory.
    has_room: bool | None = None  # For that copy.

    def __init__(self, out: RunDirectory, facts: dict[str, Any], shape: dict[str, Any]) -> None:
        self.out = out
        self.args = out.args
        self.timeout = out.args.timeout
        self.directory = out.path / "snapshots"
        out.settings = settings_of(out.args)
        out.facts = facts | {"shape": shape}
        require_same(out.facts, self.timeout)
        self.group = gloo_group(self.timeout)  # A background save communicates during training.
        self.divergence = out.divergence
        self.divergence.recovery_advice = self.recovery_advice
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # Said of no_dist.

    def recovery_advice(self) -> str:
        if good := last_good_snapshot(self.out):
            return (
                f"To resume from {good}, the last snapshot that scored well, first delete any "
                "later ones there."
            )
        return "No snapshot has scored well yet, so you may have to use another --out."

    def writer(self, state: dict[str, Any], progress: TokenProgress) -> AtomicWriter | None:
        """None if this step is saved already. It first waits for a save that is under way."""
        if self.under_way:
            self.under_way.result()
        if progress.step == self.saved_step:
            return None
        self.saved_step = progress.step
        require_finite([], map_tensors(local, state["model"]), self.divergence.advice)
        self.out.begin(progress.history)
        position = {
            "format": FORMAT,
            "progress": asdict(progress),
            "settings": self.out.settings,
            "first_loss": self.divergence.first_loss,
            "good_step": self.divergence.good_step,
            **self.out.facts,
        }
        path = self.directory / f"step-{progress.step}"
        return AtomicWriter(path, position, self.args.keep_snapshots, last_good_snapshot(self.out))

    def can_stage(self, state: dict[str, Any], writer: AtomicWriter) -> bool:
        """Whether every node has main memory for a copy of `state`, which `writer` is given."""
        if self.has_room is None:
            sizes: list[float] = [1e6 * peak_memory_mb(CPU)]
            map_tensors(lambda tensor: sizes.append(local(tensor).nbytes), state)
            fits = sum(sizes) * processes_on_node() < 0.9 * usable_memory()
            self.has_room = all(gather(fits, self.timeout))
            if not self.has_room:
                say("note: a node lacks the memory for a copy. So training pauses for each save.")
        if self.has_room:
            # Each save fills the same copy. By default, the writer makes two new ones each time.
            if not self.copy or map_tensors(torch.numel, self.copy) != map_tensors(
                torch.numel, state
            ):
                self.copy = map_tensors(lambda tensor: tensor.to("cpu", copy=True), state)
            writer.cache_staged_state_dict = True
            writer.state_dict_cache = self.copy
        return self.has_room

    def follow(self, save: Any) -> None:
        """A background save that fails ends the job at once, and not only at the next save."""
        self.under_way = save
        save.add_done_callback(one_line_errors(plain_errors()(lambda done: done.result())))

    def find_newest(self) -> tuple[TokenProgress, SafeReader | None]:
        """The newest whole snapshot. A --steps that the run has passed chooses that step's."""
        args = self.args
        steps = broadcast(list(complete_snapshots(self.directory)), self.timeout)
        is_given = any(re.match("--steps(=|$)", word) for word in sys.argv)
        if is_given and args.steps < max(steps, default=0):
            if args.steps not in steps:
                raise UsageError(
                    f"the run in {args.out} is past step {args.steps}, and has no snapshot of it. "
                    f"It keeps those of steps {', '.join(map(str, sorted(steps)))}: give one as "
                    "--steps, or a later step to carry on."
                )
            steps = [args.steps]
        self.saved_step = newest_whole(self.directory, steps, self.timeout)
        if not self.saved_step:
            return TokenProgress(), None

        path = self.directory / f"step-{self.saved_step}"
        saved = read_position(path, FORMAT)
        try:
            notes = self.compare(saved)
        except UsageError as error:
            raise UsageError(f"{path} {error}") from error
        progress = TokenProgress(**saved["progress"])
        # A snapshot comes before its step's evaluation, whose row is then only in metrics.jsonl.
        if (row := broadcast(self.row_of(progress.step), self.timeout)) and progress.tokens:
            progress.add_row(row)
        self.out.resumed = True
        self.judge(saved, progress)
        say(f"Resuming from {path}: {progress.step} steps and {progress.sequences} sequences done.")
        for note in notes:
            say(f"note: {note}")
        if progress.step >= args.steps and not args.evaluate_only:
            say("Nothing to train: the job is already finished. Raise --steps to carry on.")
        return progress, SafeReader(path)

    def row_of(self, step: int) -> dict[str, Any] | None:
        with contextlib.suppress(OSError, ValueError, LookupError):
            rows = map(json.loads, (self.out.path / "metrics.jsonl").read_bytes().splitlines())
            return next((row for row in rows if row["step"] == step), None)
        return None

    def judge(self, saved: dict[str, Any], progress: TokenProgress) -> None:
        """Unless it had diverged, this snapshot is kept until a later one scores well."""
        divergence = self.divergence
        divergence.first_loss = saved.get("first_loss")
        divergence.good_step = saved.get("good_step", 0)
        divergence.follow(progress.history)
        undecided = progress.evaluation_is_due(self.args)
        if not undecided and divergence.is_well(progress.loss_sum, progress.tokens):
            divergence.good_step = progress.step

    def compare(self, saved: dict[str, Any]) -> list[str]:
        """Refuse another job's snapshot. Returns notes on the changes that are allowed."""
        notes = changes_since(saved["settings"], self.args)
        now = self.out.facts
        # The tokenizer's checksum comes first. Its end token shows in that of the data.
        if saved["shape"] != now["shape"] or saved["tokenizer"][:16] != now["tokenizer"][:16]:
            raise UsageError(f"is of a model with another shape or tokenizer. {ANOTHER_MODEL}")
        if ", crc " in saved["data"]:
            return [*notes, "an earlier version saved this, so its data could not be compared."]
        if saved["data"] != now["data"] and not self.args.allow_changed_data:
            raise UsageError(
                f"is from other data ({saved['data']}; now {now['data']}). To carry on with this "
                "data, give --allow_changed_data. Otherwise put the old data back, or choose "
                "another --out."
            )
        for name, what in (("data", "training"), ("held_out", "held-out")):
            if saved[name] != now[name]:
                notes.append(f"the {what} data has changed ({saved[name]}; now {now[name]}).")
        return notes


def prepare_to_load(
    reader: SafeReader, model: torch.nn.Module, optimizer: torch.optim.Optimizer, timeout: float
) -> None:
    """Call on every rank. It makes the optimizer's state, and refuses another model's snapshot."""
    stored = reader.metadata.state_dict_metadata
    own = {name: tensor.shape for name, tensor in model.state_dict().items()}
    wanted = {name: shape for theirs in gather(own, timeout) for name, shape in theirs.items()}
    weights = dict(model.named_parameters())
    found = {}
    for key, entry in stored.items():
        section, _, name = re.sub(r"^buffers\.\d+", "buffers", key).partition(".")
        owner, _, part = name.rpartition(".")
        if section != "optimizer":
            found[name] = getattr(entry, "size", None)
        elif owner in weights:
            weight = weights[owner]
            room = (
                torch.empty_like(weight) if entry.size == weight.shape else torch.empty(entry.size)
            )
            optimizer.state[weight][part] = room
    if differing := found.items() ^ wanted.items():
        raise UsageError(
            f"{reader.path} and this model differ in {min(differing)[0]}. {ANOTHER_MODEL}"
        )
    optimizer.load_state_dict(optimizer.state_dict())  # This moves each tensor to its device.

    # A rank that had no copy of a buffer gets that of the first rank that had one.
    places = reader.metadata.storage_data
    for index in list(places):
        key = re.sub(r"^buffers\.\d+", f"buffers.{dist.get_rank()}", index.fqn)
        stored.setdefault(key, stored[index.fqn])
        places.setdefault(replace(index, fqn=key), places[index])
