"""Start an RPC job without torchrun, giving its processes the variables that torchrun would."""

import os
import signal
import socket
import subprocess
import sys
from argparse import Namespace

import torch.distributed as dist

from ..runtime import Parser, UsageError, count, number, wait_until, whole
from ..runtime.launchers import require_joined_copies
from ..runtime.network import is_loopback
from ..runtime.process import PARENT, exit_with_parent
from ..runtime.rendezvous import never_arrived
from .status import require_rpc

_stores: list[dist.TCPStore] = []  # A store serves for as long as it is referenced.


def add_by_hand_arguments(parser: Parser, world_size: int = 3) -> None:
    port = number(int, lambda n: 0 < n < 65536, "a port from 1 to 65535")
    parser.add_argument(
        "--world_size", type=count, default=world_size, help="processes, without torchrun"
    )
    parser.add_argument("--rank", type=whole, help="start only this process; rank 0 is the server")
    parser.add_argument(
        "--master_addr", default="127.0.0.1", help="with --rank: the address of rank 0"
    )
    parser.add_argument(
        "--master_port", type=port, default=29500, help="with --rank: a free port on rank 0"
    )
    parser.per_node("world_size", "rank", "master_addr", "master_port")


def launch(args: Namespace, world_size: int) -> tuple[int, int]:
    """Return this process's rank and the world size.

    Under plain `python` it does not return: it runs `world_size` copies of the script, and exits as
    they do.
    """
    require_rpc()
    by_hand = getattr(args, "rank", None) is not None
    if not by_hand and PARENT not in os.environ:
        require_joined_copies()
    if "LOCAL_WORLD_SIZE" in os.environ:
        if by_hand:
            raise UsageError(
                "torchrun gives out the ranks. Leave out --rank, or start with python."
            )
        if PARENT in os.environ:
            exit_with_parent()
    elif by_hand:
        join_by_hand(args.rank, world_size, args.master_addr, args.master_port, args.timeout)
    else:
        sys.exit(run_copies(world_size))
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def serve_store(address: str, port: int) -> int:
    """Left to itself, a TCPStore would listen on every interface."""
    listener = socket.create_server((address, port))
    port = listener.getsockname()[1]
    host = address or "127.0.0.1"
    _stores.append(dist.TCPStore(host, port, None, True, master_listen_fd=listener.detach()))
    return port


def environment(
    rank: int, world_size: int, address: str, port: int, one_machine: bool
) -> dict[str, str]:
    local_rank, local_world_size = (rank, world_size) if one_machine else (0, 1)
    values = dict(
        RANK=rank, WORLD_SIZE=world_size, LOCAL_RANK=local_rank, LOCAL_WORLD_SIZE=local_world_size
    )
    found = {
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    return found | {name: str(value) for name, value in values.items()}


def run_copies(world_size: int) -> int:
    port = serve_store("127.0.0.1", 0)
    workers = []
    try:
        for rank in range(world_size):
            env = (
                os.environ
                | environment(rank, world_size, "127.0.0.1", port, True)
                | {PARENT: str(os.getpid())}
            )
            workers.append(subprocess.Popen([sys.executable, *sys.argv], env=env))

        def settled() -> bool:
            statuses = [worker.poll() for worker in workers]
            return any(statuses) or None not in statuses

        wait_until(settled, float("inf"))  # The workers' heartbeat bounds this wait.
        for rank, worker in enumerate(workers):
            if (worker.returncode or 0) < 0:
                name = signal.Signals(-worker.returncode).name
                raise UsageError(f"rank {rank} was ended by {name}. Run the command again.")
        return max(worker.returncode or 0 for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def join_by_hand(rank: int, world_size: int, address: str, port: int, timeout: float) -> None:
    if rank >= world_size:
        raise UsageError(
            f"--rank {rank} is not in a world of {world_size}. Use 0 to {world_size - 1}."
        )
    try:
        one_machine = is_loopback(address)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"--master_addr {address} does not resolve. Give rank 0's address."
        ) from error

    def answers() -> bool:
        try:
            socket.create_connection((address, port), timeout=2).close()
        except OSError:
            return False
        return True

    if rank == 0:
        try:
            serve_store(address if one_machine else "", port)
        except OSError as error:
            raise UsageError(
                f"cannot listen on port {port}: {error.strerror}. Change --master_port."
            ) from error
    elif not wait_until(answers, timeout):
        raise UsageError(never_arrived([0], timeout))
    os.environ.update(environment(rank, world_size, address, port, one_machine))
