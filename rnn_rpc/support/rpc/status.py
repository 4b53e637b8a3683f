"""Say if this PyTorch has deprecated RPC, or removed it."""

import importlib
import warnings

import torch

from ..runtime import UsageError, is_rank_zero, note
from ..runtime.errors import fail

INSTALL = (
    'Install a release that has it, on Linux, macOS or WSL: pip install "torch<2.17" torchvision.'
)

for module in ("rpc", "autograd", "nn", "optim"):
    try:
        importlib.import_module(f"torch.distributed.{module}")
    except ImportError as error:
        fail(f"PyTorch {torch.__version__} has no RPC ({error}). {INSTALL}")


def require_rpc() -> None:
    """A build may have the modules without what is behind them. There, --help still works."""
    if not torch.distributed.rpc.is_available():
        raise UsageError(f"this build of PyTorch has no RPC. {INSTALL}")


def replace_deprecation_warnings() -> None:
    """One note for the job, where each process would print a warning."""
    warnings.filterwarnings("ignore", r".*torch\.distributed\.rpc.* is deprecated", FutureWarning)
    if torch.__version__ >= "2.16" and is_rank_zero():
        note("PyTorch has deprecated RPC, and will remove it. See README.md.")
