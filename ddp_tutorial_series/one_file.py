"""Lesson 4's essentials in one file that imports only torch: paste what you need into your own
script.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 one_file.py 5 --out runs/one_file

Your own job goes into make_data, make_model and make_scheduler. your-job.md lists the numbered
comments.
"""

import argparse
import atexit
import contextlib
import multiprocessing
import multiprocessing.resource_tracker
import os
import random
import signal
import sys
import threading
import time
import warnings
import zipfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader, Dataset, TensorDataset

# A resume refuses a change in any other flag.
MAY_CHANGE = ("epochs", "out", "device", "timeout", "workers")
STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As by nohup.
    STOP_SIGNALS.append(signal.SIGHUP)


def make_data() -> tuple[TensorDataset, TensorDataset]:
    """Put your own Datasets here. These are points around 10 centres, the same on every rank."""
    labels = torch.randint(10, (2901,))
    points = torch.randn(10, 20)[labels] + torch.randn(len(labels), 20)
    train = TensorDataset(points[:2400], labels[:2400])
    test = TensorDataset(points[2400:], labels[2400:])
    return train, test


def make_model(dropout: float) -> nn.Module:
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Dropout(dropout), nn.Linear(64, 10))


def make_scheduler(
    optimizer: Optimizer, steps_per_epoch: int, epochs: int
) -> lr_scheduler.LRScheduler:
    """It is stepped after every batch.

    This one lowers the rate by 5% an epoch, however long that is.

    For a cosine: lr_scheduler.CosineAnnealingLR(optimizer, T_max=steps_per_epoch * epochs).
    """
    return lr_scheduler.ExponentialLR(optimizer, gamma=0.95 ** (1 / steps_per_epoch))


def say(line: str) -> None:
    if dist.get_rank() == 0:
        with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee`. That must not cost a save.
            os.write(1, f"{line}\n".encode())


def fail(message: str) -> NoReturn:
    """For a mistake that every rank finds. One process of each node prints it."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        sys.exit(f"error: {message}")
    sys.exit(1)


def choose_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = accelerator.type if accelerator else "cpu"
    if name == "auto":
        name = "cpu" if available == "mps" else available  # No backend serves MPS.
    if name == "cpu":
        return torch.device("cpu")
    devices = torch.accelerator.device_count() if name == available else 0
    if devices < int(os.environ["LOCAL_WORLD_SIZE"]):
        fail(
            f"this node has {devices} {name} devices. Start as many processes, or use --device cpu."
        )
    return torch.device(name, int(os.environ["LOCAL_RANK"]))


def ddp_setup(name: str, timeout: timedelta) -> torch.device:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        fail("this script needs torchrun. Use `torchrun --standalone` in place of `python`.")
    # 1. Set the device by LOCAL_RANK before making the group, or every process uses device 0.
    device = choose_device(name)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    backend = dist.get_default_backend_for_device(device)
    if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] and sys.platform == "linux":
        # One machine needs no network.
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    store, rank, world_size = restart_safe_store(timeout)
    # Bind the group to this device. Otherwise the backend has to guess which one it uses.
    bound = None if device.type == "cpu" else device
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=bound
    )
    return device


def restart_safe_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    # 2. After a restart, torchrun's store still holds the dead workers' addresses, so move to keys
    # under a new token. Each rank asks for it with a random nonce, which no earlier attempt can
    # have answered.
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


def seed_from(*position: int) -> None:
    # 5. Random state that follows from the position needs no saving.
    torch.manual_seed(hash(position) % 2**63)  # This seeds the accelerators too.
    seed_cpu_from(*position)


def seed_cpu_from(*position: int) -> None:
    # Unlike a string's, the hash of integers is the same in every process.
    seed = hash(position) % 2**63
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)


class SeededDataset(Dataset):
    """5. A sample's augmentation follows from the epoch and its index, in any process."""

    def __init__(self, dataset: Any, seed: int, epoch: int) -> None:
        self.dataset = dataset
        self.seed = seed
        self.epoch = epoch

    def __getitem__(self, index: int) -> Any:
        seed_cpu_from(self.seed, self.epoch, index)
        return self.dataset[index]


def remaining_batches(samples: int, step: int, args: argparse.Namespace) -> list[list[int]]:
    """This rank's samples, for each step from `step` to the end of its epoch."""
    # 5. Every rank makes the same table, with a row for each step, and takes its own columns.
    steps_per_epoch = samples // args.global_batch_size
    epochs_done, steps_done = divmod(step, steps_per_epoch)
    seed_from(args.seed, epochs_done + 1)
    order = torch.randperm(samples)[: steps_per_epoch * args.global_batch_size]
    table = order.view(steps_per_epoch, args.global_batch_size)
    return table[steps_done:, dist.get_rank() :: dist.get_world_size()].tolist()


def start_loading(loader: DataLoader) -> Iterator[Any]:
    # 7. A stop signal reaches loader workers too. They inherit this block, and so survive it.
    if loader.num_workers > 0:
        # Now, because starting it lifts the block.
        multiprocessing.resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    batches = iter(loader)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return batches


def kill_loader_workers() -> None:
    """At its exit, Python would send them the signal that they block, and then wait for ever."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Otherwise PyTorch reports their end as a crash.
    for worker in multiprocessing.active_children():
        worker.kill()


def warm_up(model: DDP, train: Dataset, device: torch.device) -> None:
    # 8. DDP regroups its buckets after one backward pass, which changes its rounding. Get that over
    # first, and leave no trace of it in the gradients or in buffers such as batch-norm statistics.
    buffers = [buffer.clone() for buffer in model.buffers()]
    inputs, labels = next(iter(DataLoader(train, batch_size=2)))
    F.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
    model.zero_grad()
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)


@torch.no_grad()
def evaluate(
    module: nn.Module, test: Any, device: torch.device, batch_size: int, workers: int
) -> list[float]:
    """The mean loss and the accuracy."""
    module.eval()
    # Such as batch-norm statistics: score with those that get saved.
    for buffer in module.buffers():
        dist.broadcast(buffer, src=0)
    # 3. Each sample once: DistributedSampler repeats some to make the shards equal. Since these
    # differ in length, use the bare module, because DDP would wait for ranks that have finished.
    shard = range(dist.get_rank(), len(test), dist.get_world_size())
    loader = DataLoader(test, batch_size, sampler=shard, num_workers=workers)
    loss_sum = torch.zeros((), device=device)
    correct = torch.zeros((), dtype=torch.int64, device=device)
    for inputs, labels in start_loading(loader):
        logits = module(inputs.to(device))
        labels = labels.to(device)
        loss_sum += F.cross_entropy(logits, labels, reduction="sum")
        correct += (logits.argmax(dim=1) == labels).sum()
    dist.all_reduce(loss_sum)
    dist.all_reduce(correct)
    return [loss_sum.item() / len(test), correct.item() / len(test)]


def require_finite(tensors: list[Any]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        fail(
            "the loss or the weights are no longer finite, and were not saved. Look for NaN in "
            "the data and the gradients, or start again with a lower --lr and another --out."
        )


def on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value


def save_atomically(value: dict[str, Any], path: Path) -> None:
    # 6. A kill or a full disk during torch.save(value, path) would destroy the last good file.
    if dist.get_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{path.name}.tmp")
        with open(temporary, "wb") as file:
            torch.save(on_cpu(value), file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)


def summarise(train: Any) -> torch.Tensor:
    """The length, and the means of 64 samples' inputs and labels. NaN for what does not repeat."""
    samples = SeededDataset(train, seed=0, epoch=0)
    indices = [len(train) * place // 64 for place in range(64)]
    means = [[torch.as_tensor(part).double().mean() for part in samples[i]] for i in indices * 2]
    first, second = torch.tensor(means).chunk(2)
    repeatable = first.where((first == second).all(dim=0), torch.nan)
    return F.pad(repeatable.flatten(), (0, 1), value=len(train))


def is_whole(path: Path) -> bool:
    """torch.load skips the archive's checksums, and would accept weights with flipped bits."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.testzip() is None
    return False


def load_snapshot(
    path: Path, settings: dict[str, str], data: torch.Tensor
) -> dict[str, Any] | None:
    """Rank 0 sends it to the others, so only it needs to see the file."""
    found: list[Any] = [None, False]
    if dist.get_rank() == 0:
        if path.exists():
            if not is_whole(path):
                fail(f"{path} is damaged. Restore it, or choose another --out.")
            found[0] = torch.load(path, map_location="cpu", weights_only=True)
        found[1] = path.with_name("checkpoint.pt").exists()
    dist.broadcast_object_list(found, src=0)
    snapshot, has_checkpoint = found
    if snapshot is None and has_checkpoint:
        fail(
            f"{path.parent} has another run's checkpoint.pt. Move it away, or choose another --out."
        )
    if snapshot is None:
        return None
    if snapshot.get("SETTINGS") != settings:
        fail(f"{path} has the settings {snapshot.get('SETTINGS')}. Use those, or another --out.")
    # Another machine may round the samples otherwise.
    if ((snapshot.get("DATA", data) - data).abs() > 1e-3).any():
        fail(f"{path} is from other data. Put that back, or choose another --out.")
    return snapshot


def replan_schedule(snapshot: dict[str, Any], optimizer: Optimizer, scheduler: Any) -> None:
    """Bring a new scheduler to the snapshot's step, and put its state and rates in the snapshot."""
    # 9. The saved scheduler has the old number of epochs. Past its end, a cosine rises again.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that the optimizer has not stepped.
        for _ in range(snapshot["SCHEDULER_STATE"].get("last_epoch", snapshot["STEP"])):
            scheduler.step()
    old_rate = snapshot["OPTIMIZER_STATE"]["param_groups"][0]["lr"]
    new_rate = optimizer.param_groups[0]["lr"]
    if new_rate != old_rate:
        say(
            f"note: the schedule is planned anew, so the rate goes from {old_rate:.3g} to "
            f"{new_rate:.3g}."
        )
    snapshot["SCHEDULER_STATE"] = scheduler.state_dict()
    snapshot["OPTIMIZER_STATE"]["param_groups"] = optimizer.state_dict()["param_groups"]


def main(args: argparse.Namespace) -> None:
    # 7. A handler can run in the middle of an update, so it only records the signal.
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _frame: signals.append(received))
    atexit.register(kill_loader_workers)
    threading.Thread(target=exit_with_launcher, args=(os.getppid(),), daemon=True).start()
    device = ddp_setup(args.device, timedelta(seconds=args.timeout))
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    say(f"device {device} | backend {dist.get_backend()} | world size {world_size}")

    seed_from(args.seed)
    train, test = make_data()
    if not world_size <= args.global_batch_size <= len(train):
        fail(f"--global_batch_size needs a number from {world_size} to {len(train)}.")
    steps_per_epoch = len(train) // args.global_batch_size

    module = make_model(args.dropout).to(device)
    model = DDP(module, device_ids=None if device.type == "cpu" else [device.index])
    optimizer = torch.optim.SGD(module.parameters(), lr=args.lr, momentum=0.9)
    scheduler = make_scheduler(optimizer, steps_per_epoch, args.epochs)
    warm_up(model, train, device)

    # 4. Everything that the loop changes is in the snapshot.
    path = args.out / "snapshot.pt"
    settings = {name: str(value) for name, value in vars(args).items() if name not in MAY_CHANGE}
    step = 0
    data = summarise(train)
    snapshot = load_snapshot(path, settings, data)
    if snapshot is not None:
        step = snapshot["STEP"]
        say(f"Resuming from {path}: step {step}.")
        if step >= steps_per_epoch * args.epochs:
            say("Nothing to train: the job is already finished. Ask for more epochs to carry on.")
        elif snapshot.get("TOTAL_STEPS") != steps_per_epoch * args.epochs:
            replan_schedule(snapshot, optimizer, scheduler)
        module.load_state_dict(snapshot.pop("MODEL_STATE"))
        optimizer.load_state_dict(snapshot.pop("OPTIMIZER_STATE"))
        scheduler.load_state_dict(snapshot.pop("SCHEDULER_STATE"))

    def save() -> None:
        # A finite loss can have a gradient that is not. The weights are the same on every rank.
        require_finite(list(module.parameters()))
        snapshot = {
            "MODEL_STATE": module.state_dict(),
            "OPTIMIZER_STATE": optimizer.state_dict(),
            "SCHEDULER_STATE": scheduler.state_dict(),
            "STEP": step,
            "TOTAL_STEPS": steps_per_epoch * args.epochs,
            "EPOCHS_RUN": step // steps_per_epoch,
            "SETTINGS": settings,
            "DATA": data,
        }
        save_atomically(snapshot, path)
        dist.barrier()  # When one rank exits, torchrun kills the rest, so all wait for the save.

    for epoch in range(step // steps_per_epoch + 1, args.epochs + 1):
        batches = remaining_batches(len(train), step, args)
        loader = DataLoader(
            SeededDataset(train, args.seed, epoch), batch_sampler=batches, num_workers=args.workers
        )
        model.train()
        for inputs, labels in start_loading(loader):
            seed_from(args.seed, step, rank)  # For dropout.
            loss = F.cross_entropy(model(inputs.to(device)), labels.to(device), reduction="sum")
            optimizer.zero_grad()
            # DDP divides the gradients by world_size. Undo that, and divide by the global
            # batch: that is the mean over samples, even if the ranks' batches differ in size.
            (loss * (world_size / args.global_batch_size)).backward()
            optimizer.step()
            scheduler.step()
            step += 1

            # 7. All ranks must stop at the same step, so they all-reduce signals with the loss.
            signalled = torch.tensor(float(len(signals))).to(device)
            totals = torch.stack([loss.detach(), signalled])
            dist.all_reduce(totals)
            total_loss, total_signals = totals.cpu()
            require_finite([total_loss])
            if total_signals > 0:
                save()
                say(
                    f"Stopped by a signal and saved at step {step}. Run the same command to carry "
                    "on."
                )
                dist.destroy_process_group()
                sys.exit(75)
        save()
        test_loss, accuracy = evaluate(module, test, device, len(batches[0]), args.workers)
        rate = optimizer.param_groups[0]["lr"]
        say(f"epoch {epoch} | test loss {test_loss:.4f} | accuracy {accuracy:.2%} | lr {rate:.3g}")

    save_atomically(module.state_dict(), args.out / "checkpoint.pt")
    dist.barrier()  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("epochs", nargs="?", type=int, default=5, help="epochs to train in all")
    parser.add_argument(
        "--out", type=Path, default="runs/one_file", help="directory for the results"
    )
    parser.add_argument(
        "--global_batch_size", "--global-batch-size", type=int, default=48, help="of all ranks"
    )
    parser.add_argument("--optimizer", choices=["sgd"], default="sgd", help="update rule")
    parser.add_argument("--lr", type=float, default=0.02, help="starting learning rate")
    parser.add_argument("--dropout", type=float, default=0.0, help="fraction of units to drop")
    parser.add_argument(
        "--seed", type=int, default=0, help="fixes data, weights, order and dropout"
    )
    parser.add_argument("--workers", type=int, default=0, help="loader processes for each rank")
    parser.add_argument("--device", default="auto", help="auto, cpu, or a type of accelerator")
    parser.add_argument(
        "--timeout", type=float, default=300, help="most seconds to wait for a peer"
    )
    main(parser.parse_args())
