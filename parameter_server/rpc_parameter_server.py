"""The model lives on a server. Trainers send it batches, and drive its backward pass over RPC.

    python rpc_parameter_server.py
    torchrun --standalone --nproc-per-node 3 rpc_parameter_server.py
    python rpc_parameter_server.py --world_size 2 --rank 0     (and --rank 1 in another terminal)

Rank 0 is the server.
"""

from __future__ import annotations

import copy
import threading
from argparse import Namespace
from datetime import timedelta

# First, so that it can say what to install where PyTorch has no RPC.
from support.rpc import (
    add_by_hand_arguments,
    launch,
    publish,
    published,
    reset_watchdog,
    rpc_options,
    server_devices,
    spread,
    watchdog,
    watching_peers,
)

# isort: split
import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
import torch.nn.functional as F
from torch import nn
from torch.distributed import rpc

from support.data import require_a_full_batch, shuffled_batches
from support.image_job import (
    add_image_arguments,
    as_scores,
    build_model,
    build_optimizer,
    score,
    set_learning_rate,
)
from support.reporting import Progress, StepLog, print_layout
from support.runtime import (
    CPU,
    Parser,
    UsageError,
    count,
    one_line_errors,
    restart_safe_store,
    set_up_process,
)
from support.saving import RunDirectory, Snapshots, load_optimizer
from support.vision import ImageData, load_images


def rpc_setup(device: torch.device, timeout: timedelta) -> None:
    set_up_process(device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    # Wherever the server computes, the workers send each other only CPU tensors.
    backend = dist.get_default_backend_for_device("cpu")
    store, rank, world_size = restart_safe_store(timeout, None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    name = "server" if rank == 0 else f"trainer{rank - 1}"
    rpc.init_rpc(
        name, rank=rank, world_size=world_size, rpc_backend_options=rpc_options(store, timeout)
    )


class ParameterServer:
    """Trainers call `forward` and `update` at the same time, each on an RPC thread of its own."""

    def __init__(self, model: nn.Module, trainers: int, samples: int, args: Namespace) -> None:
        # A backward pass needs the weights that its forward pass used, and another trainer's update
        # may fall between the two. So each trainer works on a copy, and the model itself only ever
        # evaluates.
        self.copies = [copy.deepcopy(model).train() for _ in range(trainers)]
        self.model = model.eval()
        self.optimizer = build_optimizer(args, model.parameters())
        self.progress = Progress()
        self.samples = samples
        self.args = args
        self.lock = threading.Lock()  # Held to read or change the weights, never for a whole step.

    def start_epoch(self) -> None:
        trainers = len(self.copies)
        steps = self.samples // (self.args.batch_size * trainers) * trainers
        self.log = StepLog(self.progress, steps, self.args.epochs, self.args)

    def forward(self, trainer: int, images: torch.Tensor) -> torch.Tensor:
        own = self.copies[trainer]
        with self.lock:
            own.load_state_dict(self.model.state_dict())
        return own(images.to(next(own.parameters()).device)).cpu()

    def update(self, trainer: int, context: int, loss: float) -> None:
        own = self.copies[trainer]
        gradients = dist_autograd.get_gradients(context)
        with self.lock:
            for parameter, twin in zip(self.model.parameters(), own.parameters(), strict=True):
                parameter.grad = gradients.get(twin)
            for buffer, newer in zip(self.model.buffers(), own.buffers(), strict=True):
                buffer.copy_(newer)
            epochs_done = self.progress.epochs_run + self.progress.samples / self.samples
            set_learning_rate(self.optimizer, self.args, epochs_done / self.args.epochs)
            self.optimizer.step()
            self.progress.advance(self.args.batch_size)
            self.progress.add_loss(loss * self.args.batch_size)
            self.log.add(loss, self.optimizer)


def train(server: rpc.RRef, data: ImageData, epoch: int, args: Namespace) -> None:
    """Train on this trainer's share of one epoch, without waiting for the other trainers."""
    trainer = dist.get_rank() - 1
    trainers = dist.get_world_size() - 1
    batches = shuffled_batches(len(data.train), args.batch_size * trainers, args.seed, epoch)
    for (images, labels), _ in data.load(
        data.train, batches[:, trainer::trainers], CPU, args, epoch
    ):
        with dist_autograd.context() as context:
            loss = F.cross_entropy(server.rpc_sync().forward(trainer, images), labels)
            # Carries on in the server, where the gradients stay.
            dist_autograd.backward(context, [loss])
            server.rpc_sync().update(trainer, context, loss.item())
        reset_watchdog()


def run_trainer(
    data: ImageData, results: RunDirectory, everyone: dist.ProcessGroup, args: Namespace
) -> None:
    snapshots = Snapshots(results, data.fingerprints(args))
    snapshot = snapshots.load_newest()
    resumed = snapshots.resume(snapshot, args.epochs) if snapshot else Progress()
    # If the snapshot's epoch lacks only its evaluation, the server does that alone.
    first_epoch = resumed.epoch + 1 if resumed.trained else resumed.epoch
    for epoch in range(first_epoch, args.epochs + 1):
        dist.barrier(everyone)  # The server is ready.
        # A trainer that is stuck in a loop still sends heartbeats, so its peers cannot tell.
        with watchdog(args.timeout):
            train(rpc.remote("server", published), data, epoch, args)
        dist.barrier(everyone)


def run_server(
    data: ImageData,
    results: RunDirectory,
    everyone: dist.ProcessGroup,
    devices: list[torch.device],
    args: Namespace,
) -> None:
    torch.manual_seed(args.seed)
    model = spread(build_model(args, data.shape, data.classes), devices)
    server = ParameterServer(model, dist.get_world_size() - 1, len(data.train), args)
    snapshots = Snapshots(results, data.fingerprints(args))
    snapshot = snapshots.load_newest(like=model.state_dict())
    if snapshot:
        model.load_state_dict(snapshot.pop("MODEL_STATE"))
        load_optimizer(server.optimizer, snapshot.pop("OPTIMIZER_STATE"))
        server.progress = snapshots.resume(snapshot, args.epochs)
    publish(server)

    def save() -> None:
        state = server.progress.state_dict()
        state["MODEL_STATE"] = model.state_dict()
        state["OPTIMIZER_STATE"] = server.optimizer.state_dict()
        snapshots.save(state)

    while server.progress.epochs_run < args.epochs:
        if not server.progress.trained:
            server.start_epoch()
            dist.barrier(everyone)
            # Between these two, RPC threads serve the trainers for an epoch.
            dist.barrier(everyone)
            server.progress.trained = True
            save()  # So that a failed evaluation costs no training.
        with watchdog(args.timeout):
            totals = score(model, data, torch.arange(len(data.test)), args, reset_watchdog)
        server.progress.finish_epoch(**as_scores(totals))
        results.log_epoch(server.progress)
        save()
    results.save_checkpoint(model.state_dict())


@one_line_errors
def main(args: Namespace) -> None:
    rank, world_size = launch(args, args.world_size)
    if world_size < 2:
        raise UsageError("one process cannot be both the server and a trainer. Start 2 or more.")
    devices = server_devices(args.device, args.num_gpus) if rank == 0 else [CPU]
    rpc_setup(devices[0], timedelta(seconds=args.timeout))
    print_layout(" and ".join(map(str, devices)), args.batch_size)

    with watching_peers(args.timeout) as everyone:
        data = load_images(args)
        require_a_full_batch(len(data.train), args.batch_size * (world_size - 1))
        results = RunDirectory(args, data.facts, writer=rank == 0, resumes=True)
        if rank == 0:
            run_server(data, results, everyone, devices, args)
        else:
            run_trainer(data, results, everyone, args)
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("--epochs", type=count, default=3, help="epochs to train in all")
    parser.add_argument(
        "--num_gpus",
        type=int,
        choices=[0, 1, 2],
        help="accelerators for the model (default: 1, if any)",
    )
    add_image_arguments(parser)
    add_by_hand_arguments(parser)
    parser.add_timeout()
    parser.add_resuming()
    parser.may_change("epochs")
    parser.per_node("num_gpus")
    return parser


if __name__ == "__main__":
    main(arguments().parse())
