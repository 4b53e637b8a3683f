"""No server and no RPC: each trainer takes --sync_every steps alone, and then all average their weights.

    torchrun --standalone --nproc-per-node 2 local_sgd.py --sync_every 20

That sends a twentieth of what DDP does. With --outer_momentum, it is DiLoCo.
"""

from argparse import Namespace
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from support import process
from support.cli import Parser, count, fraction, one_line_errors, positive, torchrun_layout
from support.collectives import gather
from support.devices import announce, local_device
from support.flat import unflatten
from support.image_data import ImageData
from support.images import add_image_arguments, load_data
from support.loading import load_batches
from support.models import build_model, build_optimizer, set_learning_rate
from support.progress import Progress, seed_from
from support.rendezvous import restart_safe_store
from support.resuming import Snapshots, load_optimizer
from support.run_directory import RunDirectory
from support.scoring import as_scores, score
from support.shuffle import shuffled_batches
from support.step_log import StepLog


def ddp_setup(device: torch.device, timeout: timedelta) -> None:
    process.exit_with_launcher()
    process.set_backend_environment()
    process.tune_process_for_cpu(device)
    # The device comes first: a group that is made before it would put every process on device 0.
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)  # The index is the local rank.
    backend = dist.get_default_backend_for_device(device)
    # Not the default env://, whose store still lists the dead workers after a restart.
    store, rank, world_size = restart_safe_store(timeout, device.type)
    bound = None if device.type == "cpu" else device  # Or the backend guesses the group's device.
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=bound
    )


@torch.no_grad()
def average(tensors: Sequence[torch.Tensor]) -> None:
    """In one message. PyTorch's PeriodicModelAverager would undo channels_last, and skips buffers."""
    if floats := [tensor for tensor in tensors if tensor.is_floating_point()]:
        dist.all_reduce(flat := torch.cat([tensor.reshape(-1) for tensor in floats]))
        unflatten(flat / dist.get_world_size(), into=floats)


class Meeting:
    """Treats the way that the trainers have come since they last met as one gradient, for an outer optimizer.

    With a rate of 1 and no momentum, its step lands on their average.
    """

    def __init__(self, model: nn.Module, args: Namespace) -> None:
        self.model, self.agreed = model, [weight.detach().clone() for weight in model.parameters()]
        momentum = args.outer_momentum
        self.outer = torch.optim.SGD(self.agreed, args.outer_lr, momentum, nesterov=momentum > 0)

    @torch.no_grad()
    def hold(self) -> None:
        weights = list(self.model.parameters())
        ways = [agreed - weight for agreed, weight in zip(self.agreed, weights, strict=True)]
        average([*ways, *self.model.buffers()])
        for agreed, way in zip(self.agreed, ways, strict=True):
            agreed.grad = way
        self.outer.step()
        for agreed, weight in zip(self.agreed, weights, strict=True):
            weight.copy_(agreed)


def train(
    model: nn.Module,
    optimizer: Optimizer,
    meeting: Meeting,
    data: ImageData,
    progress: Progress,
    args: Namespace,
) -> None:
    """Train for one epoch. At its end, all trainers are in the same state."""
    rank, world_size, device = dist.get_rank(), dist.get_world_size(), next(model.parameters()).device
    batches = shuffled_batches(len(data.train), args.batch_size * world_size, args.seed, progress.epoch)
    loader = load_batches(data.train, batches[:, rank::world_size], device, args, progress.epoch)
    log = StepLog(progress, len(batches), args.epochs, args)

    model.train()
    for step, (images, labels) in enumerate(loader, 1):
        seed_from(device, args.seed, progress.step, rank)
        set_learning_rate(optimizer, args, progress.done(args.epochs, len(data.train)))
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()  # The model is not wrapped in DDP, so nothing is sent.
        optimizer.step()
        if step % args.sync_every == 0 or step == len(batches):
            meeting.hold()
        progress.advance(batches.shape[1])
        log.add(loss.detach() * len(labels), optimizer, len(labels))
    # Then one snapshot serves every trainer, and any number of them.
    states = (optimizer.state[weight].items() for weight in model.parameters())
    average([value for state in states for name, value in state if name != "step" and torch.is_tensor(value)])
    progress.add_loss(sum(gather(log.take_loss(), args.timeout)))
    progress.trained = True


def evaluate(model: nn.Module, data: ImageData, args: Namespace) -> dict[str, float]:
    """Score every held-out sample once."""
    samples = torch.arange(len(data.test))[dist.get_rank() :: dist.get_world_size()]
    return as_scores(torch.stack(gather(score(model.eval(), data, samples, args), args.timeout)).sum(0))


@one_line_errors
def main(args: Namespace) -> None:
    device = local_device(args.device, *torchrun_layout())
    ddp_setup(device, timedelta(seconds=args.timeout))
    announce(device, args.batch_size * dist.get_world_size())

    data = load_data(args)
    out = RunDirectory(args, data.facts, writer=dist.get_rank() == 0, resumes=True)
    snapshots = Snapshots(out, data.fingerprints(args.workers, args.timeout))
    snapshots.require_one_job()
    torch.manual_seed(args.seed)
    model = build_model(args, data.shape, data.classes).to(device)
    for tensor in model.state_dict().values():  # DDP would do this. Machines may draw other numbers.
        dist.broadcast(first := tensor.contiguous(), src=0)
        tensor.copy_(first)
    optimizer, progress = build_optimizer(args, model.parameters()), Progress()
    if snapshot := snapshots.load_newest(into=model.state_dict()):
        model.load_state_dict(snapshot.pop("MODEL_STATE"))
        load_optimizer(optimizer, snapshot.pop("OPTIMIZER_STATE"))
        progress = snapshots.resume(snapshot, args.epochs)
    meeting = Meeting(model, args)
    if snapshot and "OUTER_STATE" in snapshot:
        meeting.outer.load_state_dict(meeting.outer.state_dict() | {"state": snapshot["OUTER_STATE"]})

    def save() -> None:
        states = {"MODEL_STATE": model.state_dict(), "OPTIMIZER_STATE": optimizer.state_dict()}
        snapshots.save(progress.state_dict() | states | {"OUTER_STATE": meeting.outer.state_dict()["state"]})

    while progress.epochs_run < args.epochs:
        if not progress.trained:
            train(model, optimizer, meeting, data, progress, args)
            save()  # So that a failed evaluation costs no training.
            dist.barrier()  # Or an error on another rank could end the job in the middle of this save.
        progress.finish_epoch(**evaluate(model, data, args))
        out.log_epoch(progress)
        save()
    out.save_checkpoint(model.state_dict())

    dist.barrier()  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("--epochs", type=count, default=3, help="epochs to train in all")
    parser.add_argument("--sync_every", type=count, default=20, help="steps between averages")
    parser.add_argument("--outer_lr", type=positive, default=1.0, help="share of the way to the average to go")
    parser.add_argument(
        "--outer_momentum", type=fraction, default=0.0, help="Nesterov momentum of the outer step"
    )
    add_image_arguments(parser)
    parser.add_timeout()
    parser.add_resuming()
    parser.may_change("epochs", "sync_every", "outer_lr", "outer_momentum")
    return parser


if __name__ == "__main__":
    main(arguments().parse())
