"""What any script under torchrun needs: errors in one line, flags, a device, a store and seeds."""

import argparse
import builtins
import contextlib
import ctypes
import ipaddress
import json
import math
import multiprocessing
import os
import platform
import random
import re
import signal
import socket
import sys
import threading
import time
import traceback
import uuid
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

T = TypeVar("T")
SAMPLE_DATA = Path(__file__).resolve().parents[1] / "sample_data"
CPU = torch.device("cpu")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Never released: if several threads end the process, only the first one prints why.
exit_lock = threading.Lock()


# Printing and errors


class UsageError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


class Percent(float):
    """A metric from 0 to 1 that is printed as a percentage."""


def is_rank_zero() -> bool:
    return os.getenv("RANK", "0") == "0"


def rank_on_node() -> int:
    return int(os.getenv("LOCAL_RANK", "0"))


def is_first_on_node() -> bool:
    return rank_on_node() == 0


def processes_on_node() -> int:
    return int(os.getenv("LOCAL_WORLD_SIZE", "1"))


def say(line: str) -> None:
    """Print from rank 0 alone."""
    if is_rank_zero():
        print(line, flush=True)


def note(message: str) -> None:
    """Print from any rank, to stderr, so that it stays out of a predictor's lines."""
    print(f"note: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def as_usage_error(action: str, fix: str) -> Iterator[None]:
    """Around the use of a user's file. A bad one can surface as nearly any exception."""
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        cause = error.__context__ or error  # torch.save wraps a full disk in an error of its own.
        reason = getattr(cause, "strerror", None) or error
        raise UsageError(f"cannot {action}: {reason}. {fix}") from error


def exit_now(status: int) -> NoReturn:
    """Exit without Python's clean-up, which can wait for ever on a peer that is gone."""
    if hasattr(signal, "SIGCHLD"):  # Or PyTorch reports the end of its loader workers as a crash.
        restore_default_handler(signal.SIGCHLD)
    for child in multiprocessing.active_children():
        child.kill()
    sys.stdout.flush()
    os._exit(status)


def restore_default_handler(number: int) -> None:
    with contextlib.suppress(ValueError):  # Only the main thread may.
        signal.signal(number, signal.SIG_DFL)


def fail(message: str, status: int = 1, delay: float = 0) -> NoReturn:
    """Print why, once for the node, and exit.

    A launcher ends the other workers when one exits. So a worker that waits a `delay`, because its
    trouble may only follow from another's, is usually ended before it prints.
    """
    if hasattr(builtins, "__IPYTHON__"):  # A notebook must outlive the script.
        print(message, file=sys.stderr)
        sys.exit(status)
    exit_lock.acquire()
    if processes_on_node() > 1:
        restore_default_handler(signal.SIGTERM)
        time.sleep(delay)
    sys.stderr.write(f"{message}\n")
    tell_torchrun(message)
    exit_now(status)


def refuse(problem: object, status: int = 1) -> NoReturn:
    """Every rank may meet the same mistake, so the node's first gets time to report it."""
    line = " ".join(f"error: {problem}".splitlines())
    fail(line, status, delay=0 if is_first_on_node() else 4)


def tell_torchrun(message: str) -> None:
    """Put its last line in torchrun's closing summary, which is what the end of a log shows."""
    if path := os.getenv("TORCHELASTIC_ERROR_FILE"):
        report = {"message": message.splitlines()[-1], "extraInfo": {"timestamp": int(time.time())}}
        with contextlib.suppress(OSError):
            Path(f"{path}.tmp").write_text(json.dumps({"message": report}))
            os.replace(f"{path}.tmp", path)  # Half a file would crash torchrun.


@contextlib.contextmanager
def exiting_on_errors() -> Iterator[None]:
    """A mistake ends the process with one line, and a bug with its traceback."""
    try:
        yield
    except UsageError as error:
        refuse(error)
    except KeyboardInterrupt:
        fail("Interrupted.", 130)
    except mp.ProcessExitedException as error:
        if error.signal_name:
            refuse(f"{error}. Run the command again.")
        sys.exit(error.exit_code)  # The worker has said why.
    except Exception:
        fail(traceback.format_exc().rstrip(), delay=1)


one_line_errors = exiting_on_errors()  # Decorates a process's or a thread's entry point.


# Flags


def number(kind: type, allowed: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if allowed(kind(text)):
                return kind(text)
        raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")

    return parse


def up_to(most: int, least: int = 1) -> Callable[[str], int]:
    return number(int, lambda n: least <= n <= most, f"a whole number from {least} to {most:,}")


count = number(int, lambda n: 0 < n < 2**62, "a whole number above 0 and below 2**62")
whole = number(int, lambda n: 0 <= n < 2**62, "a whole number, 0 or more")
positive = number(float, lambda x: 0 < x < math.inf, "a number above 0")
non_negative = number(float, lambda x: 0 <= x < math.inf, "a number, 0 or more")
fraction = number(float, lambda x: 0 <= x < 1, "a number from 0 up to, but not including, 1")


class Formatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Keeps the lines of a script's docstring, and shows the defaults that say something."""

    def _get_help_string(self, action: argparse.Action) -> str | None:
        if action.default is None or action.nargs == 0:
            return action.help
        return super()._get_help_string(action)


class Once(argparse.Action):
    """For a flag that names inputs. If it is repeated, argparse drops all but the last in silence.

    Here lists are joined, and a second single value is refused.
    """

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        before = getattr(args, self.dest)
        if before is not self.default and self.nargs in ("+", "*"):
            value = before + value
        elif before is not self.default and before != value:
            parser.error(f"{flag} takes one value, but was given {before} and then {value}")
        setattr(args, self.dest, value)


class Parser(argparse.ArgumentParser):
    """Takes `--a_flag` and `--a-flag` alike, shows defaults, and reports a mistake in one line.

    A resume refuses a change in any flag that is not declared with `may_change` or `per_node`.
    """

    def __init__(self, description: str | None) -> None:
        self.rules = argparse.Namespace(may_change=[], per_node=[], positional=[])
        self.memory_flags: list[str] = []
        self.learning_rates: dict[str, float] = {}
        super().__init__(description=description, formatter_class=Formatter, allow_abbrev=False)

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        if not names[0].startswith("-"):
            self.rules.positional += names
            return super().add_argument(*names, **options)
        is_path = options.get("type") is Path or names[0].endswith("data")
        if is_path or options.get("nargs") in ("+", "*"):
            options.setdefault("action", Once)
        dashed = [name.replace("_", "-") for name in names]
        underscored = [re.sub(r"\b-", "_", name) for name in names]
        return super().add_argument(*dict.fromkeys([*names, *dashed, *underscored]), **options)

    def error(self, message: str) -> NoReturn:
        refuse(f"{message}. See --help.", 2)

    def may_change(self, *names: str) -> None:
        """A resume may give these new values. Declare only those that loading a snapshot keeps."""
        self.rules.may_change += names

    def per_node(self, *names: str) -> None:
        """These may change too, and may differ between the nodes of a job, as a path may."""
        self.rules.per_node += names

    def uses_memory(self, *names: str) -> None:
        """--help ends with the advice to lower these."""
        self.memory_flags += names
        self.epilog = f"If memory runs out, lower --{' or --'.join(self.memory_flags)}."

    def add_device(self) -> None:
        self.add_argument("--device", default="auto", help="auto, cpu, or a type of accelerator")
        self.per_node("device")

    def add_timeout(self, default: float = 300) -> None:
        seconds = number(float, lambda x: 0 < x <= 1e9, "a number above 0, and at most 1e9")
        self.add_argument("--timeout", type=seconds, default=default, help="most seconds to wait")
        self.per_node("timeout")

    def add_workers(self, default: int = 0) -> None:
        about = "loader processes for each rank"
        self.add_argument("--workers", type=up_to(256, 0), default=default, help=about)
        self.per_node("workers")
        self.uses_memory("workers")

    def add_resuming(self) -> None:
        about = "resume although the data differs"
        self.add_argument("--allow_changed_data", action="store_true", help=about)
        self.per_node("allow_changed_data")

    def add_out(self) -> None:
        out = Path("runs", Path(sys.argv[0]).stem)
        self.add_argument("--out", action="store", type=Path, default=out, help="for the results")
        self.add_argument("--tensorboard", action="store_true", help="also log to OUT/tensorboard")
        self.per_node("out", "tensorboard")

    def add_run(self, batch_size: int = 32) -> None:
        """Add what every script that trains in epochs takes, whatever it trains."""
        self.add_out()
        about = "samples for each process"
        self.add_argument("--batch_size", type=count, default=batch_size, help=about)
        self.add_argument("--seed", type=whole, default=0, help="fixes weights, order and dropout")
        self.add_device()
        self.may_change("batch_size")
        self.uses_memory("batch_size")

    def add_optimizer(self, rates: dict[str, float]) -> None:
        """Add --optimizer and --lr. `rates` has each optimizer's default. The first is used."""
        self.learning_rates = rates
        self.add_argument("--optimizer", choices=rates, default=next(iter(rates)), help="the rule")
        self.add_argument("--lr", type=positive, help=f"learning rate (default: {rates})")
        self.may_change("lr")

    def parse(self) -> argparse.Namespace:
        if hasattr(sys.stdout, "reconfigure"):  # The locale may lack the letters of a label.
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        if "--help" in sys.argv or "-h" in sys.argv:
            self.parse_known_args()  # Intermixed parsing hides the positionals' defaults.
        args = self.parse_intermixed_args()
        self.rules.unset = []
        for name, value in vars(args).items():
            if str(value) == str(self.get_default(name)):
                self.rules.unset.append(name)
            if isinstance(value, Path):  # A shell leaves the ~ in --out=~/x.
                setattr(args, name, Path(os.path.expanduser(value)))
        if self.learning_rates:
            args.lr = args.lr or self.learning_rates[args.optimizer]
        args._rules = self.rules
        return args


# The launcher and the device


def refuse_unrelated_jobs(fix: str) -> None:
    """mpirun and srun start a command several times, and nothing here joins those copies."""
    for variable in ("OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"):
        copies = os.getenv(variable, "1")
        # Under `srun --pty`, only one of the tasks is a shell.
        if copies != "1" and "SLURM_PTY_PORT" not in os.environ:
            raise UsageError(
                f"mpirun or srun started {copies} copies of this command, and each would be a "
                f"whole job. {fix} For separate jobs, put `env -u {variable}` before the command."
            )


def refuse_copies(fix: str) -> None:
    """For a script that no launcher must start more than once."""
    refuse_unrelated_jobs(fix)
    if (copies := os.getenv("WORLD_SIZE", "1")) != "1":
        raise UsageError(f"torchrun started {copies} copies of this script, each a job. {fix}")


def torchrun_layout() -> tuple[int, int]:
    """This process's local rank, and the number of processes on its node."""
    # Without an id of the user's, a launcher of one node is not waiting for others.
    unnamed = re.fullmatch(r"none|[\da-f-]{36}", os.getenv("TORCHELASTIC_RUN_ID", "none"))
    if unnamed and os.getenv("GROUP_WORLD_SIZE", "1") == "1":
        refuse_unrelated_jobs(
            "On one machine, leave that out, and use `torchrun --standalone --nproc-per-node N`. "
            "On several, have it start one `torchrun --nnodes NODES --nproc-per-node N "
            "--rdzv-backend c10d --rdzv-endpoint HOST:29400 --rdzv-id JOB` on each."
        )
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise UsageError(
            "this script needs torchrun to start its processes. "
            "Put `torchrun --standalone --nproc-per-node 2` in place of `python`."
        )
    return rank_on_node(), processes_on_node()


def has_backend(kind: str) -> bool:
    """PyTorch's table also names backends that are not built, and gloo for MPS."""
    backend = dist.Backend.default_device_backend_map.get(kind, "")
    can_send = kind in dist.Backend.backend_capability.get(backend, [])
    return can_send and dist.is_backend_available(backend)


def device_type(name: str, distributed: bool = True) -> str:
    """Turn the value of --device into a type of device that will work."""
    if name == "cpu":
        return "cpu"
    # Without check_available this names what the wheel was built for, even if there is none.
    kind = (torch.accelerator.current_accelerator(check_available=True) or CPU).type
    if name not in ("auto", kind):
        raise UsageError(
            f"--device {name} is not a type of device on this machine. Use --device {kind}."
        )
    if distributed and not has_backend(kind):
        problem = f"this PyTorch has no distributed backend for {kind}"
        if name != "auto":
            raise UsageError(f"{problem}. Use --device cpu, or a build that has one.")
        say(f"Using the CPU, because {problem}.")
        return "cpu"
    return kind


def single_device(name: str) -> torch.device:
    """The device of a script that runs as one process."""
    kind = device_type(name, distributed=False)
    return CPU if kind == "cpu" else torch.device(kind, 0)


def local_device(
    name: str, local_rank: int, processes: int, flag: str = "--nproc-per-node"
) -> torch.device:
    """The device of one of this node's `processes`, whose number the user set with `flag`."""
    kind = device_type(name)
    if kind == "cpu":
        return CPU
    devices = torch.accelerator.device_count()
    if processes > devices:
        raise UsageError(
            f"{processes} processes on this node, but it has {devices} {kind} devices. "
            f"Use {flag} {devices}, or --device cpu."
        )
    return torch.device(kind, local_rank)


def default_processes(name: str) -> int:
    """One process a device, or two on the CPU."""
    return 2 if device_type(name) == "cpu" else torch.accelerator.device_count()


# Settings of the whole process


def set_up_process(device: torch.device) -> None:
    """Set a worker's lifetime, environment, threads and allocator. Call before making a group."""
    if "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process():
        exit_with_parent(os.getppid())
    # At a timeout or a lost peer, NCCL aborts the process. By default it first waits for a minute.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1000")
    # Keep a job on one machine off the network. By default it listens on the host name's address.
    if os.getenv("WORLD_SIZE") == os.getenv("LOCAL_WORLD_SIZE") and os.name == "posix":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK)
    tune_process_for_cpu(device)


def exit_with_parent(parent: int) -> None:
    """After `kill -9`, a launcher cannot end its workers itself."""
    spawner = multiprocessing.parent_process()

    def watch() -> None:
        # torchrun may have died during our imports. Then its store refuses a connection.
        with contextlib.suppress(ConnectionRefusedError):
            if os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True":
                address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
                socket.create_connection(address).close()
            while os.getppid() == parent and (spawner is None or spawner.is_alive()):
                time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)  # A script that saves on this signal gets to.
        time.sleep(20)
        exit_now(1)

    threading.Thread(target=watch, daemon=True).start()


def tune_process_for_cpu(device: torch.device) -> None:
    """Set the threads, the allocator and the scheduler class. This changes the speed alone."""
    if "OMP_NUM_THREADS" not in os.environ:  # Or each process starts a thread for each core.
        torch.set_num_threads(max(1, torch.get_num_threads() // processes_on_node()))
    # Whoever sets that variable needs memory more than speed, and mallopt would override it.
    if device != CPU or platform.libc_ver()[0] != "glibc" or os.getenv("MALLOC_MMAP_THRESHOLD_"):
        return
    # PyTorch caches no CPU memory, so by default every step asks the kernel for new pages.
    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD, at the most that glibc allows.
    libc.mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD
    libc.mallopt(-8, 1)  # M_ARENA_MAX, so that later threads keep no heaps of their own.
    # A network thread that pre-empts a computing one makes an all-reduce several times slower.
    if processes_on_node() > 1 and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pin_to_own_cores(device: torch.device) -> None:
    """If the node's ranks compute on all of its cores, keep each rank on its own.

    gloo's threads inherit this, so an all-reduce wakes them on the core that has just become free.
    """
    if device == CPU and sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
        threads = torch.get_num_threads()
        if threads * processes_on_node() == len(cores):
            first = threads * rank_on_node()
            os.sched_setaffinity(0, cores[first : first + threads])


def seed_from(device: torch.device, *position: int) -> None:
    """Seed torch, NumPy and Python from a position such as (seed, step, rank)."""
    # Unlike a string's, the hash of integers is the same in every process.
    seed = hash(position) % 2**63
    seed_cpu(seed)
    if device != CPU:
        with torch.accelerator.device_index(device.index):  # An RPC thread has no device set.
            torch.get_device_module(device).manual_seed(seed)


def seed_cpu(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def require_room_for(build: Callable[[], torch.nn.Module], fix: str) -> None:
    """Linux grants more memory than it has, and later kills the process with no message."""
    with torch.device("meta"):  # Where tensors take none.
        needed = 2 * sum(parameter.nbytes for parameter in build().parameters())  # And gradients.
    if os.name == "posix" and needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise UsageError(
            f"the model needs at least {needed / 1e9:,.1f} GB, more than this machine has. {fix}"
        )


# Joining the job


def wait_until(ready: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def restart_safe_store(timeout: timedelta, device_type: str | None) -> tuple[dist.Store, int, int]:
    """The store, rank and world size for init_process_group. Ranks must agree on `device_type`.

    After a restart, torchrun's store still holds the dead workers' addresses. So the ranks move to
    keys under a new token. Each asks rank 0 for it with a random nonce, which no earlier attempt
    can have answered.
    """
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    token = nonce = uuid.uuid4().hex
    if rank > 0:
        store.set(f"nonce/{rank}", nonce)
        token = store.get(f"answer/{nonce}").decode()
    attempt = dist.PrefixStore(token, store)
    attempt.set(f"peer/{rank}", json.dumps([network_id(), binds_loopback(), device_type]))
    peers: dict[int, Any] = {}

    def all_have_joined() -> bool:
        for peer in range(world_size) - peers.keys():
            if attempt.check([f"peer/{peer}"]):
                peers[peer] = json.loads(attempt.get(f"peer/{peer}"))
            elif store.check([f"nonce/{peer}"]):
                store.set(f"answer/{store.get(f'nonce/{peer}').decode()}", token)
        return len(peers) == world_size

    if rank == 0:
        if not wait_until(all_have_joined, timeout.total_seconds()):
            raise never_joined(min(range(world_size) - peers.keys()), timeout.total_seconds())
        attempt.set("problem", why_it_would_hang(peers))
    if problem := attempt.get("problem").decode():
        time.sleep(1)  # The store goes down with the first node, so let the others read this.
        raise UsageError(problem)
    return attempt, rank, world_size


def never_joined(rank: int, seconds: float) -> UsageError:
    return UsageError(
        f"waited {seconds:g} s for rank {rank} to join the job. "
        "Check that it was started with the same address and world size, or raise --timeout."
    )


def why_it_would_hang(peers: dict[int, Any]) -> str:
    for rank, (network, on_loopback, _) in sorted(peers.items()):
        if on_loopback and any(other[0] != network for other in peers.values()):
            return (
                f"rank {rank} would listen on loopback, where other nodes cannot reach it: its "
                "host name or GLOO_SOCKET_IFNAME leads there. On each node, set "
                "GLOO_SOCKET_IFNAME to the interface that reaches the others, such as eth0."
            )
    kinds = sorted({kind for *_, kind in peers.values() if kind})
    if len(kinds) > 1:
        return f"the nodes chose different devices ({', '.join(kinds)}). Give all one --device."
    return ""


def is_loopback(host: str) -> bool:
    address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0]
    return ipaddress.ip_address(address).is_loopback


def binds_loopback() -> bool:
    """Whether gloo would listen where no other node can reach it."""
    if interface := os.getenv("GLOO_SOCKET_IFNAME"):
        return interface == LOOPBACK
    try:
        return is_loopback(socket.gethostname())
    except OSError:
        return True  # Gloo falls back to loopback when the name does not resolve.


def network_id() -> str:
    """Equal for processes that share a loopback interface. Host names can repeat in containers."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


# Python values between the ranks' CPUs, so that no device is waited for


def gloo_group(timeout: float) -> Any:
    # A new group inherits the device that the job's is bound to, and must name a backend for it.
    bound = dist.group.WORLD and dist.group.WORLD.bound_device_id
    backend = "gloo"
    if bound and bound.type not in dist.Backend.backend_capability["gloo"]:
        backend = f"cpu:gloo,{bound.type}:gloo"
    return dist.new_group(backend=backend, timeout=timedelta(seconds=timeout))


_cpu_group: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def cpu_group(timeout: float) -> dist.ProcessGroup:
    """All ranks over gloo. Every rank must make the first call. It ends with the job's group."""
    if "world" not in _cpu_group:
        _cpu_group["world"] = gloo_group(timeout)
    return _cpu_group["world"]


def gather(value: Any, timeout: float) -> list[Any]:
    """Every rank's `value`, in rank order."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=cpu_group(timeout))
    return values


def broadcast(value: T, timeout: float, source: int = 0) -> T:
    """The `value` of the rank `source`."""
    values = [value]
    dist.broadcast_object_list(values, source, cpu_group(timeout))
    return values[0]


def once_per_node(work: Callable[[], T], timeout: float) -> T:
    """As `on_every_rank`, but only each node's first rank works. The others get its result."""
    result: Any = on_every_rank(work if is_first_on_node() else lambda: None, timeout)
    return gather(result, timeout)[dist.get_rank() - rank_on_node()]


def on_every_rank(work: Callable[[], T], timeout: float) -> T:
    """Run `work`, and wait for the slowest rank. A mistake on one is raised on all.

    The work may outlast `timeout`. The ranks keep exchanging messages, so a frozen one is noticed.
    """
    future = ThreadPoolExecutor(1).submit(work)
    while not all(gather(bool(wait([future], min(1, timeout / 4)).done), timeout)):
        pass
    error = future.exception()
    problem = str(error) if isinstance(error, UsageError) else None
    for rank, theirs in enumerate(gather(problem, timeout)):
        if theirs:
            raise UsageError(problem or f"on the node of rank {rank}, {theirs}")
    return future.result()
