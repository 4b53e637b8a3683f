"""Join the ranks' rows of a tensor on rank 0, in a temporary file, so that it need not fit in memory there."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from .collectives import cpu_group, gather
from .files import cannot_write
from .transfer import PIECE_BYTES


def join_rows(shard: torch.Tensor, directory: Path, timeout: float) -> torch.Tensor:
    """Call on every rank, with a float32 matrix. The others get their own back."""
    lengths, group, (_, width) = gather(len(shard), timeout), cpu_group(timeout), shard.shape
    rows = max(1, PIECE_BYTES // (4 * width))
    if dist.get_rank():
        for piece in shard.split(rows):
            dist.send(piece.cpu(), 0, group)
        return shard
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            for rank, length in enumerate(lengths):
                for start in range(0, length, rows):
                    piece = torch.empty(min(rows, length - start), width)
                    dist.recv(piece, rank, group) if rank else piece.copy_(shard[start : start + rows])
                    file.write(piece.numpy().data)
            file.flush()
            return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(sum(lengths), width)))
    except OSError as error:
        raise cannot_write(directory, error) from error
