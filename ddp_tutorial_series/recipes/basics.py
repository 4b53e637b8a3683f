"""What the recipes share: their set-up, batches that follow from the step, and their snapshots."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import Dataset, default_collate

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # For support/, in every recipe.

from support.data import Data
from support.runtime import (
    Parser,
    UsageError,
    broadcast,
    count,
    local_device,
    restart_safe_store,
    say,
    seed_cpu,
    set_up_process,
    torchrun_layout,
)
from support.saving import (
    MOVE_IT,
    SnapshotFile,
    claim,
    difference,
    not_ours,
    require_finite,
    save_weights,
    settings_of,
    warming_up,
    write_metrics,
)
from support.stopping import StopVote, in_workers

# A resume refuses a change in any other flag. It compares the data itself, and not its path.
MAY_CHANGE = ("steps", "patience", "workers", "out", "device", "timeout", "data", "test_data")
RESULTS = ("checkpoint.pt", "metrics.jsonl", "best.pt", "samples.png")


def arguments(description: str | None, steps: int, rates: dict[str, float]) -> Parser:
    """The flags of every recipe. `rates` has each optimizer's default learning rate."""
    parser = Parser(description)
    add = parser.add_argument
    out = Path("runs", Path(sys.argv[0]).stem)
    add("--steps", type=count, default=steps, help="steps to train in all")
    add("--global_batch_size", type=count, default=96, help="samples a step, of all ranks")
    add("--eval_every", type=count, default=50, help="steps between evaluations and saves")
    add("--seed", type=int, default=0, help="fixes the weights, the order and the noise")
    add("--out", action="store", type=Path, default=out, help="directory for the results")
    parser.add_optimizer(rates)
    parser.add_workers()
    parser.add_device()
    parser.add_timeout()
    return parser


def ddp_setup(args: Namespace) -> torch.device:
    device = local_device(args.device, *torchrun_layout())
    set_up_process(device)
    # The device comes first: a group that is made before it would put every process on device 0.
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    backend = dist.get_default_backend_for_device(device)
    timeout = timedelta(seconds=args.timeout)
    # Not the default env://, whose store still lists the dead workers after a restart.
    store, rank, world_size = restart_safe_store(timeout, device.type)
    # Bind the group to this device. Otherwise the backend has to guess which one it uses.
    bound = None if device.type == "cpu" else device
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=bound
    )
    say(f"device {device} | backend {backend} | world size {world_size}")
    return device


def warm_up(model: DDP, *inputs: torch.Tensor) -> None:
    """Run one backward pass and discard it.

    DDP regroups its buckets after the first pass, which changes the rounding. A resumed run would
    otherwise differ from an unbroken one.
    """
    with warming_up(model):
        outputs = model(*inputs)
        if isinstance(outputs, torch.Tensor):
            outputs = [outputs]
        elif isinstance(outputs, dict):  # As from a Hugging Face model.
            outputs = outputs.values()
        trained = [output for output in outputs if getattr(output, "requires_grad", False)]
        torch.autograd.backward([output.sum() for output in trained])


def seed_from(*position: int) -> None:
    """Random state that follows from the position needs no saving."""
    torch.manual_seed(hash(position) % 2**32)  # This seeds the accelerators too.
    seed_cpu_from(*position)


def seed_cpu_from(*position: int) -> None:
    # Unlike a string's, the hash of integers is the same in every process.
    seed_cpu(hash(position) % 2**32)


class Seeded(Dataset):
    """A sample's augmentation follows from its position, whichever rank or worker fetches it."""

    def __init__(self, fetch: Callable[[Any], Any]) -> None:
        self.fetch = fetch

    def __getitem__(self, batch: list[tuple[tuple[int, ...], Any]]) -> Any:
        samples = []
        for position, item in batch:
            seed_cpu_from(*position)
            try:
                samples.append(self.fetch(item))
            except UsageError as error:
                return error  # Raised in a worker, it would arrive wrapped in a traceback.
        return default_collate(samples)


def load(fetch: Callable[[Any], Any], batches: Iterable[Any], args: Namespace) -> Iterator[Any]:
    """Each of `batches` is a list of (position, item), and `fetch` makes a sample of an item."""
    seeded = Seeded(fetch)
    loader: Iterable[Any] = map(seeded.__getitem__, batches)
    if args.workers:
        loader = in_workers(seeded, batches, args.workers, False, args.timeout)
    for batch in loader:
        if isinstance(batch, UsageError):
            raise batch
        yield batch


def share(total: int, rank: int) -> range:
    """Which of `total` rows are that rank's. Shares differ in length by one at most."""
    world_size = dist.get_world_size()
    return range(total * rank // world_size, total * (rank + 1) // world_size)


def steps_per_epoch(samples: int, args: Namespace) -> int:
    world_size = dist.get_world_size()
    if not world_size <= args.global_batch_size <= samples:
        raise UsageError(f"--global_batch_size needs a number from {world_size} to {samples}.")
    return samples // args.global_batch_size


def training_loader(dataset: Any, steps_done: int, args: Namespace) -> Iterator[Any]:
    """This rank's share of each batch that is left. The batches are the same at any world size."""
    steps = steps_per_epoch(len(dataset), args)
    rows = share(args.global_batch_size, dist.get_rank())

    def batches() -> Iterator[list[Any]]:
        for step in range(steps_done, args.steps):
            epoch, place = divmod(step, steps)
            if place == 0 or step == steps_done:
                generator = torch.Generator().manual_seed(hash((args.seed, epoch)) % 2**32)
                order = torch.randperm(len(dataset), generator=generator)
            indices = order[place * args.global_batch_size :][rows.start : rows.stop].tolist()
            yield [((args.seed, epoch, index, 0), index) for index in indices]

    return load(dataset.__getitem__, batches(), args)


def held_out_loader(dataset: Any, args: Namespace) -> Iterator[Any]:
    """Each sample once. DistributedSampler would repeat some, to make the shares equal."""
    keys = [((args.seed, index), index) for index in share(len(dataset), dist.get_rank())]
    size = len(share(args.global_batch_size, dist.get_rank()))
    batches = [keys[start : start + size] for start in range(0, len(keys), size)]
    return load(dataset.__getitem__, batches, args)


def share_buffers(module: nn.Module) -> None:
    """Such as batch-norm statistics, which differ between ranks. Rank 0's are the ones saved."""
    for buffer in module.buffers():
        dist.broadcast(buffer, src=0)


def identify(train: Any, test: Any, args: Namespace) -> tuple[str, dict[str, Any]]:
    """What a resume compares of two map-style Datasets."""
    return f"{len(train)} + {len(test)} samples", Data(train, test).fingerprints(args)


class Run:
    """A job's --out and its position. From here on, a signal makes it save and stop.

    Only rank 0 reads and writes, so only it needs to see the directory.
    """

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.file = SnapshotFile(args.out)
        self.step = 0
        self.history: list[dict[str, Any]] = []  # The lines of metrics.jsonl.
        self.losses: dict[str, list[float]] = {}  # Of each step since the last evaluation.
        self.unread: dict[str, list[torch.Tensor]] = {}  # Reading makes a step wait for the device.
        self.values: dict[str, Any] = {}  # Plain ones, which the recipe wants in the snapshot.
        self.is_writer = dist.get_rank() == 0
        self.vote = StopVote()
        self.vote.join(args.timeout)
        if self.is_writer:
            self.lock = claim(args.out)

    def read_snapshot(self) -> dict[str, Any] | None:
        snapshot = self.file.read()
        self.file.report_damage(has_other_copy=bool(snapshot))
        if snapshot and "the script" not in snapshot["SETTINGS"]:
            raise UsageError(f"{self.file.path} is from another script. {MOVE_IT}")
        for name in RESULTS:
            if not snapshot and (self.args.out / name).exists():
                raise not_ours(self.args.out / name)
        return snapshot

    def resume(self, parts: dict[str, Any], data: str, fingerprints: dict[str, Any]) -> None:
        """`parts` have a state_dict, under their names in the snapshot. The rest names the data."""
        flags = settings_of(self.args)
        self.parts = parts
        self.fingerprints = fingerprints
        self.settings = {"the script": Path(sys.argv[0]).name, "the data": data}
        self.settings |= {f"--{name}": str(flags[name]) for name in flags if name not in MAY_CHANGE}
        found = self.read_snapshot() if self.is_writer else None
        snapshot = broadcast(found, self.args.timeout)
        if snapshot:
            self.require_same_job(snapshot)
            for name, part in parts.items():
                part.load_state_dict(snapshot[name])
            self.step = snapshot["STEP"]
            self.history = snapshot["HISTORY"]
            self.losses = snapshot.get("LOSSES", {})
            self.values = {name: snapshot.get(name, value) for name, value in self.values.items()}
            say(f"Resuming from {snapshot['PATH']}: step {self.step}.")
            if self.step >= self.args.steps:
                say("Nothing to train: the job is already finished. Raise --steps to carry on.")
            self.write_metrics()  # A kill may have come between the two files.

    def require_same_job(self, snapshot: dict[str, Any]) -> None:
        out = self.args.out
        for name, value in self.settings.items():
            saved = snapshot["SETTINGS"].get(name)
            if saved != value:
                raise UsageError(
                    f"in {out}, {name} was {saved}, not {value}. Keep it, or use another --out."
                )
        if "FINGERPRINTS" not in snapshot:
            say("note: an earlier version saved this, so not all of its data could be compared.")
        for split, saved in snapshot.get("FINGERPRINTS", {}).items():
            if how := difference(saved, self.fingerprints[split]):
                raise UsageError(
                    f"{out} is from other data ({how}). Put that back, or use another --out."
                )

    def steps(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Until the first of these, a signal stops the job at once, since nothing has changed."""
        for batch in batches:
            self.vote.begin_step()
            seed_from(self.args.seed, self.step, dist.get_rank())  # For dropout.
            yield batch

    def finish_step(self, **losses: torch.Tensor) -> None:
        """If any rank has had a signal, all save and exit in here."""
        self.step += 1
        for name, loss in losses.items():
            self.unread.setdefault(name, []).append(loss.detach())
        if self.vote.should_stop():
            self.read_losses()
            self.save()
            self.vote.exit(self)

    def read_losses(self) -> None:
        for name, losses in self.unread.items():
            sums = torch.stack(losses)
            dist.all_reduce(sums)
            self.losses.setdefault(name, []).extend((sums / dist.get_world_size()).tolist())
        self.unread = {}

    @property
    def evaluation_is_due(self) -> bool:
        """Also at the start, if the job was stopped during one."""
        is_time = self.step % self.args.eval_every == 0 or self.step == self.args.steps
        return is_time and bool(self.losses or self.unread)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """A signal or an error inside saves the training at once."""
        self.read_losses()
        self.require_finite()
        with self.vote.interruptible(self, self.save):
            yield

    def report(self, **scores: float) -> None:
        """Print an evaluation, with the mean losses since the last, and add it to the history."""
        means = {name: np.mean(losses) for name, losses in self.losses.items()}
        self.losses = {}
        # As Python's own numbers. A snapshot that held NumPy's could not be loaded safely.
        row = {name: np.asarray(value).item() for name, value in (means | scores).items()}
        parts = [f"{name.replace('_', ' ')} {value:.4g}" for name, value in row.items()]
        say(" | ".join([f"step {self.step}", *parts]))
        self.history.append({"step": self.step, "world_size": dist.get_world_size()} | row)

    def require_finite(self) -> None:
        """Or NaN would replace a good snapshot."""
        advice = "Look for NaN in the data, or start again with a lower --lr and another --out."
        for part in self.parts.values():
            if isinstance(part, nn.Module):
                require_finite([], part.state_dict(), lambda: advice)

    def save(self) -> None:
        if not self.is_writer:
            return
        self.require_finite()
        snapshot = {name: part.state_dict() for name, part in self.parts.items()} | self.values
        snapshot |= {"STEP": self.step, "HISTORY": self.history, "LOSSES": self.losses}
        snapshot |= {"SETTINGS": self.settings, "FINGERPRINTS": self.fingerprints}
        self.file.write(snapshot)
        self.write_metrics()

    def write_metrics(self) -> None:
        if self.is_writer:
            write_metrics(self.args.out, self.history)

    def save_weights(self, weights: dict[str, Any], name: str = "checkpoint.pt") -> None:
        if self.is_writer:
            save_weights(self.args.out / name, weights)

    def close(self) -> None:
        self.vote.close()
        dist.barrier()  # No rank leaves while another may still need its connections.
        dist.destroy_process_group()
