"""One DDP program for any layout: a process for each device, one for each node, or anything
between.

    torchrun --standalone --nproc-per-node 2 example.py

It also checks that the processes can train together, so run it first on a new cluster.
"""

import json
import os
from argparse import Namespace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from checks import all_reduce_is_right, exchange_cards, measure_all_reduce, refuse_conflicts, table
from layout import describe, own_devices, take_cores
from support.runtime import (
    CPU,
    Parser,
    UsageError,
    gather,
    is_rank_zero,
    one_line_errors,
    restart_safe_store,
    say,
    set_up_process,
    torchrun_layout,
    up_to,
    whole,
)

WIDTH = 32
LAYERS = 16
BATCH_SIZE = 8


def ddp_setup(
    devices: list[torch.device], local_rank: int, timeout: timedelta, report: dict[str, Any]
) -> None:
    set_up_process(devices[0])
    if devices[0].type != "cpu":
        # The first of this local rank's devices.
        torch.accelerator.set_device_index(devices[0].index)
    backend = dist.get_default_backend_for_device(devices[0])
    store, rank, world_size = restart_safe_store(timeout, devices[0].type)

    cores = take_cores(*torchrun_layout()) if devices == [CPU] else []
    description = describe(rank, local_rank, devices, cores, backend)
    report["ranks"] = exchange_cards(store, description, world_size)
    say(table(report["ranks"]))
    refuse_conflicts(report["ranks"])
    bound = None if devices[0].type == "cpu" else devices[0]  # NCCL would guess the local rank.
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=bound
    )


class SplitModel(nn.Module):
    """The same layers in every layout, divided equally over the process's devices."""

    def __init__(self, devices: list[torch.device]) -> None:
        super().__init__()
        self.places = [devices[i * len(devices) // LAYERS] for i in range(LAYERS)]
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH).to(device) for device in self.places)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        for layer, device in zip(self.layers, self.places, strict=True):
            values = values.to(device)
            values = values + layer(values).tanh()
        return values


def through_first_device(
    first: torch.device, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """DDP's all-reduce, for gradients on another device than the process group's."""
    gradients = bucket.buffer()
    mean = gradients.to(first) / dist.get_world_size()
    dist.all_reduce(mean)
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(gradients.copy_(mean))
    return done


def wrap(module: nn.Module, devices: list[torch.device]) -> DDP:
    if len(devices) == 1:
        return DDP(module, device_ids=None if devices == [CPU] else [devices[0].index])
    # A group serves one device, so the others' weights and gradients travel by way of it.
    # device_ids takes one id or none: a model on several devices moves its own inputs.
    for weight in module.state_dict().values():
        first = weight.to(devices[0])
        dist.broadcast(first, src=0)
        weight.copy_(first)
    model = DDP(module, init_sync=False)
    model.register_comm_hook(devices[0], through_first_device)
    return model


def step(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> None:
    outputs = model(inputs)
    F.mse_loss(outputs, targets.to(outputs.device)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def weights(model: nn.Module) -> torch.Tensor:
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def check_ddp(devices: list[torch.device], timeout: float) -> dict[str, bool]:
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    torch.manual_seed(rank)
    module = SplitModel(devices)
    before = gather(weights(module), timeout)
    model = wrap(module, devices)
    checks = {
        "each rank starts from different weights": rank == 0 or not before[rank].equal(before[0]),
        "DDP gives every rank the weights of rank 0": weights(module).equal(before[0]),
    }

    # One process, on the CPU, with rank 0's weights and the whole batch.
    torch.manual_seed(0)
    alone = SplitModel([CPU])
    inputs, targets = torch.randn(2, BATCH_SIZE * world_size, WIDTH)
    step(alone, inputs, targets)
    step(model, inputs[rank::world_size], targets[rank::world_size])
    checks["a DDP step equals one process"] = weights(module).allclose(
        weights(alone), rtol=0, atol=1e-4
    )
    return checks


def run(args: Namespace, report: dict[str, Any]) -> None:
    local_rank, local_world_size = torchrun_layout()
    if args.local_rank not in (None, local_rank):
        raise UsageError(
            f"--local-rank is {args.local_rank}, but the launcher says {local_rank}. Leave it out."
        )
    devices = own_devices(args.device, local_rank, local_world_size)
    ddp_setup(devices, local_rank, timedelta(seconds=args.timeout), report)

    own = {"all-reduce gives the known answer": all_reduce_is_right(devices[0])}
    own |= check_ddp(devices, args.timeout)
    everyone = gather(own, args.timeout)
    report["checks"] = {name: all(checks[name] for checks in everyone) for name in own}
    for name, passed in report["checks"].items():
        say(f"{'ok    ' if passed else 'FAILED'} {name}")
    if failed := [rank for rank, checks in enumerate(everyone) if not all(checks.values())]:
        raise UsageError(
            f"checks failed on ranks {failed}. Suspect their devices, drivers or network links."
        )

    speed = measure_all_reduce(args.megabytes, devices[0])
    report["all_reduce"] = speed
    say(
        f"all-reduce: latency {speed['latency_us']:,.0f} us, bandwidth "
        f"{speed['bandwidth_mb_per_s']:,.0f} MB/s"
    )
    gather(None, args.timeout)  # No rank leaves while another may still need its connections.
    dist.destroy_process_group()


@one_line_errors
def main(args: Namespace) -> None:
    report: dict[str, Any] = {"ok": False}
    real_stdout = os.dup(1)
    if args.json:
        os.dup2(2, 1)  # Not just sys.stdout: the backends print from C++.
    try:
        run(args, report)
        report["ok"] = True
    except Exception as error:
        report["error"] = str(error)
        raise
    finally:
        if args.json and is_rank_zero():
            with open(real_stdout, "w") as file:
                print(json.dumps(report), file=file)


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument(
        "--json", action="store_true", help="print the findings as JSON, and the text on stderr"
    )
    parser.add_argument(
        "--megabytes", type=up_to(16_384), default=32, help="size of the all-reduce for bandwidth"
    )
    parser.add_argument("--local_rank", type=whole, help="as torch.distributed.launch passes it")
    parser.uses_memory("megabytes")
    parser.add_device()
    parser.add_timeout(60)
    return parser


if __name__ == "__main__":
    main(arguments().parse())
