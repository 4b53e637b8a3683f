"""Carry on exactly: save snapshot.pt, find the newest on any node, and refuse one that is not this job's."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from .collectives import broadcast, cpu_group, gather, require_same
from .errors import UsageError
from .files import save_tensors
from .fingerprint import difference
from .printing import say
from .progress import Progress, as_built
from .run_directory import RunDirectory, require_finite
from .settings import changes_since, declared
from .snapshot_format import FIX, FORMAT, POSITION, read, require_readable, shapes

Snapshot = dict[str, Any]


class Snapshots:
    """A job is known by its settings, its data's `fingerprints`, and the fact called "data" if it has one."""

    def __init__(self, out: RunDirectory, fingerprints: dict[str, Any] | None = None) -> None:
        self.out, self.path, self.fingerprints = out, out.path / "snapshot.pt", fingerprints or {}
        self.data, self.timeout, self._tried = str(out.facts.get("data", "")), out.args.timeout, False

    def require_one_job(self) -> None:
        """Ranks that disagree on the flags or the data would hang, or quietly train something else."""
        own = declared(self.out.args, "per_node")
        require_same(
            {name: value for name, value in self.out.settings.items() if name not in own}, self.timeout
        )
        require_same({"data": self.data}, self.timeout)
        first = broadcast(self.fingerprints, 0, cpu_group(self.timeout))
        found = [difference(first[split], self.fingerprints[split]) for split in first]
        for rank, problems in enumerate(gather([problem for problem in found if problem], self.timeout)):
            if problems:
                raise UsageError(f"rank {rank} has other data than rank 0 ({problems[0]}). Give all the same.")

    def save(self, state: Snapshot) -> None:
        """Add what says which job this is, and replace the last snapshot in one step."""
        if not self.out.writer:
            return
        require_finite([state["LOSS_SUM"]], state["MODEL_STATE"])
        job = dict(FORMAT=FORMAT, SETTINGS=self.out.settings, DATA=self.data, FINGERPRINTS=self.fingerprints)
        if not self._tried:
            require_readable(state)
            self._tried = True
        self.out.begin(position(state))
        save_tensors(self.path, state | job)

    def load_newest(self, like: dict[str, Any] | None = None) -> Snapshot | None:
        """Give every rank the newest snapshot that any node has. Its weights must be shaped `like` these."""
        snapshot, reached, problem = None, (-1, -1), None
        if os.environ["LOCAL_RANK"] == "0" and os.path.lexists(self.path):
            try:
                snapshot = read(self.path)
                snapshot["NOTES"] = self.check(snapshot, like)
                reached = (snapshot["EPOCHS_RUN"], snapshot["SAMPLES"])
            except UsageError as error:
                problem = str(error)
        found = gather((reached, problem, str(self.path), socket.gethostname()), self.timeout)
        for rank, (_, problem, _, host) in enumerate(found):
            if problem:
                raise UsageError(problem if rank == dist.get_rank() else f"on {host} (rank {rank}), {problem}")

        source = max(range(len(found)), key=lambda rank: found[rank][0])
        newest, _, path, host = found[source]
        if newest == (-1, -1):
            return None
        shared = broadcast(snapshot, source, cpu_group(self.timeout))
        notes = shared.pop("NOTES")
        if self.out.writer and reached != newest:
            save_tensors(self.path, shared)  # From here on, this node's disk is enough to carry on from.
        return shared | {"NOTES": notes, "PATH": path if source == 0 else f"{path} on {host} (rank {source})"}

    def check(self, snapshot: Snapshot, like: dict[str, Any] | None) -> list[str]:
        """Refuse another job's snapshot. Returns the changes that are allowed."""
        try:
            notes = changes_since(snapshot["SETTINGS"], self.out.settings, self.out.args)
        except UsageError as error:
            raise UsageError(f"{self.path} {error}") from error
        saved, now = snapshot.get("FINGERPRINTS") or {}, self.fingerprints
        changed = {split: difference(saved[split], now[split]) for split in saved.keys() & now.keys()}
        if self.data and snapshot["DATA"] and snapshot["DATA"] != self.data:
            changed["train"] = f"{snapshot['DATA']}; now {self.data}"
        if changed.get("train"):
            raise UsageError(f"{self.path} is from other data ({changed['train']}). {FIX}")
        if like is not None and shapes(like) != shapes(snapshot["MODEL_STATE"]):
            raise UsageError(f"{self.path} holds the weights of another model. {FIX}")
        if changed.get("test"):
            notes.append(f"the held-out data has changed ({changed['test']}), so scores may not compare.")
        if not changed and not (self.data and snapshot["DATA"]):
            notes.append("the snapshot has no fingerprint, so it cannot tell whether the data is the same.")
        return notes

    def resume(self, snapshot: Snapshot, epochs: int, mid_epoch: bool = False) -> Progress:
        """Take up the snapshot's position, and say what will happen. `mid_epoch`: the loop can start in one."""
        progress, path = position(snapshot), snapshot["PATH"]
        if progress.samples and not mid_epoch:
            raise UsageError(f"{path} stopped in mid-epoch. Carry on with the script that wrote it.")
        self.out.resumed = True
        done = f"{progress.epochs_run} epochs and {progress.samples} samples done, step {progress.step}"
        say(f"Resuming from {path}: {done}.")
        if progress.epochs_run < epochs:
            for note in snapshot.get("NOTES", []):
                say(f"note: {note}")
            return progress
        say("Nothing to train: the job is already finished. Ask for more epochs to carry on.")
        if self.out.writer:
            (self.out.write_metrics if (self.out.path / "run.json").exists() else self.out.begin)(progress)
        return progress


def position(snapshot: Snapshot) -> Progress:
    return Progress(**{key.lower(): snapshot[key] for key in POSITION})


def load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """load_state_dict, except that a rate or other setting that this run was built with anew takes effect."""
    groups = optimizer.param_groups
    if [len(group["params"]) for group in groups] != [len(group["params"]) for group in state["param_groups"]]:
        raise UsageError(f"the snapshot's optimizer has other groups of parameters than this one. {FIX}")
    wanted = [as_built(group) for group in groups]
    optimizer.load_state_dict(state)
    for group, now in zip(optimizer.param_groups, wanted, strict=True):
        then = group.get("as_built", {})
        group.update({key: value for key, value in now.items() if key not in then or then[key] != value})
        group.update(as_built=now, scaled_lr=group["lr"])


@contextmanager
def throwaway_step(model: torch.nn.Module) -> Iterator[None]:
    """Undo the forward and backward pass that is run inside.

    DDP regroups its gradient buckets after the first backward pass, which changes the order in which
    three or more ranks add. Unless that is over, the first step after a resume rounds differently.
    """
    buffers = [buffer.clone() for buffer in model.train().buffers()]
    yield
    model.zero_grad()
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)
