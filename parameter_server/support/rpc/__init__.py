"""Start an RPC job with or without torchrun, notice a lost peer, and shut it down.

Import it before torch.distributed.rpc: where PyTorch has no RPC, it says what to install.
"""

from . import status  # First, because the others import what may be missing.
from .devices import role_device, server_devices, spread
from .heartbeat import watching_peers
from .job import publish, published, rpc_options
from .parts import OptimizerProxy, Part, collect_state, own_module
from .starting import add_by_hand_arguments, launch
