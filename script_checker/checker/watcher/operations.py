"""See each call of a torch function: move it to the CPU, and notice dropout and batch norm."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from . import cuda, generators, hashes, journal, loaders
from .wrapping import wrap

# In each of these, the only argument that is a float is the probability.
HAS_DROPOUT = {
    F.dropout,
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.alpha_dropout,
    F.feature_alpha_dropout,
    F.scaled_dot_product_attention,
    F.multi_head_attention_forward,
    torch.dropout,
    torch.lstm,
    torch.gru,
    torch.rnn_tanh,
    torch.rnn_relu,
}
DRAWS_LIKE = {torch.rand_like, torch.randn_like, torch.randint_like}
DRAWS = {torch.rand, torch.randn, torch.randint, torch.randperm, *DRAWS_LIKE}
# For the functions that take a device without a keyword, its position.
DEVICE_POSITION = {torch.Tensor.to: 1, torch._C._nn._parse_to: 0}
HALF_PRECISION = (torch.float16, torch.bfloat16)

active_layers: set[str] = set()  # Those that behaved as in training, since the model was called.
saw_half_precision = False


class Operations(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        global saw_half_precision
        result = run(func, list(args), dict(kwargs or {}))
        if type(result) is torch.Tensor and result.dtype in HALF_PRECISION:
            saw_half_precision = True
        return result


def run(func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if func is torch.device:  # A name for a device is not yet a use of it.
        if args and type(args[0]) is int:
            return torch.device("cuda", args[0])
        return func(*args, **kwargs)
    if func is torch.Tensor.type and len(args) > 1 and isinstance(args[1], str):
        args[1] = args[1].replace("torch.cuda.", "torch.")
    if func is torch.Tensor.cuda:
        device = args[1] if len(args) > 1 else kwargs.get("device")
        cuda.on_cpu("cuda" if device is None else device)
        return args[0]
    if func is torch.Tensor.pin_memory or func is torch.Tensor.record_stream:
        return args[0]

    wants_gpu = cuda.index_of(kwargs.get("device")) is not None
    # As in randn_like(x) or randn(device=x.device). Outside a Dataset, x counts as on the GPU.
    follows_tensor = func in DRAWS_LIKE or isinstance(kwargs.get("device"), torch.device)
    draws_on_gpu = wants_gpu or (follows_tensor and bool(cuda.used) and not loaders.is_fetching)
    if wants_gpu:
        kwargs["device"] = cuda.on_cpu(kwargs["device"])
    kwargs.pop("pin_memory", None)
    position = DEVICE_POSITION.get(func)
    if position is not None and position < len(args):
        args[position] = cuda.on_cpu(args[position])

    if func in HAS_DROPOUT:
        return dropout(func, args, kwargs)
    if func is F.batch_norm:
        return batch_norm(*args, **kwargs)
    if func in DRAWS and draws_on_gpu:
        with generators.drawing_on_device():
            result = func(*args, **kwargs)
    else:
        result = func(*args, **kwargs)
    if func in DRAWS_LIKE and torch.is_grad_enabled() and not loaders.is_fetching:
        journal.record("noise", drawn={"torch": hashes.checksum(result)})
    if func is torch.randperm:
        journal.record("shuffle", size=len(result), order=hashes.checksum(result))
    return result


def dropout(func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if journal.settings.without_noise:
        args = [0.0 if isinstance(value, float) else value for value in args]
        for name in kwargs.keys() & {"p", "dropout_p"}:
            kwargs[name] = 0.0
    before = torch.get_rng_state()
    result = func(*args, **kwargs)
    if not torch.equal(before, torch.get_rng_state()):
        active_layers.add("dropout")
    return result


def batch_norm(inputs: torch.Tensor, running_mean: Any, running_var: Any, **options: Any) -> Any:
    if options["training"] and running_mean is not None:
        active_layers.add("batch norm")
    if options["training"] and journal.settings.without_noise:
        # Each sample by its own statistics, so that it does not matter which share a batch.
        return torch.group_norm(inputs, 1, options["weight"], options["bias"])
    return F.batch_norm(inputs, running_mean, running_var, **options)


def with_operations(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with Operations():
        return original(*args, **kwargs)


def install() -> None:
    Operations().__enter__()
    # A mode belongs to one thread, and is off during backward(), where checkpointing recomputes.
    wrap(threading.Thread, "_bootstrap_inner", with_operations)
    wrap(torch.autograd, "_engine_run_backward", with_operations)
