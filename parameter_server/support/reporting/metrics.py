"""Report an epoch: in metrics.jsonl, on the console and to TensorBoard."""

import json
import math
from pathlib import Path
from typing import Any

from ..runtime import Percent, UsageError, write_atomically
from ..runtime.files import cannot_write

Row = dict[str, Any]
NOT_SCORES = ("epoch", "step", "world_size", "test_count", "samples_per_s")


def plain_row(row: Row) -> Row:
    """Python's own numbers, which JSON and a snapshot can hold.

    A score that is not finite becomes None.
    """
    plain = {}
    for name, value in row.items():
        try:
            number = value if type(value) is int else float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            advice = "Sum it over the samples, or give each number its own name."
            raise UsageError(f"the score {name} is not one number. {advice}") from error
        plain[name] = number if math.isfinite(number) else None
    return plain


def epoch_line(row: Row) -> str:
    parts = [f"epoch {row['epoch']}"]
    for name, value in row.items():
        if name not in NOT_SCORES:
            label = name.replace("_", " ") if name.endswith("_loss") else name.removeprefix("test_")
            parts.append(
                f"{label} {value:.2%}"
                if isinstance(value, Percent)
                else f"{label} {float(value):.4f}"
            )
    return " | ".join([*parts, f"{row['samples_per_s']:,.0f} samples/s"])


def write_history(path: Path, history: list[Row]) -> None:
    # A launch starts the file from the history that snapshots carry, so an epoch that is redone
    # appears once.
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in history).encode())


def append_row(path: Path, row: Row) -> None:
    try:
        with open(path, "ab") as file:
            file.write(f"{json.dumps(row)}\n".encode())
    except OSError as error:
        raise cannot_write(path, error) from error


class Board:
    def __init__(self, directory: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise UsageError("--tensorboard needs TensorBoard: pip install tensorboard.") from error
        self.directory = directory
        self.open = SummaryWriter
        self.writer: Any = None

    def plot(self, row: Row, axis: str = "epoch") -> None:
        # purge_step hides what an earlier attempt logged from this point on.
        self.writer = self.writer or self.open(self.directory, purge_step=row[axis])
        for name, value in row.items():
            if name != axis and value is not None:
                self.writer.add_scalar(name, value, row[axis])
        self.writer.flush()
