"""Give each rank's slices their first values: from a pretrained model, or from the constructors.

A model that is built on the meta device has lost what its constructors computed. So they are run
again on the CPU, once for each layer, with the other layers' parameters left on the meta device.
"""

import hashlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from ..runtime import UsageError, on_every_rank
from .architecture import hub_name, part_of
from .model_source import Source
from .weight_files import read_slice


def build_with_hook(source: Source, hook: Callable[[nn.Module, str, Any], Any]) -> nn.Module:
    """`hook` sees each parameter and buffer as it is registered, and may return a replacement."""
    with (
        register_module_parameter_registration_hook(hook),
        register_module_buffer_registration_hook(hook),
    ):
        return source.architecture.build(source.shape)


def registration_order(source: Source) -> list[str]:
    """The full names, which a module does not know yet while it is constructed."""
    seen: list[tuple[nn.Module, str]] = []
    with torch.device("meta"):
        model = build_with_hook(source, lambda module, name, _: seen.append((module, name)))
    prefixes = {module: prefix for prefix, module in model.named_modules()}
    return [f"{prefixes.get(module, '')}.{name}".lstrip(".") for module, name in seen]


def construct_part(source: Source, order: list[str], part: str, seed: int) -> dict[str, Any]:
    """Each module is seeded by its name, so every rank of every layout draws the same numbers."""
    names = itertools.pairwise([*order, ""])
    seeded = set()

    def on_register(module: nn.Module, _name: str, tensor: Any) -> Any:
        name, next_name = next(names)
        wanted = part_of(name) == part
        if module not in seeded:
            seeded.add(module)
            # What is drawn after the last module, as by `self.apply`, must differ for each part.
            key = f"{seed} {name}" if wanted else f"{seed} {name} {part}"
            number = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7], "big")
            torch.default_generator.manual_seed(number)
        # In this mode, torch.empty is filled with NaN, which shows what nothing has initialised.
        torch.use_deterministic_algorithms(part_of(next_name) == part)
        if isinstance(tensor, nn.Parameter) and not wanted:
            return nn.Parameter(tensor.to("meta"), tensor.requires_grad)
        return None

    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(part_of(order[0]) == part)
    try:
        return all_tensors(build_with_hook(source, on_register))
    finally:
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)


def all_tensors(model: nn.Module) -> dict[str, Any]:
    return dict(model.named_parameters()) | dict(model.named_buffers(remove_duplicate=False))


def own_slice(tensor: Any) -> tuple[torch.Tensor, tuple[slice, ...]]:
    """What this rank holds, and where that is in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return tensor, ()
    (chunk,) = tensor.__create_chunk_list__()  # As distributed checkpoints locate it.
    places = zip(chunk.offsets, chunk.sizes, strict=True)
    return tensor.to_local(), tuple(slice(start, start + size) for start, size in places)


def initialise(
    model: nn.Module, source: Source, seed: int, resumed: bool = False, timeout: float | None = None
) -> None:
    """If `resumed`, only the buffers that are not persistent, which a snapshot does not hold.

    With a `timeout`, call it on every rank. A rank that reads slowly then times no other out.
    """
    loaded = model.state_dict().keys() if resumed else set()
    tensors = {name: each for name, each in all_tensors(model).items() if name not in loaded}
    if timeout is None:
        fill(tensors, source, seed)
    else:
        on_every_rank(lambda: fill(tensors, source, seed), timeout)


@torch.no_grad()
def fill(tensors: dict[str, Any], source: Source, seed: int) -> None:
    new = {}
    for name, tensor in tensors.items():
        local, slices = own_slice(tensor)
        if hub_name(name) not in source.files:
            new[name] = tensor
        elif local.numel():
            local.copy_(read_slice(source.files, hub_name(name), slices))

    order = registration_order(source) if new else []
    for part, names in itertools.groupby(sorted(new), part_of):
        constructed = construct_part(source, order, part, seed)
        for name in names:
            whole = constructed.pop(name)
            if whole.is_meta or whole.isnan().any():
                raise UsageError(
                    f"nothing gave {name} a first value. Set one in its module's constructor, "
                    "from no other layer's weights."
                )
            local, slices = own_slice(new[name])
            local.copy_(whole[slices])
