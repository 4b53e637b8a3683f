"""Move a snapshot's tensors between one rank's file and the other ranks."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..runtime import gather, map_tensors
from ..runtime.collectives import cpu_group
from ..runtime.files import cannot_write

Snapshot = dict[str, Any]
# The start of the parameter names that a rank owns, and which rows of those parameters. A third
# entry is the start of names that it wants whole.
Part = tuple[str | None, slice] | tuple[str, slice, str]
WHOLE = ("", slice(None))
NO_PART = (None, slice(None))


def send_whole(snapshot: Any, source: int, group: dist.ProcessGroup, into: Snapshot) -> Snapshot:
    """Every rank gets all of the source's snapshot.

    Tensors that `into` has in the same place are filled.
    """
    outline = [outline_of(snapshot)]
    dist.broadcast_object_list(outline, source, group)
    return stream(
        snapshot, outline[0], into, functools.partial(dist.broadcast, src=source, group=group)
    )


def send_parts(
    snapshot: Any, source: int, group: dist.ProcessGroup, into: Snapshot, part: Part
) -> Snapshot:
    """Every rank gets only its own `part` of the weights and the optimizer's state."""
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, part, group)
    portions = [cut(snapshot, *each) for each in parts] if snapshot else []
    outline: list[Any] = [None]
    dist.scatter_object_list(
        outline, [outline_of(portion) for portion in portions] or None, source, group
    )
    if dist.get_rank() != source:
        return stream(None, outline[0], into, functools.partial(dist.recv, src=source, group=group))
    for rank, portion in enumerate(portions):
        if rank == source:
            continue
        for tensor in tensors_of(portion):
            dist.send(tensor.contiguous(), rank, group)
    return stream(portions[source], outline[0], into, lambda _: None)


def cut(snapshot: Snapshot, prefix: str | None, rows: slice, whole: str | None = None) -> Snapshot:
    def select(states: dict[str, Any]) -> dict[str, Any]:
        own = {name: state for name, state in states.items() if prefix and name.startswith(prefix)}
        copied = {name: state for name, state in states.items() if whole and name.startswith(whole)}
        return map_tensors(lambda tensor: tensor[rows] if tensor.dim() else tensor, own) | copied

    if (prefix, rows) == WHOLE:
        return snapshot
    return snapshot | {key: select(snapshot[key]) for key in ("MODEL_STATE", "OPTIMIZER_STATE")}


def outline_of(snapshot: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to("meta"), snapshot)


def tensors_of(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, value)  # type: ignore[arg-type]
    return found


def room_for(outline: Any, offered: Any) -> Any:
    if isinstance(outline, dict) and isinstance(offered, dict):
        return {key: room_for(item, offered.get(key)) for key, item in outline.items()}
    if torch.is_tensor(outline) and torch.is_tensor(offered) and offered.shape == outline.shape:
        return offered
    # empty_like keeps channels_last. A fused optimizer needs it in both weights and state.
    return map_tensors(lambda tensor: torch.empty_like(tensor, device="cpu"), outline)


def stream(
    snapshot: Any, outline: Snapshot, into: Snapshot, move: Callable[[torch.Tensor], Any]
) -> Snapshot:
    """`snapshot` is None except on the source.

    `move` sends a tensor from there, and receives it elsewhere.
    """
    filled = room_for(outline, into)
    for tensor, target in zip(tensors_of(snapshot or outline), tensors_of(filled), strict=True):
        plain = tensor.contiguous() if snapshot else torch.empty(tensor.shape, dtype=tensor.dtype)
        move(plain)
        target.copy_(plain)
    return filled


def join_rows(shard: torch.Tensor, directory: Path, timeout: float) -> torch.Tensor:
    """Join the ranks' float32 rows on rank 0, in a temporary file, so they need not fit in memory.

    Call on every rank. The other ranks get their own `shard` back.
    """
    lengths = gather(len(shard), timeout)
    group = cpu_group(timeout)
    width = shard.shape[1]
    if dist.get_rank():
        dist.send(shard.cpu(), 0, group)
        return shard
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(shard.cpu().numpy().data)
            for rank in range(1, len(lengths)):
                rows = torch.empty(lengths[rank], width)
                dist.recv(rows, rank, group)
                file.write(rows.numpy().data)
            file.flush()
            return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(sum(lengths), width)))
    except OSError as error:
        raise cannot_write(directory, error) from error
