"""Save each rank's own slices, and load them into any other layout."""

import contextlib
import functools
import json
import uuid
import warnings
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from ..checkpoints import SafeReader
from ..runtime import UsageError, gather, gloo_group, on_every_rank, one_line_errors, say
from ..saving import (
    RunDirectory,
    changes_since,
    elect_writer,
    map_tensors,
    require_finite,
    require_same,
    settings_of,
    shared_settings,
    writing,
)
from .architecture import tensors_of
from .released_tokens import upgrade_facts
from .room import has_memory_for_a_copy, require_disk_room
from .snapshot_directories import (
    POSITION,
    AtomicWriter,
    complete_snapshots,
    is_whole,
    last_good_snapshot,
    remove_leftovers,
)
from .token_log import TokenProgress

FORMAT = 1
ANOTHER_OUT = "or choose another --out."


def claim_shared_directory(args: Namespace) -> RunDirectory:
    """Call on every rank.

    Each writes its own part of a snapshot, and may later need any other's.
    """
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


@contextlib.contextmanager
def plain_errors(path: Path, saving: bool) -> Iterator[None]:
    """Unwrap the ranks' errors from CheckpointException, which does not derive from Exception."""
    try:
        yield
    except dcp.CheckpointException as failure:
        error = next(iter(failure.failures.values()))[0]
        if isinstance(error, UsageError):
            raise error from None
        if not isinstance(error, OSError):
            raise RuntimeError(
                f"cannot {'save' if saving else 'load'} {path}: {failure}"
            ) from error
        if saving:
            with writing(path):
                raise error from None
        raise UsageError(
            f"cannot read {path}: {error.strerror}. Fix that, and run this again."
        ) from error


class ShardedSnapshots:
    """Call each method on every rank.

    `weights` is this rank's model, or a dict of its weights. `facts` identify the data and the
    model, and go into run.json.
    """

    def __init__(
        self,
        out: RunDirectory,
        weights: Any,
        optimizer: torch.optim.Optimizer,
        facts: dict[str, Any],
    ) -> None:
        self.out = out
        self.model = weights
        self.weights = tensors_of(weights)[0]
        self.optimizer = optimizer
        self.timeout = out.args.timeout
        out.settings = settings_of(out.args)
        out.facts = facts
        require_same(facts, self.timeout)
        self.directory = out.path / "snapshots"
        self.saved_step = 0
        # Its own: a background save communicates during training.
        self.group = gloo_group(self.timeout)
        self.divergence = out.divergence
        self.divergence.recovery_advice = self.recovery_advice
        self.under_way: Any = None
        self.copy: Any = None  # Of the state, in main memory.
        self.has_room_for_copy: bool | None = None
        # One rank sees another's files.
        warnings.filterwarnings("ignore", "Detected an existing checkpoint")
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # Said of no_dist.
        # torch 2.9, about its own writer.
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")

    def save(self, progress: TokenProgress, in_background: bool = False) -> None:
        """In the background, training pauses only while the state is copied to main memory."""
        if self.under_way:
            with plain_errors(self.directory, saving=True):
                self.under_way.result()
        if progress.step == self.saved_step:
            return
        slices = {n: w.to_local() if isinstance(w, DTensor) else w for n, w in self.weights.items()}
        buffers = {name: buffer.detach() for name, buffer in tensors_of(self.model)[1].items()}
        require_finite([], slices, self.divergence.advice)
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
        keep = getattr(self.out.args, "keep_snapshots", None)
        writer = AtomicWriter(path, json.dumps(position).encode(), self.divergence.good_step, keep)
        moments = {
            n: self.optimizer.state[w]
            for n, w in self.weights.items()
            if self.optimizer.state.get(w)
        }
        state = {
            "model": {name: weight.detach() for name, weight in self.weights.items()},
            "optimizer": moments,
            # Each rank updates its own buffers, so they may differ.
            "buffers": {f"{dist.get_rank()}.{name}": buffer for name, buffer in buffers.items()},
        }
        if in_background and self.has_room_for_copy is None:
            self.has_room_for_copy = has_memory_for_a_copy(state, self.timeout)
        if in_background and self.has_room_for_copy:
            # Each save fills the same copy. By default, the writer makes two new ones each time.
            if not self.copy or self.copy["optimizer"].keys() != moments.keys():
                self.copy = map_tensors(lambda tensor: tensor.to("cpu", copy=True), state)
            writer.cache_staged_state_dict = True
            writer.state_dict_cache = self.copy
            self.under_way = dcp.async_save(state, storage_writer=writer, process_group=self.group)
            self.under_way.add_done_callback(self.end_if_failed)
        else:
            with plain_errors(self.directory, saving=True):
                dcp.save(state, storage_writer=writer, process_group=self.group)
        self.saved_step = progress.step

    def recovery_advice(self) -> str:
        snapshots = list(complete_snapshots(self.directory).values())
        good = last_good_snapshot(self.directory, self.divergence.good_step)
        if not snapshots or good == snapshots[0]:
            return ""
        if good is None:
            return "No snapshot has scored well yet, so you may have to use another --out."
        return (
            f"To resume from {good}, the last snapshot that scored well, first delete the later "
            "ones there."
        )

    @one_line_errors  # At once: or a full disk would show only at the next save.
    def end_if_failed(self, save: Any) -> None:
        with plain_errors(self.directory, saving=True):
            save.result()

    def load_newest(self) -> TokenProgress:
        """Fill the weights and the optimizer from the newest whole snapshot.

        Without one, the step is 0. A --steps that the run has passed chooses that step's snapshot.
        """
        args = self.out.args
        found = self.candidates(gather(complete_snapshots(self.directory), self.timeout)[0])
        damaged = []
        for name in (path.name for path in found.values()):
            path = self.directory / name
            check = functools.partial(is_whole, path, dist.get_rank(), dist.get_world_size())
            if all(gather(on_every_rank(check, self.timeout), self.timeout)):
                progress = self.resume(path)
                break
            damaged.append(path)
        else:
            if damaged:
                which = damaged[0] if len(damaged) == 1 else f"every snapshot in {self.directory}"
                raise UsageError(f"{which} is damaged. Move it away, {ANOTHER_OUT}")
            progress = TokenProgress()
        if self.out.writer:
            remove_leftovers(self.directory)
            for path in damaged:
                kept = path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:6]}"))
                say(
                    f"note: {path} is damaged, so the one before is used. It is kept as "
                    f"{kept.name}."
                )
        gather(None, self.timeout)
        if not getattr(args, "evaluate_only", False):
            require_disk_room(self.directory, self.weights, progress.step, args)
        return progress

    def candidates(self, found: dict[int, Path]) -> dict[int, Path]:
        args = self.out.args
        if args.steps >= max(found, default=0) or "steps" in args._rules.unset:
            return found
        if args.steps not in found:
            raise UsageError(
                f"the run in {self.out.path} is past step {args.steps}, and has no snapshot of it. "
                f"It keeps those of steps {', '.join(map(str, sorted(found)))}: give one as "
                "--steps, or a later step to carry on."
            )
        return {args.steps: found[args.steps]}

    def resume(self, path: Path) -> TokenProgress:
        saved = json.loads((path / POSITION).read_bytes())
        notes = upgrade_facts(saved, self.out.facts, self.out.args)
        try:
            notes += self.compare(saved)
        except UsageError as error:
            raise UsageError(f"{path} {error}") from error
        self.load(path)
        progress = TokenProgress(**saved["progress"])
        # A snapshot comes before its step's evaluation, whose row is then only in metrics.jsonl.
        if (row := gather(self.row_of(progress.step), self.timeout)[0]) and progress.tokens:
            progress.add_row(row)
        self.out.resumed = True
        self.saved_step = progress.step
        self.judge(saved, progress)
        say(f"Resuming from {path}: {progress.step} steps and {progress.sequences} sequences done.")
        for note in notes:
            say(f"note: {note}")
        args = self.out.args
        if progress.step >= args.steps and not getattr(args, "evaluate_only", False):
            say("Nothing to train: the job is already finished. Raise --steps to carry on.")
        return progress

    def judge(self, saved: dict[str, Any], progress: TokenProgress) -> None:
        """Unless it had diverged, this snapshot is kept until a later one scores well."""
        divergence = self.divergence
        divergence.first_loss = saved.get("first_loss")
        divergence.good_step = saved.get("good_step", 0)
        divergence.follow(progress.history)
        undecided = progress.evaluation_is_due(self.out.args)
        if not undecided and divergence.is_well(progress.loss_sum, progress.tokens):
            divergence.good_step = progress.step

    def compare(self, saved: dict[str, Any]) -> list[str]:
        if saved["format"] > FORMAT:
            raise UsageError(
                f"has format {saved['format']}. Use the newer version of the examples that wrote "
                "it."
            )
        notes = changes_since(saved["settings"], self.out.args)
        now = self.out.facts
        for name in (name for name in now if saved.get(name) != now[name]):
            change = f"{saved.get(name)}; now {now[name]}"
            if name not in ("data", "held_out"):
                raise UsageError(
                    f"is of a model with another {name}. Go back to that model, {ANOTHER_OUT}"
                )
            if name == "data" and not self.out.args.allow_changed_data:
                raise UsageError(
                    f"is from other data ({change}). To carry on with this data, give "
                    f"--allow_changed_data. Otherwise put the old data back, {ANOTHER_OUT}"
                )
            notes.append(
                f"the {'training' if name == 'data' else 'held-out'} data has changed ({change})."
            )
        return notes

    def load(self, path: Path) -> None:
        """A load fills only the tensors that it is given, and a new optimizer has none.

        So make them.
        """
        reader = SafeReader(path)
        stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
        shapes = {key[6:]: entry.size for key, entry in stored.items() if key.startswith("model.")}
        everyone = gather(
            {name: weight.shape for name, weight in self.weights.items()}, self.timeout
        )
        if shapes != {name: shape for theirs in everyone for name, shape in theirs.items()}:
            raise UsageError(
                f"{path} holds the weights of another model. Go back to that model, {ANOTHER_OUT}"
            )
        buffers = self.buffers_to_load(stored, path)
        moments: dict[str, dict[str, torch.Tensor]] = {}
        for key, entry in stored.items():
            name, _, part = key.removeprefix("optimizer.").rpartition(".")
            if key.startswith("optimizer.") and name in self.weights:
                like_weight = entry.size == self.weights[name].shape
                room = (
                    torch.empty_like(self.weights[name]) if like_weight else torch.empty(entry.size)
                )
                moments.setdefault(name, {})[part] = room
        state = {
            "model": {name: weight.detach() for name, weight in self.weights.items()},
            "optimizer": moments,
            "buffers": buffers,
        }

        def read_own_slices() -> None:
            with plain_errors(path, saving=False):
                dcp.load(state, storage_reader=reader, no_dist=True)

        on_every_rank(read_own_slices, self.timeout)  # So a slow reader times nobody out.
        names = {id(weight): name for name, weight in self.weights.items()}
        order = [
            names[id(weight)] for group in self.optimizer.param_groups for weight in group["params"]
        ]
        numbered = {number: moments[name] for number, name in enumerate(order) if name in moments}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": numbered})

    def buffers_to_load(self, stored: dict[str, Any], path: Path) -> dict[str, torch.Tensor]:
        """Each from this rank's own copy, or if it had none, from the first rank that had one."""
        ranks: dict[str, list[int]] = {}
        for key in stored:
            if key.startswith("buffers."):
                _, rank, name = key.split(".", 2)
                ranks.setdefault(name, []).append(int(rank))
        buffers = tensors_of(self.model)[1]
        everyone = {name for theirs in gather(list(buffers), self.timeout) for name in theirs}
        if differing := everyone ^ ranks.keys():
            raise UsageError(
                f"only one of {path} and this model has the buffer {min(differing)}. Go back to "
                f"that model, {ANOTHER_OUT}"
            )
        chosen = {}
        for name, buffer in buffers.items():
            owner = dist.get_rank() if dist.get_rank() in ranks[name] else min(ranks[name])
            chosen[f"{owner}.{name}"] = buffer
        return chosen

    def row_of(self, step: int) -> dict[str, Any] | None:
        with contextlib.suppress(OSError, ValueError, LookupError):
            rows = map(json.loads, (self.out.path / "metrics.jsonl").read_bytes().splitlines())
            return next((row for row in rows if row["step"] == step), None)
        return None
