"""Lesson 4's essentials in one file that imports only torch: paste what you need into your own script.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 one_file.py 5 --out runs/one_file

The numbered comments are the pieces that README.md goes through.
"""

import argparse
import functools
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

MAY_CHANGE = ("epochs", "out", "device", "timeout")  # A resume refuses a change in any other flag.


def restart_safe_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    # 2. After a restart, torchrun's store still holds the dead workers' addresses, so move to keys under a
    # new token. Each rank asks for it with a random nonce, which no earlier attempt can have answered.
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    token, deadline = os.urandom(16).hex(), time.monotonic() + timeout.total_seconds()
    if rank > 0:
        store.set(f"nonce/{rank}", token)
        token = store.get(f"answer/{token}").decode()
    store.add(f"{token}/arrived", 1)
    while rank == 0 and store.add(f"{token}/arrived", 0) < world_size:
        if time.monotonic() > deadline:
            sys.exit("error: some ranks never joined the job. Check that they started, or raise --timeout.")
        for key in (f"nonce/{peer}" for peer in range(1, world_size)):
            if store.check([key]):
                store.set(f"answer/{store.get(key).decode()}", token)
        time.sleep(0.02)
    return dist.PrefixStore(token, store), rank, world_size


def ddp_setup(name: str, timeout: timedelta) -> torch.device:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        sys.exit("error: this script needs torchrun. Use `torchrun --standalone` in place of `python`.")
    # 1. The device comes first, by LOCAL_RANK: a group that is made before it puts every process on device 0.
    found = torch.accelerator.current_accelerator(check_available=True)
    kind = name if name != "auto" else found.type if found and found.type != "mps" else "cpu"
    device = torch.device("cpu" if kind == "cpu" else f"{kind}:{os.environ['LOCAL_RANK']}")
    if kind != "cpu":
        devices = torch.accelerator.device_count() if found and found.type == kind else 0
        if devices < int(os.environ["LOCAL_WORLD_SIZE"]):
            sys.exit(f"error: this node has {devices} {kind} devices. Start as many, or use --device cpu.")
        torch.accelerator.set_device_index(device.index)
    backend = dist.get_default_backend_for_device(device)
    if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] and sys.platform == "linux":
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")  # One machine needs no network.
    store, rank, world_size = restart_safe_store(timeout)
    bound = None if device.type == "cpu" else device  # Or the backend guesses the group's device.
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=bound
    )
    return device


def exit_with_launcher(launcher: int) -> None:
    while os.getppid() == launcher:  # After kill -9, torchrun cannot end its workers itself.
        time.sleep(0.2)
    os._exit(1)


def seed_from(*position: int) -> None:
    # 5. Random state that follows from the position needs no saving. Seed NumPy and `random` too, if used.
    torch.manual_seed(hash(position) % 2**63)


def make_data() -> tuple[TensorDataset, TensorDataset]:
    """Put your own Datasets here. These are points around 10 centres, the same on every rank."""
    labels = torch.randint(10, (2901,))
    points = torch.randn(10, 20)[labels] + torch.randn(len(labels), 20)
    return TensorDataset(points[:2400], labels[:2400]), TensorDataset(points[2400:], labels[2400:])


@torch.no_grad()
def evaluate(module: nn.Module, test: Any, device: torch.device, batch_size: int) -> list[float]:
    # 3. Each sample once: DistributedSampler repeats some to make the shards equal. Since these differ in
    # length, use the bare module, because DDP would wait for ranks that have finished.
    shard = range(dist.get_rank(), len(test), dist.get_world_size())
    for buffer in module.eval().buffers():  # Such as batch-norm statistics: score with those that get saved.
        dist.broadcast(buffer, src=0)
    loss, counts = torch.zeros((), device=device), torch.tensor([0, len(shard)]).to(device)
    for inputs, labels in DataLoader(test, batch_size, sampler=shard):
        logits, labels = module(inputs.to(device)), labels.to(device)
        loss += F.cross_entropy(logits, labels, reduction="sum")
        counts[0] += (logits.argmax(dim=1) == labels).sum()
    dist.all_reduce(loss)
    dist.all_reduce(counts)
    return [loss.item() / counts[1].item(), counts[0].item() / counts[1].item()]


def on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value


def save_atomically(value: dict[str, Any], path: Path) -> None:
    # 6. A kill or a full disk in the middle of torch.save(value, path) would destroy the last good file.
    if dist.get_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary := path.with_name(f".{path.name}.tmp"), "wb") as file:
            torch.save(on_cpu(value), file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)


def main(args: argparse.Namespace) -> None:
    # 7. A handler can run in the middle of an update, so it only takes a note.
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    threading.Thread(target=exit_with_launcher, args=(os.getppid(),), daemon=True).start()
    device = ddp_setup(args.device, timedelta(seconds=args.timeout))
    rank, world_size, path = dist.get_rank(), dist.get_world_size(), args.out / "snapshot.pt"
    say = functools.partial(print, flush=True) if rank == 0 else lambda _: None
    say(f"device {device} | backend {dist.get_backend()} | world size {world_size}")

    seed_from(args.seed)
    train, test = make_data()
    if not world_size <= args.global_batch_size <= len(train):
        sys.exit(f"error: --global_batch_size needs a number from {world_size} to {len(train)}.")
    module = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Dropout(args.dropout), nn.Linear(64, 10)).to(device)
    model = DDP(module, device_ids=None if device.type == "cpu" else [device.index])
    optimizer = torch.optim.SGD(module.parameters(), lr=args.lr, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.99)

    # 8. DDP regroups its buckets after one backward pass, which changes its rounding. Get that over first.
    inputs, labels = next(iter(DataLoader(train, batch_size=2)))
    F.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()

    # 4. Everything that the loop changes is in the snapshot. Only rank 0 needs to see the file.
    settings = {name: str(value) for name, value in vars(args).items() if name not in MAY_CHANGE}
    step, steps_an_epoch = 0, len(train) // args.global_batch_size
    found = [torch.load(path, map_location="cpu", weights_only=True) if rank == 0 and path.exists() else None]
    dist.broadcast_object_list(found, src=0)
    if snapshot := found.pop():
        if snapshot.get("SETTINGS") != settings:
            sys.exit(f"error: {path} has the settings {snapshot.get('SETTINGS')}. Use those, or another --out.")
        module.load_state_dict(snapshot.pop("MODEL_STATE"))
        optimizer.load_state_dict(snapshot.pop("OPTIMIZER_STATE"))
        scheduler.load_state_dict(snapshot["SCHEDULER_STATE"])
        step = snapshot["STEP"]
        say(f"Resuming from {path}: step {step}.")

    def save() -> None:
        snapshot = {
            "MODEL_STATE": module.state_dict(),
            "OPTIMIZER_STATE": optimizer.state_dict(),
            "SCHEDULER_STATE": scheduler.state_dict(),
            "STEP": step,
            "EPOCHS_RUN": step // steps_an_epoch,
            "SETTINGS": settings,
        }
        save_atomically(snapshot, path)
        dist.barrier()  # The first rank to exit or fail sets torchrun on the rest, so all wait for the save.

    for epoch in range(step // steps_an_epoch + 1, args.epochs + 1):
        # 5. Every rank makes the same table of batches, and takes its own columns of the rows that are left.
        seed_from(args.seed, epoch)
        table = torch.randperm(len(train))[: steps_an_epoch * args.global_batch_size].view(steps_an_epoch, -1)
        mine = table[step % steps_an_epoch :, rank::world_size].tolist()
        batches = iter(DataLoader(train, batch_sampler=mine))
        model.train()
        for _ in mine:
            seed_from(args.seed, step, rank)  # Before the batch is fetched, so that augmentation repeats too.
            inputs, labels = next(batches)
            loss = F.cross_entropy(model(inputs.to(device)), labels.to(device), reduction="sum")
            optimizer.zero_grad()
            # DDP averages over ranks. This makes it the mean over samples, even when their shares are unequal.
            (loss * (world_size / args.global_batch_size)).backward()
            optimizer.step()
            scheduler.step()
            step += 1

            # 7. All ranks must stop at the same step, so they add up their notes, and their losses with them.
            news = torch.stack([loss.detach(), torch.tensor(float(len(signals))).to(device)])
            dist.all_reduce(news)
            if not news[0].isfinite():
                sys.exit("error: the loss is no longer finite, so nothing was saved. Lower --lr.")
            if news[1] > 0:
                save()
                say(f"Stopped by SIGTERM and saved at step {step}. Run the same command to carry on.")
                dist.destroy_process_group()
                sys.exit(75)
        save()
        test_loss, accuracy = evaluate(module, test, device, len(mine[0]))
        say(f"epoch {epoch} | test loss {test_loss:.4f} | accuracy {accuracy:.2%}")

    save_atomically(module.state_dict(), args.out / "checkpoint.pt")
    dist.barrier()  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("epochs", nargs="?", type=int, default=5, help="epochs to train in all")
    parser.add_argument("--out", type=Path, default="runs/one_file", help="directory for the results")
    parser.add_argument("--global_batch_size", "--global-batch-size", type=int, default=48, help="of all ranks")
    parser.add_argument("--optimizer", choices=["sgd"], default="sgd", help="update rule")
    parser.add_argument("--lr", type=float, default=0.02, help="starting learning rate")
    parser.add_argument("--dropout", type=float, default=0.0, help="share of units to drop")
    parser.add_argument("--seed", type=int, default=0, help="fixes data, weights, order and dropout")
    parser.add_argument("--device", default="auto", help="auto, cpu, or a type of accelerator")
    parser.add_argument("--timeout", type=float, default=300, help="most seconds to wait for a peer")
    main(parser.parse_args())
