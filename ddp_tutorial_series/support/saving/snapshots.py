"""Save snapshot.pt, find the newest one on any node, and load it into the job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from socket import gethostname
from typing import Any

import torch
import torch.distributed as dist

from ..data.fingerprint import difference
from ..reporting import Progress, RunDirectory, require_finite
from ..reporting.divergence import GOOD_SNAPSHOT
from ..reporting.progress import as_built
from ..reporting.run_directory import PREVIOUS_SNAPSHOT
from ..runtime import UsageError, gather, require_same, say
from ..runtime.collectives import cpu_group
from ..runtime.files import Damaged, add_name, cannot_write, save_tensors
from ..runtime.settings import declared
from .same_job import compare
from .snapshot_format import FIX, POSITION, packed, read_snapshot, require_readable
from .transfer import Part, Snapshot, send_parts, send_whole


class Snapshots:
    """Saves and loads the snapshots of one job.

    A job is identified by its settings, its data's `fingerprints`, and its fact called "data".
    """

    def __init__(self, out: RunDirectory, fingerprints: dict[str, Any] | None = None) -> None:
        self.out = out
        self.path = out.path / "snapshot.pt"
        self.fingerprints = fingerprints or {}
        self.data = str(out.facts.get("data", ""))
        self.timeout = out.args.timeout
        self._tried = False
        self.last_saved: tuple | None = None  # Otherwise loaded.
        self.none_saved = True  # By this launch.
        self._blocks: list[str] = []
        # From the loaded snapshot to the next, if the script does not save it.
        self._carried: Snapshot = {}

    def require_one_job(self) -> None:
        """Refuse ranks with different flags or data, which would hang or train wrongly."""
        own = declared(self.out.args, "per_node")
        require_same(
            {name: value for name, value in self.out.settings.items() if name not in own},
            self.timeout,
        )
        require_same({"data": self.data}, self.timeout)
        received = [self.fingerprints]
        dist.broadcast_object_list(received, 0, cpu_group(self.timeout))
        first = received[0]
        found = [difference(first[split], self.fingerprints[split]) for split in first]
        for rank, problems in enumerate(
            gather([problem for problem in found if problem], self.timeout)
        ):
            if problems:
                raise UsageError(
                    f"rank {rank} has other data than rank 0 ({problems[0]}). Give all the same."
                )

    def save(self, state: Snapshot) -> None:
        """Add what says which job this is, and replace snapshot.pt in one step.

        The one before is kept.
        """
        if self.out.writer and reached(state) != self.last_saved:
            require_finite([state["LOSS_SUM"]], state["MODEL_STATE"], self.out.divergence.advice)
            if not self._tried:
                require_readable(state)
                self._tried = True
            self.out.begin(position(state))
            identity = dict(
                SETTINGS=self.out.settings, DATA=self.data, FINGERPRINTS=self.fingerprints
            )
            self._write(self._carried | state | identity)
            if state["SAMPLES"] == 0:  # These weights have just been evaluated.
                self._keep_if_good(position(state))
        self.last_saved = reached(state)
        self.none_saved = False

    def _keep_if_good(self, progress: Progress) -> None:
        """Link snapshot.pt as snapshot.good.pt, unless the run has diverged."""
        divergence = self.out.divergence
        divergence.first_loss = progress.first_loss
        divergence.follow(progress.history)
        if divergence.is_well(progress.loss_sum, progress.samples):
            try:
                add_name(self.path, self.path.with_name(GOOD_SNAPSHOT))
            except OSError as error:
                raise cannot_write(self.path.with_name(GOOD_SNAPSHOT), error) from error

    def _write(self, snapshot: Snapshot) -> None:
        # A damaged file must not push out the good one before it.
        kept = self.path.with_name("snapshot.damaged.pt" if self.out.damaged else PREVIOUS_SNAPSHOT)
        save_tensors(self.path, snapshot | packed(snapshot["HISTORY"], self._blocks), keep_as=kept)
        self.out.damaged = False

    def _read_here(self, like: Snapshot | None) -> Snapshot | None:
        """This node's newest snapshot that is whole, with its tensors still in the file."""
        previous = self.path.with_name(PREVIOUS_SNAPSHOT)
        if not os.path.lexists(self.path):
            return None
        for path in (self.path, previous) if previous.exists() else (self.path,):
            try:
                snapshot = read_snapshot(path, mapped=True)
                return snapshot | {"NOTES": self.check(snapshot, like), "PATH": str(path)}
            except Damaged:
                self.out.damaged = True
        return None

    def load_newest(
        self, like: Snapshot | None = None, into: Snapshot | None = None
    ) -> Snapshot | None:
        """Give every rank the newest snapshot that any node has.

        Its weights must be shaped `like` these. To spare a copy, they can be written straight
        `into` these.
        """
        found, source, behind = self._find(like or into)
        if source is None:
            return None
        snapshot = send_whole(found, source, cpu_group(self.timeout), {"MODEL_STATE": into})
        if self.out.writer and behind:  # From here on, this node's disk is enough to carry on from.
            self._write(
                {key: value for key, value in snapshot.items() if key not in ("NOTES", "PATH")}
            )
        return snapshot

    def load_part(
        self, part: Part, into: Snapshot, like: Snapshot | None = None
    ) -> Snapshot | None:
        """The same, but each rank receives only its `part`. `into` is laid out like a snapshot."""
        found, source, _ = self._find(like)
        return (
            None
            if source is None
            else send_parts(found, source, cpu_group(self.timeout), into, part)
        )

    def _find(self, like: Snapshot | None) -> tuple[Snapshot | None, int | None, bool]:
        """Returns the newest snapshot if it is here, its rank, and whether ours is older."""
        snapshot = None
        problem = None
        try:
            if os.environ["LOCAL_RANK"] == "0":
                snapshot = self._read_here(like)
        except UsageError as error:
            problem = str(error)
        damage = f"{self.path} is damaged" if self.out.damaged else None
        found = gather(
            (reached(snapshot) if snapshot else (), problem, damage, gethostname()), self.timeout
        )
        source = max(range(len(found)), key=lambda rank: found[rank][0])
        newest = found[source][0]
        for rank, (_, problem, damage, host) in enumerate(found):
            where = "" if rank == dist.get_rank() else f"on {host} (rank {rank}), "
            if problem or (damage and not newest):
                raise UsageError(
                    where + (problem or f"{damage}, and no other copy is whole. {FIX}")
                )
            if damage:
                say(
                    f"note: {where}{damage}, so another copy is used. It will be kept as "
                    "snapshot.damaged.pt."
                )
        if not newest:
            if self.path.with_name(PREVIOUS_SNAPSHOT).exists():
                say(
                    f"note: {self.path} is gone, so this run starts afresh, and not from "
                    f"{PREVIOUS_SNAPSHOT}."
                )
            return None, None, False
        self.last_saved = newest
        if snapshot and source == dist.get_rank():
            where = f" on {gethostname()} (rank {source})" if source else ""
            return snapshot | {"PATH": snapshot["PATH"] + where}, source, False
        return None, source, not snapshot or reached(snapshot) != newest

    def check(self, snapshot: Snapshot, like: dict[str, Any] | None) -> list[str]:
        try:
            return compare(snapshot, self.out, self.fingerprints, like)
        except UsageError as error:
            raise UsageError(f"{self.path} {error}") from error

    def resume(self, snapshot: Snapshot, epochs: int, mid_epoch: bool = False) -> Progress:
        """Take up the snapshot's position, and say what will happen.

        `mid_epoch`: the loop can start in one.
        """
        progress = position(snapshot)
        path = snapshot["PATH"]
        if progress.samples and not (mid_epoch or progress.trained):
            raise UsageError(
                f"{path} stopped in mid-epoch. Carry on with the script that wrote it."
            )
        self.out.resumed = True
        self._carried = {"BEST": snapshot["BEST"]} if "BEST" in snapshot else {}
        done = (
            f"{progress.epochs_run} epochs and {progress.samples} samples done, step "
            f"{progress.step}"
        )
        say(f"Resuming from {path}: {done}.")
        if progress.epochs_run < epochs:
            for note in snapshot.get("NOTES", []):
                say(f"note: {note}")
            # If the snapshot lacks only its evaluation, that will decide.
            if (
                self.out.writer
                and self.path.exists()
                and not self.out.damaged
                and not progress.trained
            ):
                self._keep_if_good(progress)
            return progress
        say("Nothing to train: the job is already finished. Ask for more epochs to carry on.")
        if self.out.writer:
            (self.out.write_metrics if (self.out.path / "run.json").exists() else self.out.begin)(
                progress
            )
        return progress


def position(snapshot: Snapshot) -> Progress:
    counts = {key.lower(): snapshot[key] for key in POSITION}
    return Progress(
        **counts, trained=snapshot.get("TRAINED", False), first_loss=snapshot.get("FIRST_LOSS")
    )


def reached(snapshot: Snapshot) -> tuple[int, int, bool]:
    """Greater for a later snapshot."""
    return snapshot["EPOCHS_RUN"], snapshot["SAMPLES"], snapshot.get("TRAINED", False)


def load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Like load_state_dict, but a setting that this run has changed, such as --lr, is kept."""
    groups = optimizer.param_groups
    if [len(group["params"]) for group in groups] != [
        len(group["params"]) for group in state["param_groups"]
    ]:
        raise UsageError(
            "the snapshot's optimizer has other groups of parameters than this one. "
            "Go back to those, or choose another --out."
        )
    wanted = [as_built(group) for group in groups]
    optimizer.load_state_dict(state)
    for group, now in zip(optimizer.param_groups, wanted, strict=True):
        then = group.get("as_built", {})
        group.update(
            {key: value for key, value in now.items() if key not in then or then[key] != value}
        )
        group.update(as_built=now, scaled_lr=group["lr"])


@contextmanager
def throwaway_step(model: torch.nn.Module) -> Iterator[None]:
    """Undo the forward and backward pass that is run inside.

    DDP regroups its gradient buckets after the first backward pass, which changes the order in
    which three or more ranks add. Without this pass, the first step after a resume rounds
    differently.
    """
    buffers = [buffer.clone() for buffer in model.train().buffers()]
    yield
    model.zero_grad()
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)
