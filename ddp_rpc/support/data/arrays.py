"""Read named arrays of numbers from an .npz file."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..runtime import UsageError
from .sources import remember


def read_arrays(path: Path, names: Sequence[str]) -> list[torch.Tensor]:
    """Each in float64, with one flat row for each sample."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            if missing := [name for name in names if name not in archive]:
                raise UsageError(
                    f"{path} has no array called {missing[0]}, only {', '.join(archive)}. "
                    "See --help to name the arrays."
                )
            arrays = [archive[name] for name in names]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give an .npz file.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"cannot read {path} ({error}). Save arrays of numbers with numpy.savez."
        ) from error

    for name, array in zip(names, arrays, strict=True):
        if (
            array.dtype.kind not in "biuf"
            or not array.ndim
            or not array.size
            or len(array) != len(arrays[0])
        ):
            raise UsageError(
                f"{name} in {path} is {array.dtype} of shape {list(array.shape)}. "
                "Give numbers, with the same number of rows in each array."
            )
        if len(bad := np.argwhere(~np.isfinite(array))):
            raise UsageError(
                f"{name} in {path} has NaN or infinity in row {bad[0, 0]}. Fill it in, or drop it."
            )
    rows = [array.astype(np.float64, order="C").reshape(len(array), -1) for array in arrays]
    remember(path, zlib.crc32(repr([zlib.crc32(array.data) for array in rows]).encode()))
    return [torch.from_numpy(array) for array in rows]
