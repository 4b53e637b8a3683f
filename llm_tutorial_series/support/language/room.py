"""Check that the disk has room for a job's snapshots, and main memory for a copy of its state."""

import os
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from ..runtime import CPU, UsageError, gather, say
from ..saving import map_tensors
from .export import export_dtype
from .main_memory import usable_memory
from .memory_plan import peak_memory_mb
from .snapshot_directories import KEPT, complete_snapshots


def require_disk_room(
    directory: Path, weights: dict[str, Any], steps_done: int, args: Namespace
) -> None:
    """Call on every rank, with its weights. `directory` holds the snapshots."""
    own = {name: (weight.numel(), weight.requires_grad) for name, weight in weights.items()}
    sizes = {name: size for theirs in gather(own, args.timeout) for name, size in theirs.items()}
    parameters = sum(count for count, _ in sizes.values())
    trained = sum(count for count, is_trained in sizes.values() if is_trained)
    snapshot = 4 * parameters + (8 * trained if args.optimizer == "adamw" else 0)
    export = export_dtype(args).itemsize * parameters

    every = args.save_every_steps
    saves = -(-args.steps // every) - steps_done // every if args.steps > steps_done else 0
    keep = getattr(args, "keep_snapshots", KEPT)
    held = min(len(complete_snapshots(directory)), keep)
    # An old snapshot is removed only when the new one is complete.
    while_training = (min(held + saves, keep + 1) - held) * snapshot
    at_the_end = (min(held + saves, keep) - held) * snapshot + export
    needed = max(while_training, at_the_end)
    total, _, free = gather(tuple(shutil.disk_usage(args.out)), args.timeout)[0]
    if total and needed > free:  # Some file systems do not know their size.
        raise UsageError(
            f"this run needs {needed / 1e9:,.3g} GB more in {args.out}, for snapshots of "
            f"{snapshot / 1e9:,.3g} GB each and the export, but {free / 1e9:,.3g} GB are "
            "free. Make room there, or choose another --out."
        )


def has_memory_for_a_copy(state: dict[str, Any], timeout: float) -> bool:
    """Call on every rank. Whether all nodes have room to copy their ranks' `state`."""
    sizes = []

    def measure(tensor: Any) -> torch.Tensor:
        sizes.append(getattr(tensor, "to_local", lambda: tensor)().nbytes)
        return tensor

    map_tensors(measure, state)
    each_rank = 1e6 * peak_memory_mb(CPU) + sum(sizes)
    needed = each_rank * int(os.environ["LOCAL_WORLD_SIZE"])
    for theirs, limit in gather((needed, usable_memory()), timeout):
        if theirs > 0.9 * limit:
            say(
                f"note: saving in the background would take {theirs / 1e9:,.1f} GB of main memory "
                f"on a node whose limit is {limit / 1e9:,.1f} GB. So training pauses for each save."
            )
            return False
    return True
