"""DDP on one page. Put in your own data and model. To resume, run the same command again.

torchrun --standalone --nproc-per-node 2 minimal.py
"""

import argparse
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset


def ddp_setup(device_type: str) -> torch.device:
    """The device, its backend, then the group. Made first, a group would use GPU 0 everywhere."""
    device = torch.device("cpu")
    if device_type != "cpu":
        device = torch.device(device_type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device.index)
    backend = dist.get_default_backend_for_device(device)
    bound = None if device.type == "cpu" else device
    dist.init_process_group(backend, timeout=timedelta(minutes=5), device_id=bound)
    return device


@torch.no_grad()
def evaluate(module: nn.Module, test: Subset, device: torch.device, batch_size: int) -> float:
    """Each sample counts once. DistributedSampler would repeat some, to make the shards equal."""
    module.eval()
    for buffer in module.buffers():  # Score with the batch-norm statistics that get saved.
        dist.broadcast(buffer, src=0)
    shard = range(dist.get_rank(), len(test), dist.get_world_size())
    correct = torch.zeros((), dtype=torch.int64, device=device)
    for inputs, labels in DataLoader(test, batch_size, sampler=shard):
        correct += (module(inputs.to(device)).argmax(dim=1) == labels.to(device)).sum()
    dist.all_reduce(correct)  # Add up counts. A mean of the ranks' means would be wrong.
    return correct.item() / len(test)


def save_atomically(snapshot: dict, path: Path) -> None:
    """A kill during torch.save(snapshot, path) would destroy the only snapshot."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.tmp", "wb") as file:
        torch.save(snapshot, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(f"{path}.tmp", path)


def main(args: argparse.Namespace) -> None:
    device = ddp_setup(args.device)
    rank = dist.get_rank()
    if rank == 0:
        print(f"device {device} | world size {dist.get_world_size()}")

    torch.manual_seed(0)  # Every rank and every resume must make the same data, and split it alike.
    classes = torch.randint(10, (2901,))  # Points around 10 centres.
    data = TensorDataset(torch.randn(10, 20)[classes] + torch.randn(2901, 20), classes)
    train, test = torch.utils.data.random_split(data, [2400, 501])
    sampler: DistributedSampler = DistributedSampler(train, drop_last=True)
    loader = DataLoader(train, args.batch_size, sampler=sampler, drop_last=True)
    if len(loader) == 0:
        raise SystemExit("error: the data does not fill one batch. Lower --batch_size.")
    samples = (train[i * len(train) // 256] for i in range(256))
    means = [torch.as_tensor(part).double().mean() for sample in samples for part in sample]
    fingerprint = torch.tensor([len(train), *means])  # A resume recognises the data by this.
    module = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
    model = DDP(module)  # This copies rank 0's weights to the other ranks.
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)

    path = args.out / "snapshot.pt"
    found = [torch.load(path, "cpu", weights_only=True) if rank == 0 and path.exists() else {}]
    dist.broadcast_object_list(found, src=0)  # Other nodes may not see rank 0's disk.
    if snapshot := found.pop():
        if snapshot["LR"] != args.lr or not snapshot["DATA"].allclose(fingerprint, atol=1e-5):
            raise SystemExit(f"error: {path} has another --lr or other data. Give a new --out.")
        module.load_state_dict(snapshot["MODEL_STATE"])
        optimizer.load_state_dict(snapshot["OPTIMIZER_STATE"])
        if rank == 0:
            print(f"Resuming from {path}, after epoch {snapshot['EPOCHS_RUN']}.")

    for epoch in range(snapshot.get("EPOCHS_RUN", 0) + 1, args.epochs + 1):
        sampler.set_epoch(epoch)  # Or every epoch would have the same order.
        torch.manual_seed(hash((epoch, rank)) % 2**63)  # For dropout, with no state to save.
        model.train()
        for inputs, labels in loader:
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()  # DDP averages the gradients over the ranks in here.
            optimizer.step()
        if not all(weight.isfinite().all() for weight in model.parameters()):
            raise SystemExit("error: the weights are not finite, and were not saved. Lower --lr.")
        if rank == 0:  # All that training changes. A scheduler would belong here too.
            state = {"MODEL_STATE": module.state_dict(), "OPTIMIZER_STATE": optimizer.state_dict()}
            save_atomically(state | {"EPOCHS_RUN": epoch, "LR": args.lr, "DATA": fingerprint}, path)
        # Shards differ in length, so use the bare module: DDP would wait for finished ranks.
        accuracy = evaluate(module, test, device, args.batch_size)
        if rank == 0:
            print(f"epoch {epoch} | validation accuracy {accuracy:.2%}", flush=True)
    dist.barrier()  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()


if __name__ == "__main__":
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    usual = accelerator.type if accelerator and accelerator.type != "mps" else "cpu"
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("epochs", nargs="?", type=int, default=5, help="epochs to train in all")
    parser.add_argument("--batch_size", "--batch-size", type=int, default=24, help="for each rank")
    parser.add_argument("--lr", type=float, default=0.02, help="learning rate")
    parser.add_argument("--device", default=usual, help="cpu, or a type of accelerator")
    parser.add_argument("--out", type=Path, default="runs/minimal", help="for the snapshot")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("error: use `torchrun --standalone --nproc-per-node 2`, not `python`.")
    main(arguments)
