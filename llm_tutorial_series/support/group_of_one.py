"""Let one process use the snapshots and the stop vote that were written for many."""

import torch
import torch.distributed as dist

from . import process
from .launchers import refuse_copies


def start_group_of_one(device: torch.device) -> None:
    refuse_copies("Run it with python, or use fsdp.py.")
    process.exit_with_launcher()
    process.set_rank_environment(0, 1)
    process.set_backend_environment()
    process.tune_process_for_cpu(device)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
