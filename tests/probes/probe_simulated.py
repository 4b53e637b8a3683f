"""A simulated accelerator called "sim", whose tensors compute on the CPU and obey a device's rules.

Tensors of different devices do not mix, device tensors do not cross RPC, and CPU tensors do not
enter its backend's collectives. Like some real devices it has no float64, and convolves in TF32
unless that is turned off. Like NCCL from torch 2.15, a group serves one device: `device_id`, or
else the local rank's. Set-up calls are printed as `sim: {json}` lines for the tests to read. Its
streams do nothing, so it cannot show a missing synchronisation.
"""

import contextlib
import functools
import json
import os
import sys
import threading
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives, rpc
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
current = threading.local()  # As on real hardware, each thread has a current device of its own.
libraries = []


def log(event, **details):
    ranks = {name.lower(): int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK")}
    os.write(
        2, f"sim: {json.dumps({'event': event, 'pid': os.getpid(), **ranks, **details})}\n".encode()
    )


def current_index():
    return getattr(current, "index", 0)


@functools.cache
def check_in_use(index, _pid):
    if index >= torch.accelerator.device_count():
        raise RuntimeError(f"sim: invalid device ordinal {index}")
    log("compute", index=index)


def indexed(device):
    index = current_index() if device.index is None else device.index
    check_in_use(index, os.getpid())
    return torch.device("sim", index)


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner, device):
        options = dict(dtype=inner.dtype, layout=inner.layout)
        if not inner.is_sparse:
            options |= dict(strides=inner.stride(), storage_offset=inner.storage_offset())
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, device=indexed(device), **options
        )
        tensor.inner = inner
        return tensor

    def __repr__(self):
        return f"SimTensor({self.inner}, {self.device})"

    def tolist(self):
        return self.inner.tolist()

    def __tensor_flatten__(self):  # With this, Module.to() swaps parameters in place.
        return ["inner"], self.device

    @staticmethod
    def __tensor_unflatten__(tensors, device, *_):
        return SimTensor(tensors["inner"], device)

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol):
        # It saves a device's tensors, and loads them to the CPU. The others promise CPU tensors.
        if sys.argv[0].endswith("minimal.py"):
            return self.cpu().__reduce_ex__(protocol)
        raise RuntimeError("sim: a device tensor was pickled")

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, *args, **(kwargs or {}))


def as_tf32(tensor):
    return (
        ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
        if tensor.element_size() == 4
        else tensor
    )


def called_by(file):
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(file):
        frame = frame.f_back
    return frame is not None


def require_the_groups_device(args, devices):
    group = dist.ProcessGroup.unbox(
        next(arg for arg in args if isinstance(arg, torch.ScriptObject))
    )
    guess = torch.device(
        "sim", int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
    )
    if others := {device for device in devices if device.type == "sim"} - {
        group.bound_device_id or guess
    }:
        raise RuntimeError(
            f"sim: a tensor on {others.pop()} entered a group on {group.bound_device_id or guess}"
        )


class CpuGenerator(torch.Generator):
    """A device that is written in Python cannot have one. Its numbers are drawn on the CPU."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


def compute(operation, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.dim() or isinstance(tensor, SimTensor)}
    may_mix = (
        operation in (aten.copy_.default, aten._to_copy.default) or operation.namespace == "c10d"
    )
    if len(devices) > 1 and not may_mix:
        raise RuntimeError(
            f"sim: expected all tensors on one device, but {operation} got {devices}"
        )
    home = kwargs.get("device") or next(device for device in devices if device.type == "sim")

    if operation.namespace == "c10d":
        require_the_groups_device(args, devices)

    wrappers = {id(tensor.inner): tensor for tensor in tensors if isinstance(tensor, SimTensor)}
    plain_args, plain_kwargs = tree_map_only(SimTensor, lambda tensor: tensor.inner, (args, kwargs))
    if "device" in kwargs:
        plain_kwargs["device"] = torch.device("cpu")
    if operation is aten.convolution.default and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
        plain_args = (*map(as_tf32, plain_args[:2]), *plain_args[2:])
    result = operation(*plain_args, **plain_kwargs)
    if operation is aten.copy_.default:
        return args[0]
    if home.type == "cpu":
        return result

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        # That one is PyTorch's own.
        if value.dtype == torch.float64 and not called_by("grad_scaler.py"):
            raise RuntimeError(f"sim: this device has no float64, which {operation} made")
        return wrappers[id(value)] if id(value) in wrappers else SimTensor(value, home)

    result = tree_map(wrap, result)
    shares_storage = operation.is_view and not args[0].is_sparse
    return (
        return_and_correct_aliasing(operation, args, kwargs, result) if shares_storage else result
    )


def lstm_cell(input_gates, hidden_gates, cell, input_bias=0, hidden_bias=0):
    enter, forget, candidate, leave = (input_gates + input_bias + hidden_gates + hidden_bias).chunk(
        4, 1
    )
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell.detach()


def autocast_linear(*tensors):
    """Of all operations, only this one is cast."""
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        return torch.nn.functional.linear(*(t if t is None else t.to(dtype) for t in tensors))


class Idle:
    """A stream or an event."""

    device_type = "sim"

    def __init__(self, *_, **__):
        pass

    wait = wait_event = wait_stream = record = record_event = synchronize = query = (
        lambda self, *_: self
    )


def register_device(devices, first):
    def seed(value):
        torch.default_generator.manual_seed(value)  # Its random numbers are drawn on the CPU.

    module = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: devices,
        current_device=current_index,
        manual_seed=seed,
        manual_seed_all=seed,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_device_properties=lambda index: SimpleNamespace(uuid=f"sim-{first + index}"),
        Stream=Idle,
        Event=Idle,
        current_stream=Idle,
        stream=contextlib.nullcontext,
        synchronize=lambda device=None: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_device_name=lambda index: "simulated accelerator",
    )
    _setup_privateuseone_for_python_backend("sim", module)
    torch.autograd.set_multithreading_enabled(False)
    torch.Tensor.pin_memory = lambda self: self
    # FSDP frees a gathered weight by resizing its storage, and a SimTensor's is only a stand-in.
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda self, size: (
        self if self.device.type == "sim" else resize(self, size)
    )
    kernels = torch.library.Library("aten", "IMPL")
    libraries.append(kernels)
    for name, operation in {
        "empty.memory_format": aten.empty.memory_format,
        "empty_strided": aten.empty_strided.default,
        # PyTorch's own would resize an empty tensor, which a SimTensor's shape does not follow.
        "arange": aten.arange.default,
        "arange.start": aten.arange.start,
        "arange.start_step": aten.arange.start_step,
    }.items():
        kernels.impl(name, functools.partial(compute, operation), "PrivateUse1")
    kernels.impl(
        "_copy_from",
        lambda source, target, _=False: compute(aten.copy_.default, target, source),
        "PrivateUse1",
    )
    kernels.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")
    libraries.append(everything := torch.library.Library("_", "IMPL"))
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    kernels.impl("linear", autocast_linear, "AutocastPrivateUse1")


def patch_accelerator(devices):
    def set_device_index(index):
        if sys.argv[0].endswith(
            "grpo.py"
        ):  # The one script with generators of its own on a device.
            torch.Generator = CpuGenerator
        if not 0 <= index < devices:
            raise RuntimeError(f"sim: invalid device ordinal {index}")
        current.index = index
        log("set_device_index", index=index)

    @contextlib.contextmanager
    def device_index(index):
        before, current.index = current_index(), index
        yield
        current.index = before

    vars(torch.accelerator).update(
        current_accelerator=lambda check_available=False: torch.device("sim"),
        device_count=lambda: devices,
        current_device_index=current_index,
        set_device_index=set_device_index,
        device_index=device_index,
        synchronize=lambda device=None: None,
        max_memory_allocated=lambda index: 0,
    )


def patch_distributed():
    def create(store, rank, world_size, timeout):
        return dist.ProcessGroupGloo(store, rank, world_size, timeout)

    # Gloo does the work, so the backend must take CPU tensors. The guard below keeps callers from
    # using that.
    dist.Backend.register_backend("simccl", create, devices=["sim", "cpu"])
    dist.Backend.default_device_backend_map.update(sim="simccl", cpu="gloo")

    def before(owner, name, look):
        real = getattr(owner, name)
        setattr(
            owner, name, functools.wraps(real)(lambda *a, **k: (look(*a, **k), real(*a, **k))[1])
        )

    def guard_collective(tensor, *args, group=None, **_):
        group = group or next((arg for arg in args if isinstance(arg, dist.ProcessGroup)), None)
        if (dist.get_backend(group) == "simccl") != isinstance(tensor, SimTensor):
            raise RuntimeError(
                f"sim: a {tensor.device.type} tensor entered a {dist.get_backend(group)} collective"
            )

    def guard_dtensor_reduction(tensor, *_, group=None, **__):
        if isinstance(group, tuple) and tensor.device.type == "cpu":
            mesh, dimension = group
            guard_collective(tensor, group=mesh.get_group(dimension))

    def guard_rpc(_pickler, tensor):
        if isinstance(tensor, SimTensor):
            raise RuntimeError("sim: a device tensor was sent by RPC")

    for name in ("all_reduce", "broadcast"):
        before(dist, name, guard_collective)
    before(_functional_collectives, "all_reduce", guard_dtensor_reduction)
    before(
        dist,
        "get_default_backend_for_device",
        lambda d: log("default_backend", device=torch.device(d).type),
    )
    before(dist, "init_process_group", log_init)
    before(dist, "new_group", log_new_group)
    rpc.init_rpc = functools.partial(init_rpc, rpc.init_rpc)
    before(type(rpc.internal._internal_rpc_pickler), "_tensor_reducer", guard_rpc)
    dist.barrier = functools.partial(barrier, dist.barrier)


def log_init(backend, device_id=None, **_):
    dump_ms = os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC")
    log("init_process_group", backend=backend, bound=device_id and device_id.index, dump_ms=dump_ms)


def log_new_group(ranks=None, timeout=None, backend=None, device_id=None):
    if backend == "simccl":
        log("new_group", backend=backend, bound=device_id and device_id.index)


def init_rpc(real, name, **options):
    """Autograd has threads for one simulated device only, so each RPC thread does its own work."""
    real(name, **options)
    threads = options["rpc_backend_options"].num_worker_threads
    init_rpc.all_busy = threading.Barrier(threads)
    torch.futures.wait_all([rpc.rpc_async(name, without_autograd_threads) for _ in range(threads)])


def without_autograd_threads():
    torch.autograd.set_multithreading_enabled(False)
    init_rpc.all_busy.wait(30)


def barrier(real, group=None, device_ids=None):
    if dist.get_backend(group) == "simccl":
        return dist.all_reduce(torch.zeros(1).to(f"sim:{current_index()}"), group=group)
    return real(group)


def install(devices, first=0):
    """`first` numbers this node's hardware, so that two launchers can pose as two machines."""
    register_device(devices, first)
    patch_accelerator(devices)
    patch_distributed()
