"""Tell the script that there are GPUs, and record which it asks for. Tensors stay on the CPU."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.utils._device

from . import generators, journal
from .wrapping import replace, wrap

MEMORY = 80 * 2**30
PROPERTIES = SimpleNamespace(
    name="simulated GPU", total_memory=MEMORY, major=8, minor=0, multi_processor_count=108
)
# Functions that only need to return something.
ANSWERS = {
    "init": None,
    "synchronize": None,
    "empty_cache": None,
    "reset_peak_memory_stats": None,
    "reset_max_memory_allocated": None,
    "set_per_process_memory_fraction": None,
    "set_stream": None,
    "ipc_collect": None,
    "reset_accumulated_memory_stats": None,
    "memory_summary": "",
    "utilization": 0,
    "is_bf16_supported": True,
    "memory_allocated": 0,
    "memory_reserved": 0,
    "max_memory_allocated": 0,
    "max_memory_reserved": 0,
    "memory_stats": defaultdict(int),
    "mem_get_info": (MEMORY, MEMORY),
    "get_memory_info": (MEMORY, MEMORY),
    "get_device_name": PROPERTIES.name,
    "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
    "get_device_properties": PROPERTIES,
}

current = 0
chosen = False
used: set[int] = set()


def index_of(device: Any) -> int | None:
    """Which GPU `device` names, in any of the ways to write one. None if it names no GPU."""
    if isinstance(device, str) and device.startswith("cuda"):
        device = torch.device(device)
    if isinstance(device, torch.device) and device.type == "cuda":
        return current if device.index is None else device.index
    return device if type(device) is int else None


def on_cpu(device: Any) -> Any:
    """The CPU in the place of a GPU, whose first use is recorded."""
    index = index_of(device)
    if index is None:
        return device
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if index < len(visible) and visible[index].isdigit():  # The script has set this itself.
        index = int(visible[index])
    if index not in used:
        used.add(index)
        journal.record("device", index=index)
    return torch.device("cpu")


def is_chosen() -> bool:
    return chosen or os.environ.get("CUDA_VISIBLE_DEVICES", "").isdigit()


def set_device(device: Any) -> None:
    global current, chosen
    index = index_of(device)
    if index is None or index < 0:
        return
    current = index
    on_cpu(current)
    if not chosen:
        journal.record("device chosen")
    chosen = True


class DeviceContext:
    def __init__(self, device: Any) -> None:
        self.index = index_of(device)

    def __enter__(self) -> None:
        global current
        self.before = current
        if self.index is not None:
            current = self.index

    def __exit__(self, *error: Any) -> None:
        global current
        current = self.before


class Stream(contextlib.nullcontext):
    """A stream or an event. Work on the CPU is done when its call returns, so neither waits."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def nothing(self, *args: Any, **kwargs: Any) -> "Stream":
        return self

    record = record_event = synchronize = wait = wait_event = wait_stream = query = nothing

    def elapsed_time(self, end: Any) -> float:
        return 1.0


class AnyGenerator(type):
    """The type of our torch.Generator, which makes the real one, on the CPU."""

    real = torch.Generator

    def __call__(cls, device: Any = "cpu") -> Any:
        return AnyGenerator.real(on_cpu(device))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, AnyGenerator.real)


def answer(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def pretend(owner: Any, name: str, value: Any) -> None:
    """PyTorch itself gets the true answer, and so takes its paths for the CPU."""

    def ask(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        package = journal.caller().f_globals.get("__name__", "").partition(".")[0]
        return original(*args, **kwargs) if package == "torch" else value

    wrap(owner, name, ask)


def default_device(original: Callable[..., None], context: Any, device: Any) -> None:
    original(context, on_cpu(device))


def load(
    original: Callable[..., Any], f: Any, map_location: Any = None, *rest: Any, **kw: Any
) -> Any:
    on_cpu(map_location)
    return original(f, "meta" if str(map_location) == "meta" else "cpu", *rest, **kw)


def install() -> None:
    for module in (torch.cuda, torch.accelerator):
        pretend(module, "is_available", True)
        pretend(module, "device_count", journal.settings.devices)
        for name, value in ANSWERS.items():
            if hasattr(module, name):
                replace(module, name, answer(value))
    pretend(torch.accelerator, "current_accelerator", torch.device("cuda"))
    pretend(dist, "is_nccl_available", True)
    pretend(dist, "is_backend_available", True)

    replace(torch.cuda, "set_device", set_device)
    replace(torch.cuda, "current_device", lambda: current)
    replace(torch.cuda, "device", DeviceContext)
    replace(torch.accelerator, "set_device_index", set_device)
    replace(torch.accelerator, "current_device_index", lambda: current)
    replace(torch.accelerator, "device_index", DeviceContext)

    for name in ("Stream", "Event", "stream", "current_stream", "default_stream"):
        replace(torch.cuda, name, Stream)
    replace(torch.accelerator, "current_stream", Stream)
    for name in ("range_push", "range_pop", "mark"):
        replace(torch.cuda.nvtx, name, answer(None))
    for kind in ("Float", "Half", "Double", "Long", "Int", "Byte", "Bool"):
        replace(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))

    generator = generators.device_generator
    replace(torch.cuda, "manual_seed", lambda seed: generator.manual_seed(int(seed)))
    replace(torch.cuda, "manual_seed_all", lambda seed: generator.manual_seed(int(seed)))
    replace(torch.cuda, "get_rng_state", lambda device=None: generator.get_state())
    replace(torch.cuda, "set_rng_state", lambda state, device=None: generator.set_state(state))
    replace(torch.cuda, "get_rng_state_all", lambda: [generator.get_state()])
    replace(torch.cuda, "set_rng_state_all", lambda states: generator.set_state(states[0]))
    replace(torch.cuda, "initial_seed", generator.initial_seed)
    vars(torch.cuda)["default_generators"] = (generator,) * journal.settings.devices
    vars(torch)["Generator"] = AnyGenerator("Generator", (), {})

    wrap(torch.utils._device.DeviceContext, "__init__", default_device)
    wrap(torch, "load", load)
    torch.compiler.set_stance("force_eager")  # Compiled code would hide its work from the watcher.
