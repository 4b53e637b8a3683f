"""The most memory that this process has used."""

import re
import sys
from pathlib import Path

import torch


def peak_memory_mb(device: torch.device) -> float:
    """On an accelerator, that of its tensors. On the CPU, that of the whole process."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device.index) / 1e6
    if sys.platform == "linux":  # There, getrusage would count the peak of the parent too.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
