"""What the recipes share: their set-up, batches that follow from the step, and atomic saves."""

import argparse
import contextlib
import io
import json
import math
import os
import pickle
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset

# A resume refuses a change in any other flag. It compares the data itself, and not its path.
MAY_CHANGE = ("steps", "patience", "workers", "out", "device", "timeout", "data", "test_data")
RESULTS = ("checkpoint.pt", "metrics.jsonl", "best.pt", "samples.png")


def say(line: str) -> None:
    if dist.get_rank() == 0:
        with contextlib.suppress(OSError):  # The job outlives whatever reads its output.
            os.write(1, f"{line}\n".encode())


def fail(message: str) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(10)  # If the node's first process finds it too, torchrun ends this one first.
    sys.exit(f"error: {message}")


class Parser(argparse.ArgumentParser):
    """With the flags of every recipe. `rates` has each optimizer's default learning rate."""

    def __init__(self, description: str | None, steps: int, rates: dict[str, float]) -> None:
        super().__init__(
            description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        self.rates = rates
        out = f"runs/{Path(sys.argv[0]).stem}"
        self.add("--steps", type=count, default=steps, help="steps to train in all")
        self.add("--global_batch_size", type=count, default=96, help="samples a step, of all ranks")
        self.add("--optimizer", choices=rates, default="adam", help="update rule")
        self.add("--lr", type=positive, help=f"learning rate; by optimizer if not given: {rates}")
        self.add("--eval_every", type=count, default=50, help="steps between evaluations and saves")
        self.add("--seed", type=int, default=0, help="fixes the weights, the order and the noise")
        self.add("--workers", type=whole, default=0, help="loader processes for each rank")
        self.add("--out", type=Path, default=out, help="directory for the results")
        self.add("--device", default="auto", help="auto, cpu, or a type of accelerator")
        self.add("--timeout", type=positive, default=300, help="most seconds to wait for a peer")

    def add(self, flag: str, **options: Any) -> None:
        spellings = dict.fromkeys([flag, flag.replace("_", "-")])
        self.add_argument(*spellings, **options)

    def error(self, message: str) -> NoReturn:
        fail(f"{message}. See --help.")

    def parse(self) -> argparse.Namespace:
        args = self.parse_args()
        if args.lr is None:
            args.lr = self.rates[args.optimizer]
        return args


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number, not {text}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number above 0, not {text}")
    return float(text)


def count(text: str) -> int:
    positive(text)
    return whole(text)


def choose_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = accelerator.type if accelerator else "cpu"
    if name == "auto":
        name = "cpu" if available == "mps" else available  # No backend serves MPS.
    if name == "cpu":
        return torch.device("cpu")
    devices = torch.accelerator.device_count() if name == available else 0
    if devices < int(os.environ["LOCAL_WORLD_SIZE"]):
        fail(f"this node has {devices} {name} devices. Start as many ranks, or use --device cpu.")
    return torch.device(name, int(os.environ["LOCAL_RANK"]))


def ddp_setup(args: argparse.Namespace) -> torch.device:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        fail("this script needs torchrun. Use `torchrun --standalone` in place of `python`.")
    threading.Thread(target=exit_with_launcher, args=(os.getppid(),), daemon=True).start()
    # The device comes first: a group that is made before it would put every process on device 0.
    device = choose_device(args.device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    backend = dist.get_default_backend_for_device(device)
    if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] and sys.platform == "linux":
        # One machine needs no network.
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    timeout = timedelta(seconds=args.timeout)
    store, rank, world_size = restart_safe_store(timeout)
    # Bind the group to this device. Otherwise the backend has to guess which one it uses.
    bound = None if device.type == "cpu" else device
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=bound
    )
    say(f"device {device} | backend {backend} | world size {world_size}")
    return device


def restart_safe_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """After a restart, torchrun's store still holds the dead workers' addresses.

    So move to keys under a new token. Each rank asks for it with a random nonce, which no earlier
    attempt can have answered.
    """
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    deadline = time.monotonic() + timeout.total_seconds()
    if rank == 0:
        token = os.urandom(16).hex()
    else:
        nonce = os.urandom(16).hex()
        store.set(f"nonce/{rank}", nonce)
        token = store.get(f"answer/{nonce}").decode()
    store.add(f"{token}/arrived", 1)
    while rank == 0 and store.add(f"{token}/arrived", 0) < world_size:
        if time.monotonic() > deadline:
            fail("some ranks never joined the job. Check that they started, or raise --timeout.")
        for peer in range(1, world_size):
            if store.check([f"nonce/{peer}"]):
                nonce = store.get(f"nonce/{peer}").decode()
                store.set(f"answer/{nonce}", token)
        time.sleep(0.02)
    return dist.PrefixStore(token, store), rank, world_size


def exit_with_launcher(launcher: int) -> None:
    while os.getppid() == launcher:  # After kill -9, torchrun cannot end its workers itself.
        time.sleep(0.2)
    os._exit(1)


def warm_up(model: DDP, *inputs: torch.Tensor) -> None:
    """Run one backward pass and discard it.

    DDP regroups its buckets after the first pass, which changes the rounding. A resumed run would
    otherwise differ from an unbroken one.
    """
    buffers = [buffer.clone() for buffer in model.buffers()]
    outputs = model(*inputs)
    if isinstance(outputs, torch.Tensor):
        outputs = [outputs]
    elif isinstance(outputs, dict):  # As from a Hugging Face model.
        outputs = outputs.values()
    trained = [output for output in outputs if getattr(output, "requires_grad", False)]
    torch.autograd.backward([output.sum() for output in trained])
    model.zero_grad()
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)


def seed_from(*position: int) -> None:
    """Random state that follows from the position needs no saving."""
    torch.manual_seed(hash(position) % 2**32)  # This seeds the accelerators too.
    seed_cpu_from(*position)


def seed_cpu_from(*position: int) -> None:
    # Unlike a string's, the hash of integers is the same in every process.
    seed = hash(position) % 2**32
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


class Seeded(Dataset):
    """A sample's augmentation follows from its position, whichever rank or worker fetches it."""

    def __init__(self, fetch: Callable[[Any], Any]) -> None:
        self.fetch = fetch

    def __getitem__(self, key: tuple[tuple[int, ...], Any]) -> Any:
        position, item = key
        seed_cpu_from(*position)
        return self.fetch(item)


def share(total: int, rank: int) -> range:
    """Which of `total` rows are that rank's. Shares differ in length by one at most."""
    world_size = dist.get_world_size()
    return range(total * rank // world_size, total * (rank + 1) // world_size)


def steps_per_epoch(samples: int, args: argparse.Namespace) -> int:
    world_size = dist.get_world_size()
    if not world_size <= args.global_batch_size <= samples:
        fail(f"--global_batch_size needs a number from {world_size} to {samples}.")
    return samples // args.global_batch_size


def training_loader(dataset: Any, steps_done: int, args: argparse.Namespace) -> DataLoader:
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

    return DataLoader(
        Seeded(dataset.__getitem__), batch_sampler=batches(), num_workers=args.workers
    )


def held_out_loader(dataset: Any, args: argparse.Namespace) -> DataLoader:
    """Each sample once. DistributedSampler would repeat some, to make the shares equal."""
    keys = [((args.seed, index), index) for index in share(len(dataset), dist.get_rank())]
    batch_size = len(share(args.global_batch_size, dist.get_rank()))
    return DataLoader(
        Seeded(dataset.__getitem__), batch_size, sampler=keys, num_workers=args.workers
    )


def share_buffers(module: nn.Module) -> None:
    """Such as batch-norm statistics, which differ between ranks. Rank 0's are the ones saved."""
    for buffer in module.buffers():
        dist.broadcast(buffer, src=0)


def mean_loss(losses: list[torch.Tensor]) -> float:
    """Over these steps and all ranks. It empties the list."""
    total = torch.stack(losses).mean()
    losses.clear()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def require_finite(weights: Iterable[torch.Tensor]) -> None:
    """Call before a save, or NaN would replace the only snapshot."""
    if not all(weight.isfinite().all() for weight in weights):
        fail(
            "the weights are no longer finite, and were not saved. Look for NaN in the data, or "
            "start again with a lower --lr and another --out."
        )


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[io.BufferedWriter]:
    """A kill or a full disk while writing to `path` itself would destroy the last good file."""
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}. Make room, or choose another --out.")


def on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value


def save(value: dict[str, Any], path: Path) -> None:
    if dist.get_rank() == 0:
        with atomically(path) as file:
            torch.save(on_cpu(value), file)


def settings_of(args: argparse.Namespace, data: str) -> dict[str, str]:
    flags = {
        f"--{name}": str(value) for name, value in vars(args).items() if name not in MAY_CHANGE
    }
    return {"the script": Path(sys.argv[0]).name, "the data": data} | flags


def save_snapshot(snapshot: dict[str, Any], args: argparse.Namespace, data: str) -> None:
    """`snapshot` has the STEP, and the HISTORY of evaluations, from which metrics.jsonl is made."""
    save(snapshot | {"FORMAT": 1, "SETTINGS": settings_of(args, data)}, args.out / "snapshot.pt")
    write_metrics(snapshot["HISTORY"], args)
    dist.barrier()  # When one rank exits, torchrun kills the rest, so all wait for the save.


def write_metrics(history: list[dict[str, Any]], args: argparse.Namespace) -> None:
    if dist.get_rank() == 0:
        with atomically(args.out / "metrics.jsonl") as file:
            file.writelines(f"{json.dumps(row)}\n".encode() for row in history)


def report(step: int, **scores: float) -> dict[str, Any]:
    """Print an evaluation, and return its row for metrics.jsonl."""
    # As Python's own numbers. A snapshot that held NumPy's could not be loaded safely.
    scores = {name: np.asarray(value).item() for name, value in scores.items()}
    parts = [f"{name.replace('_', ' ')} {value:.4g}" for name, value in scores.items()]
    say(" | ".join([f"step {step}", *parts]))
    return {"step": step, "world_size": dist.get_world_size()} | scores


def read_snapshot(out: Path) -> dict[str, Any] | str:
    """Empty if there is none. A string says what is wrong."""
    path = out / "snapshot.pt"
    if not path.exists():
        others = [name for name in RESULTS if (out / name).exists()]
        return f"{out} has another run's {others[0]}" if others else {}
    try:
        snapshot = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, LookupError, RuntimeError, pickle.UnpicklingError):
        return f"{path} cannot be read"
    if not isinstance(snapshot, dict) or "the script" not in snapshot.get("SETTINGS", {}):
        return f"{path} is from another script"
    return snapshot


def load_snapshot(args: argparse.Namespace, data: str) -> dict[str, Any]:
    """Empty for a new run. `data` describes the data, which must not have changed.

    Rank 0 sends it to the others, so only it needs to see the file.
    """
    found = [read_snapshot(args.out) if dist.get_rank() == 0 else {}]
    dist.broadcast_object_list(found, src=0)
    snapshot = found[0]
    if isinstance(snapshot, str):
        fail(f"{snapshot}. Move it away, or choose another --out.")
    if not snapshot:
        return {}
    for name, value in settings_of(args, data).items():
        saved = snapshot["SETTINGS"].get(name)
        if saved != value:
            fail(f"in {args.out}, {name} was {saved}, not {value}. Keep it, or use another --out.")
    say(f"Resuming from {args.out / 'snapshot.pt'}: step {snapshot['STEP']}.")
    if snapshot["STEP"] >= args.steps:
        say("Nothing to train: the job is already finished. Raise --steps to carry on.")
    write_metrics(snapshot["HISTORY"], args)  # A kill may have come between the two files.
    return snapshot


def leave() -> None:
    dist.barrier()  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()
