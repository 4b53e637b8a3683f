"""Make every process group a gloo group on this machine, and record its collectives."""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.fsdp
import torch.distributed.rpc
import torch.distributed.tensor.parallel
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage
from torch.nn.parallel import DistributedDataParallel as DDP

from ..settings import RANK_VARIABLE
from . import cuda, hashes, journal, operations
from .wrapping import replace, wrap

# PyTorch's operators, with the names that scripts call them by. DDP's own calls, made in C++, and
# FSDP's go through these too.
COLLECTIVES = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "gather_": "gather",
    "scatter_": "scatter",
    "barrier": "barrier",
}
# Ranks pass the same number of values to these, and to the rest they need not.
SAME_SIZE = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"}

library: Any = None  # The registrations last as long as it does.


def watch_collective(operator_name: str, name: str) -> None:
    operator = getattr(torch.ops.c10d, operator_name).default
    parameters = [argument.name for argument in operator._schema.arguments]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        group = dist.ProcessGroup.unbox(given["process_group"])
        tensors = [tensor for _, tensor in hashes.named_tensors(args[0])]
        what = name
        if name in SAME_SIZE and tensors:
            values = sum(tensor.numel() for tensor in tensors)
            what += f" of {values:,} {str(tensors[0].dtype).removeprefix('torch.')}"
        if "root_rank" in given:
            what += f" with rank {given['root_rank']} as its root"
        if tensors and tensors[0].dtype in operations.HALF_PRECISION:
            operations.saw_half_precision = True
        error = sys.exc_info()[1]
        journal.record(
            "collective",
            what=what,
            group=group.group_name,
            members=dist.get_process_group_ranks(group),
            handling=repr(error) if error else None,
        )
        return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)

    library.impl(operator_name, kernel, "BackendSelect", with_keyset=True)


def with_gloo(original: Callable[..., Any], args: Any, kwargs: Any) -> tuple[dict, dict]:
    """A call's arguments as given, and as gloo needs them."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    cuda.on_cpu(given.get("device_id"))
    changed = given | {"backend": "gloo", "pg_options": None, "device_id": None}
    return given, changed


def init_process_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if os.getsid(0) != os.getpid() and not journal.settings.starts_own_processes:
        journal.halt(
            "starts own processes"
        )  # This is a child of what the launcher took for a rank.
    given, changed = with_gloo(original, args, kwargs)
    backend = str(given.get("backend") or "nccl").lower()
    is_early = "nccl" in backend and not cuda.is_chosen() and given.get("device_id") is None
    # Accelerate, for one, sets the device straight afterwards, which its user cannot change.
    by_user = not journal.called_by_library()
    original(**changed)
    journal.rank = dist.get_rank()
    os.environ[RANK_VARIABLE] = str(journal.rank)  # For its loader workers.
    journal.record("group", size=dist.get_world_size(), before_device=is_early and by_user)


def new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _, changed = with_gloo(original, args, kwargs)
    return original(**changed)


def file_store(*args: Any, **kwargs: Any) -> dist.Store:
    """In the place of the TCPStore, which listens on every interface and on the script's port."""
    return dist.FileStore(str(journal.settings.private / "store"), -1)


def barrier(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for device in kwargs.pop("device_ids", None) or []:
        cuda.on_cpu(device)
    return original(*args, **kwargs)


def make_mesh(
    original: Callable[..., None], self: DeviceMesh, device_type: str, *args: Any, **kwargs: Any
) -> None:
    if device_type == "cuda":
        device_type = "cpu"
        if not cuda.is_chosen():  # A real mesh sets the device in this way.
            cuda.set_device(int(os.environ.get("LOCAL_RANK", journal.rank or 0)))
    original(self, device_type, *args, **kwargs)


def make_ddp(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    for device in given.pop("device_ids", None) or []:
        cuda.on_cpu(device)
    given.pop("output_device", None)
    original(**given)
    for module in given["module"].modules():
        module._checker_inside_ddp = True


def split_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    journal.record("model parallel")
    return original(*args, **kwargs)


def save_now(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wait for a background save, so that it ends at the same step in every trial."""
    response = original(*args, **kwargs)
    getattr(response, "upload_completion", response).result()
    return response


def refuse_rpc(*args: Any, **kwargs: Any) -> None:
    journal.halt("refused", reason="it uses RPC, which the checker cannot follow")


def install() -> None:
    global library
    library = torch.library.Library("c10d", "IMPL")
    for operator_name, name in COLLECTIVES.items():
        watch_collective(operator_name, name)
    wrap(dist, "init_process_group", init_process_group)
    wrap(dist, "new_group", new_group)
    wrap(dist, "barrier", barrier)
    replace(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", file_store)
    wrap(DeviceMesh, "__init__", make_mesh)
    wrap(DDP, "__init__", make_ddp)
    # SyncBatchNorm refuses the CPU, so it runs as a plain batch norm.
    replace(DDP, "_passing_sync_batchnorm_handle", lambda self, module: None)
    replace(nn.SyncBatchNorm, "forward", nn.BatchNorm1d.forward)
    wrap(torch.distributed.tensor.parallel, "parallelize_module", split_model)
    wrap(PipelineStage, "__init__", split_model)
    wrap(dcp, "async_save", save_now)
    replace(torch.distributed.rpc, "init_rpc", refuse_rpc)
