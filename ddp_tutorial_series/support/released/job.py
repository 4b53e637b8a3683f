"""Now rendezvous.py, process.py, collectives.py and cli.py."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from . import process, rendezvous
from .cli import refuse_copies, torchrun_layout  # noqa: F401
from .collectives import cpu_group, gather, gloo_group, require_same  # noqa: F401
from .devices import share_cores
from .process import exit_with_parent as follow_launcher
from .rendezvous import never_arrived, wait_until  # noqa: F401


def join_spawned_job(directory: str, rank: int, world_size: int) -> dist.Store:
    process.set_rank_environment(rank, world_size)
    follow_launcher()
    process.set_backend_environment()
    share_cores(world_size)
    return dist.FileStore(os.path.join(directory, "store"), world_size)


def join_job(timeout: timedelta, device_type: str | None) -> tuple[dist.Store, int, int]:
    process.exit_with_launcher()
    process.set_backend_environment()
    share_cores(int(os.environ["LOCAL_WORLD_SIZE"]))
    return rendezvous.restart_safe_store(timeout, device_type)


def call_roll(store: dist.Store, world_size: int, card: dict[str, Any], seconds: float) -> str:
    return rendezvous.lead_handshake(store, world_size, card, seconds)


def answer_roll(store: dist.Store, rank: int, card: dict[str, Any], seconds: float) -> str:
    return rendezvous.join_handshake(store, rank, card, seconds)


def why_it_would_hang(cards: dict[int, dict[str, Any]]) -> str:
    return rendezvous.why_it_would_hang(cards)
