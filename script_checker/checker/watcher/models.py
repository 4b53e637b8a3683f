"""Record each call of a model from outside, and whether a gradient then flows back through it."""

import contextlib
import itertools
import math
import re
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.swa_utils import AveragedModel

from . import cuda, generators, hashes, journal, loaders, operations
from .wrapping import wrap

WRAPPER_NAMES = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module)\.")

numbers = itertools.count()
thread = threading.local()
trained: "weakref.WeakKeyDictionary[nn.Module, None]" = weakref.WeakKeyDictionary()  # In order.
generators_at_first_call: dict[str, int] | None = None  # Of this step.


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, DDP | AveragedModel):
        return unwrapped(module.module)
    if "_orig_mod" in module._modules:  # From torch.compile.
        return unwrapped(module.get_submodule("_orig_mod"))
    return module


def named_weights() -> dict[str, nn.Parameter]:
    """Of all models that have been trained. The names are the same with any wrapper."""
    named: dict[str, nn.Parameter] = {}
    seen = set()
    for number, model in enumerate(trained, start=1):
        for name, weight in model.named_parameters():
            name = WRAPPER_NAMES.sub("", name)
            if weight not in seen:
                seen.add(weight)
                named[f"{name} of model {number}" if name in named else name] = weight
    return named


def has_modes(model: nn.Module) -> bool:
    """Whether it has a layer that train() and eval() change."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            return True
        if isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0:
            return True
    return False


def averaging(module: nn.Module) -> str | None:
    """Whether DDP will average this call's gradients, or why not. None without DDP."""
    for part in itertools.islice(module.modules(), 3):  # Past the wrappers around DDP.
        if isinstance(part, DDP):
            return "on" if part.require_backward_grad_sync else "no_sync"
    return "bypassed" if hasattr(module, "_checker_inside_ddp") else None


def call(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    global generators_at_first_call
    in_backward = torch._C._current_graph_task_id() != -1
    if getattr(thread, "in_model", False) or in_backward or next(module.parameters(), None) is None:
        return original(module, *args, **kwargs)

    model = unwrapped(module)
    loader, loaded = loaders.newest or (None, [])
    loaders.newest = None
    with torch._C.DisableTorchFunction():
        samples = hashes.samples((args, kwargs))
        before = generators.checksums()
    if generators_at_first_call is None and torch.is_grad_enabled():
        generators_at_first_call = before

    operations.active_layers.clear()
    thread.in_model = True
    try:
        with generators.drawing_on_device() if cuda.used else contextlib.nullcontext():
            output = original(module, *args, **kwargs)
    finally:
        thread.in_model = False
    if journal.caller().f_code.co_name == "update_bn":  # Training mode is right there.
        return output

    number = next(numbers)
    with torch._C.DisableTorchFunction():
        journal.record(
            "call",
            number=number,
            model=type(model).__name__.removeprefix("FSDP"),
            samples=samples,
            loader=loader,
            # The loader's rows are from before any augmentation in the loop. If the counts differ,
            # the loop took only a part of the batch.
            loaded=loaded if len(loaded) == len(samples) else None,
            training=model.training,
            has_modes=has_modes(model),
            grad_enabled=torch.is_grad_enabled(),
            active_layers=sorted(operations.active_layers),
            drawn=generators.drawn_since(before),
            averaging=averaging(module),
        )
        report_gradient(output, model, number)
    return output


def report_gradient(output: Any, model: nn.Module, number: int) -> None:
    def arrived(gradient: torch.Tensor) -> None:
        trained[model] = None
        journal.record("gradient", number=number)

    tensors = [tensor for _, tensor in hashes.named_tensors(output)]
    if not tensors:  # An object of another class, such as a distribution.
        tensors = [tensor for _, tensor in hashes.named_tensors(getattr(output, "__dict__", {}))]
    for tensor in tensors:
        if tensor.grad_fn is not None:
            tensor.register_hook(arrived)


def to_empty(original: Callable[..., nn.Module], module: nn.Module, **kwargs: Any) -> nn.Module:
    """New memory holds anything. NaN in its place shows what the script then fails to fill."""
    original(module, **kwargs)
    for tensor in [*module.parameters(), *module.buffers()]:
        if tensor.is_floating_point():
            hashes.local(tensor).fill_(math.nan)
    journal.record("emptied")
    return module


def install() -> None:
    wrap(nn.Module, "to_empty", to_empty)
    wrap(nn.Module, "__call__", call)
