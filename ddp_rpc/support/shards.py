"""Move a table between snapshot.pt and the ranks that hold its rows. No rank holds all of it."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .runtime import cpu_group, gather
from .saving import Snapshot, Snapshots, map_tensors, writing

STATES = ("MODEL_STATE", "OPTIMIZER_STATE")  # Both by parameter name.


def load_shard(snapshots: Snapshots, own: Snapshot, rows: slice) -> Snapshot | None:
    """Call on every rank. Each gets the parameters that `own` names, and these `rows` of the table.

    To spare a copy, the tensors of `own` are filled where it has them.
    """
    snapshot, source = snapshots.find_newest(like=None)
    if source is None:
        return None
    group = cpu_group(snapshots.args.timeout)
    wanted = gather((list(own["MODEL_STATE"]), rows), snapshots.args.timeout)
    shards = None
    outlines = None  # With tensors that hold no data.
    if snapshot and dist.get_rank() == source:
        shards = [cut(snapshot, *each) for each in wanted]
        outlines = map_tensors(lambda tensor: tensor.to("meta"), shards)
    outline: list[Any] = [None]
    dist.scatter_object_list(outline, outlines, source, group)

    def receive(tensor: Any, target: Any) -> Any:
        if isinstance(tensor, dict):
            return {key: receive(item, (target or {}).get(key)) for key, item in tensor.items()}
        if not torch.is_tensor(tensor):
            return tensor
        if target is None or target.shape != tensor.shape or not target.is_cpu:
            target = torch.empty(tensor.shape, dtype=tensor.dtype)
        if tensor.is_meta:
            dist.recv(target, source, group)
            return target
        return target.copy_(tensor)

    for rank, shard in enumerate(shards or []):
        if rank != source:
            states = [shard[key] for key in STATES]
            map_tensors(lambda each, to=rank: dist.send(each.contiguous(), to, group), states)  # type: ignore[misc]
    shard = shards[source] if shards else outline[0]
    return shard | {key: receive(shard[key], own[key]) for key in STATES}


def cut(snapshot: Snapshot, names: list[str], rows: slice) -> Snapshot:
    shard = dict(snapshot)
    for key in STATES:
        shard[key] = {name: state for name, state in snapshot[key].items() if name in names}
        if "table.weight" in names:  # An optimizer's count of steps has no rows.
            table = shard[key]["table.weight"]
            shard[key]["table.weight"] = map_tensors(lambda t: t[rows] if t.dim() else t, table)
    return shard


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
    with writing(directory), tempfile.TemporaryFile(dir=directory) as file:
        file.write(shard.cpu().numpy().data)
        for rank in range(1, len(lengths)):
            rows = torch.empty(lengths[rank], width)
            dist.recv(rows, rank, group)
            file.write(rows.numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(sum(lengths), width)))
