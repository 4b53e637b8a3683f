"""Read this process's peak memory, on Linux, and leave a figure for the benchmark."""

import json
import os
import re
from pathlib import Path


def status_mb(field: str) -> float:
    return (
        int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    )


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def report(out: Path, **figures: float) -> None:
    """The benchmark adds up each figure over the ranks."""
    (out / f"figures-{os.environ['RANK']}.json").write_text(json.dumps(figures))
