"""Record each optimizer step: its gradients, its rates, and the weights before and after it."""

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import generators, hashes, journal, models, operations, reference
from .wrapping import wrap

MOST_PASSES_IN_A_STEP = 1024

optimizers: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()
schedulers: "weakref.WeakSet[Any]" = weakref.WeakSet()
numbers = itertools.count()
# Each weight's gradient at its last step, until it is seen to be cleared.
not_cleared: dict[torch.Tensor, weakref.ref] = {}
backward_passes = 0  # Since the last step.
depth = 0  # Some optimizers step another inside their own step.
observed: dict[str, Any] = {}


def weights_of(optimizer: Optimizer) -> dict[str, torch.Tensor]:
    names = {weight: name for name, weight in models.named_weights().items()}
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return {
        names.get(weight, f"weight {place} of optimizer {optimizers.get(optimizer, 0) + 1}"): weight
        for place, weight in enumerate(weights, start=1)
    }


def has_gradient(weight: torch.Tensor) -> bool:
    return weight.grad is not None and bool(hashes.local(weight.grad).any())


def shard_of(weight: torch.Tensor) -> str:
    """Ranks that hold the same part of a weight give the same text."""
    if isinstance(weight, DTensor):
        return str(reference.offsets_of(weight))
    return str(tuple(weight.shape))


def checksums(weights: dict[str, torch.Tensor]) -> dict[str, list[Any]]:
    return {name: [shard_of(weight), hashes.checksum(weight)] for name, weight in weights.items()}


def left_out() -> dict[str, int]:
    """The weights that have a gradient, but are in no optimizer."""
    stepped = {weight for optimizer in optimizers for weight in weights_of(optimizer).values()}
    in_training = {w for model in models.trained if model.training for w in model.parameters()}
    return {
        name: hashes.checksum(weight)
        for name, weight in models.named_weights().items()
        if weight in in_training and weight not in stepped and has_gradient(weight)
    }


def backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global backward_passes
    if kwargs.get("accumulate_grad") and torch._C._current_graph_task_id() == -1:
        with torch._C.DisableTorchFunction():
            for weight in list(not_cleared):
                if not has_gradient(weight):
                    del not_cleared[weight]
        backward_passes += 1
        if backward_passes == 1:
            journal.record("backward")
        if backward_passes > MOST_PASSES_IN_A_STEP:
            journal.halt(passes=MOST_PASSES_IN_A_STEP)
    return original(*args, **kwargs)


def observe(optimizer: Optimizer) -> None:
    """Look at the gradients, just before the weights change."""
    weights = weights_of(optimizer)
    gradients = {name: w.grad for name, w in weights.items() if w.grad is not None}
    norms = {name: hashes.local(g).norm(dtype=norm_type(g)).item() for name, g in gradients.items()}
    if backward_passes == 0 and not any(norms.values()):
        return  # get_state_dict takes such a step, only to make the optimizer's tensors.
    # A fused optimizer is handed a step that overflowed too, and skips it.
    is_skipped = bool(getattr(optimizer, "found_inf", None))
    stale = [
        name
        for name, weight in weights.items()
        if backward_passes and weight in not_cleared and not_cleared[weight]() is weight.grad
    ]
    stepped = [weights[name] for name in gradients]
    at_first_call = models.generators_at_first_call
    observed.update(
        optimizer=optimizers.get(optimizer),
        rates=[float(group.get("lr") or 0) for group in optimizer.param_groups],
        before=checksums(weights),
        state=hashes.checksum([sorted_state(optimizer, weight) for weight in stepped]),
        gradients=hashes.checksum(gradients),
        norm=math.hypot(*norms.values()),
        not_finite=[
            name for name, norm in norms.items() if not (math.isfinite(norm) or is_skipped)
        ],
        unfilled=unfilled() if journal.step == 0 else [],
        stale=stale,
        unreached=[name for name, w in weights.items() if w.requires_grad and not norms.get(name)],
        schedules=sorted(getattr(scheduler, "last_epoch", 0) for scheduler in schedulers),
        left_out=left_out(),
        drew=bool(at_first_call and generators.drawn_since(at_first_call)),
        seeded=generators.script_set_a_seed(),
        half_precision=operations.saw_half_precision,
        unwrapped=unwrapped(weights),
    )
    reference.at_gradients(gradients)


def unfilled() -> list[str]:
    buffers = {name: b for model in models.trained for name, b in model.named_buffers()}
    tensors = models.named_weights() | buffers
    return [name for name, tensor in tensors.items() if hashes.local(tensor).isnan().any()]


def norm_type(gradient: torch.Tensor) -> torch.dtype:
    return torch.complex128 if gradient.is_complex() else torch.float64


def unwrapped(weights: dict[str, torch.Tensor]) -> list[str]:
    """The weights that neither DDP nor FSDP looks after."""
    modules = [module for model in models.trained for module in model.modules()]
    inside_ddp = [module for module in modules if hasattr(module, "_checker_inside_ddp")]
    wrapped = {weight for module in inside_ddp for weight in module.parameters(recurse=False)}
    return [
        name
        for name, weight in weights.items()
        if weight not in wrapped and not isinstance(weight, DTensor)
    ]


def sorted_state(optimizer: Optimizer, weight: torch.Tensor) -> list[Any]:
    """Its values in an order that loading a snapshot does not change."""
    state = optimizer.state.get(weight, {})
    return [state[name] for name in sorted(state)]


def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    global depth
    depth += 1
    if depth > 1:
        return None
    observed.clear()
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        with torch._C.DisableTorchFunction():
            observe(optimizer)
        return None

    def then_observe(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)  # It makes the gradients.
        if not observed:
            with torch._C.DisableTorchFunction():
                observe(optimizer)
        return loss

    return (optimizer,), kwargs | {"closure": then_observe}


def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    global depth, backward_passes
    depth -= 1
    if depth > 0 or not observed:
        return
    with torch._C.DisableTorchFunction():
        weights = weights_of(optimizer)
        for weight in weights.values():
            not_cleared.pop(weight, None)
            if has_gradient(weight):
                not_cleared[weight] = weakref.ref(weight.grad)
        journal.step += 1
        journal.record("step", after=checksums(weights), **observed)
        reference.after_step(models.named_weights() | weights)
    backward_passes = 0
    models.generators_at_first_call = None
    if journal.step >= journal.settings.last_step:
        journal.halt(passes=None)


def make_optimizer(
    original: Callable[..., None], self: Optimizer, *args: Any, **kwargs: Any
) -> None:
    original(self, *args, **kwargs)
    optimizers[self] = next(numbers)
    journal.record("optimizer")


def make_scheduler(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    schedulers.add(self)
    journal.record("scheduler")


def take_state(original: Callable[..., Any], self: Optimizer) -> Any:
    journal.record("optimizer state taken")
    return original(self)


def install() -> None:
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
    wrap(torch.autograd, "_engine_run_backward", backward)
    wrap(Optimizer, "__init__", make_optimizer)
    wrap(Optimizer, "state_dict", take_state)
    wrap(LRScheduler, "__init__", make_scheduler)
    wrap(ReduceLROnPlateau, "__init__", make_scheduler)
