"""Keep programs that were written for an earlier release running. Skip this file when reading.

Those releases had no packages, and imported modules such as `support.cli`. Each is now made when
it is first imported, from the modules that have taken over its job.
"""

import importlib
import importlib.machinery
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

# Each old module, and where its names are now. Of two with the same name, the later one counts.
MODULES = {
    "arrays": "data.arrays",
    "best": "reporting.best",
    "causes": "runtime.causes",
    "cli": "runtime.errors runtime.launchers runtime.cli",
    "collectives": "runtime.tensors runtime.collectives",
    "columns": "data.columns",
    "console": "runtime.devices runtime.printing",
    "data": "data.task_data",
    "devices": "runtime.process runtime.devices",
    "downloads": "vision.downloads",
    "each_node": "runtime.collectives",
    "errors": "runtime.causes runtime.errors",
    "export": "language.architecture language.export",
    "files": "runtime.tensors runtime.files",
    "fingerprint": "data.fingerprint",
    "finished_run": "reporting.finished_run",
    "flat": "runtime.tensors",
    "gradient_norm": "language.gradient_norm",
    "group_of_one": "runtime.rendezvous",
    "heartbeat": "rpc.heartbeat",
    "idx": "vision.idx",
    "image_data": "vision.image_data",
    "image_files": "vision.image_files",
    "image_folders": "vision.image_layout vision.image_folders",
    "image_layout": "vision.image_layout",
    "image_predictions": "vision.image_predictions",
    "images": "vision.images",
    "job": "runtime.launchers runtime.collectives runtime.process runtime.rendezvous",
    "joined_rows": "saving.transfer",
    "launchers": "runtime.launchers",
    "layouts": "language.layouts",
    "limits": "runtime.limits",
    "llama_config": "language.llama_config language.released_model",
    "loading": "runtime.workers data.loading",
    "memory": "runtime.process",
    "memory_plan": "language.memory_plan language.released_model",
    "metrics": "reporting.metrics",
    "model_source": "language.weight_files language.model_source language.released_model",
    "models": "vision.models",
    "network": "runtime.network",
    "parts": "rpc.parts",
    "peak_memory": "language.memory_plan",
    "pictures": "vision.pictures",
    "pixel_levels": "vision.pixel_levels",
    "placement": "rpc.devices",
    "predictions": "reporting.predictions",
    "pretrained": "vision.pretrained",
    "printing": "runtime.printing",
    "process": "runtime.process",
    "profiling": "reporting.profiling",
    "progress": "runtime.process reporting.progress",
    "released": "",
    "rendezvous": "runtime.rendezvous",
    "repeatable": "runtime.process saving.snapshots",
    "results": "runtime.printing reporting.finished_run reporting.run_directory",
    "resuming": "saving.snapshots",
    "rpc_job": "rpc.devices rpc.job",
    "rpc_launch": "rpc.starting",
    "rpc_status": "rpc.status",
    "run_directory": "reporting.run_directory",
    "same_job": "saving.same_job",
    "scoring": "vision.scoring",
    "seeded": "data.seeded",
    "sequences": "language.sequences language.released_tokens",
    "settings": "runtime.settings",
    "sharded_snapshots": "language.sharded_snapshots",
    "shuffle": "data.shuffle",
    "signals": "runtime.stopping",
    "snapshot_directories": "runtime.files language.snapshot_directories",
    "snapshot_format": "saving.snapshot_format",
    "snapshots": "saving.snapshots saving.snapshot_format",
    "step_log": "reporting.step_log",
    "stopping": "runtime.stopping",
    "summary": "data.summary",
    "text_files": "runtime.text_files",
    "token_files": "language.released_tokens",
    "token_log": "language.token_log",
    "tokenizing": "language.tokenizing",
    "transfer": "saving.transfer",
    "watchdog": "runtime.watchdog",
    "workers": "runtime.workers",
    "writers": "reporting.run_directory",
}
# Each old name, and what it is called now, in whichever module has that.
RENAMED = {
    "Layout.share": "data_parallel_rank",
    "Layout.shares": "data_parallel_size",
    "StandIn": "OptimizerProxy",
    "StopVote.at_rest": "interruptible",
    "StopVote.leave": "exit",
    "StopVote.note": "handle_signal",
    "StopVote.result": "should_stop",
    "TokenProgress.owes_an_evaluation": "evaluation_is_due",
    "counted": "with_progress",
    "follow_launcher": "exit_with_parent",
    "keep_freed_memory": "set_allocator_to_keep_memory",
    "last_word": "exit_lock",
    "load_data": "load_images",
    "mixed": "hash_of",
    "obstacle": "why_impossible",
    "once_a_node": "once_per_node",
    "one_each": "check_losses",
    "read": "read_snapshot",
    "speaks": "is_rank_zero",
    "tally": "count_tokens",
}
# For what needs more than a new name: functions that add it to the old module.
ADAPTERS: dict[str, Callable[[Any], dict[str, Any]]] = {}


def homes(name: str) -> list[ModuleType]:
    return [importlib.import_module(f".{home}", __package__) for home in MODULES[name].split()]


class OldModule(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """A program that replaces a constant or a function expects today's code to use it."""
        super().__setattr__(name, value)
        if not name.startswith("__"):
            for home in homes(self.__name__.rpartition(".")[2]):
                for known in vars(home).keys() & {name, RENAMED.get(name, name)}:
                    setattr(home, known, value)


class OldModuleImporter:
    def find_spec(self, full_name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        package, _dot, name = full_name.rpartition(".")
        if package != __package__ or name not in MODULES or name == "data":  # Now a package.
            return None
        return importlib.machinery.ModuleSpec(full_name, self)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        fill(module, module.__name__.rpartition(".")[2])


def fill(module: ModuleType, name: str) -> None:
    names = vars(module)
    for home in homes(name):
        names.update({key: value for key, value in vars(home).items() if key[:2] != "__"})
    for old, new in RENAMED.items():
        owner, _, attribute = old.rpartition(".")
        if owner in names:
            setattr(names[owner], attribute, getattr(names[owner], new))
        elif not owner and new in names:
            names[old] = names[new]
    if name in ADAPTERS:
        names.update(ADAPTERS[name](module))


def install() -> None:
    sys.meta_path.insert(0, OldModuleImporter())


def of_module(name: str) -> Callable[[str], Any]:
    """A `__getattr__` for a package that was once the module `name`."""

    def look_up(attribute: str) -> Any:
        old = ModuleType(f"{__package__}.{name}")
        if not attribute.startswith("__"):
            fill(old, name)
        return getattr(old, attribute)

    return look_up


def adapts(*modules: str) -> Callable[[Any], None]:
    """The function gets the old module, with today's names in it, and returns those to add."""
    return lambda adapter: ADAPTERS.update(dict.fromkeys(modules, adapter))


def by_name(*definitions: Any) -> dict[str, Any]:
    return {definition.__name__: definition for definition in definitions}


@adapts("printing", "console")
def _printing(old: Any) -> dict[str, Any]:
    def show_progress(steps: Any, total: int, epoch: int) -> Any:
        return old.with_progress(steps, total, f"epoch {epoch}", "step")

    return by_name(show_progress)


@adapts("progress")
def _progress(old: Any) -> dict[str, Any]:
    from .runtime import with_progress

    def show(self: Any, steps: Any, total: int) -> Any:
        return with_progress(steps, total, f"epoch {self.epoch}", "step")

    old.Progress.show = show
    return {}


@adapts("devices")
def _devices(old: Any) -> dict[str, Any]:
    def share_cores(processes: int) -> None:
        old.set_thread_count(processes)
        if old.accelerator() is None:
            old.set_batch_scheduler()

    return by_name(share_cores)


@adapts("collectives")
def _collectives(old: Any) -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    def broadcast(snapshot: Any, source: int, group: Any) -> dict[str, Any]:
        sending = dist.get_rank() == source
        outline = [old.map_tensors(lambda tensor: tensor.to("meta"), snapshot) if sending else None]
        dist.broadcast_object_list(outline, source, group)

        def transfer(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor if sending else torch.empty_like(tensor, device="cpu")
            plain = tensor.contiguous()
            dist.broadcast(plain, source, group)
            return tensor.copy_(plain)

        return old.map_tensors(transfer, snapshot if sending else outline[0])

    return by_name(broadcast)


@adapts("text_files")
def _text_files(old: Any) -> dict[str, Any]:
    def read_bytes(path: Path) -> bytes:
        return b"".join(old.ByteFile(path).chunks())

    return by_name(read_bytes)


@adapts("job")
def _job(old: Any) -> dict[str, Any]:
    share_cores = importlib.import_module(".devices", __package__).share_cores
    find_hang = old.why_it_would_hang

    def join_spawned_job(directory: str, rank: int, world_size: int) -> Any:
        old.set_rank_environment(rank, world_size)
        old.exit_with_parent()
        old.set_backend_environment()
        share_cores(world_size)
        return old.dist.FileStore(os.path.join(directory, "store"), world_size)

    def join_job(timeout: Any, device_type: str | None) -> Any:
        old.exit_with_launcher()
        old.set_backend_environment()
        share_cores(int(os.environ["LOCAL_WORLD_SIZE"]))
        return old.restart_safe_store(timeout, device_type)

    def call_roll(store: Any, world_size: int, card: Any, seconds: float) -> str:
        return old.lead_handshake(store, world_size, card, seconds)

    def answer_roll(store: Any, rank: int, card: Any, seconds: float) -> str:
        return old.join_handshake(store, rank, card, seconds)

    def why_it_would_hang(cards: Any) -> str:
        return find_hang(cards)

    return by_name(join_spawned_job, join_job, call_roll, answer_roll, why_it_would_hang)


@adapts("repeatable")
def _repeatable(old: Any) -> dict[str, Any]:
    def settle_buckets(model: Any, inputs: Any) -> None:
        with old.throwaway_step(model):
            model(inputs).sum().mul(0).backward()

    return by_name(settle_buckets)


@adapts("results")
def _results(old: Any) -> dict[str, Any]:
    from .reporting import RunDirectory

    class Results(RunDirectory):
        def __init__(self, args: Namespace, facts: Any, writer: bool = True, resumes: bool = False):
            facts = dict(facts)
            self.fingerprints = facts.pop("fingerprints", None)
            super().__init__(args, facts, writer, resumes)
            self.out = self.path

        def record(self, progress: Any, scores: dict[str, Any]) -> None:
            if "test_accuracy" in scores:
                scores = scores | {"test_accuracy": old.Percent(scores["test_accuracy"])}
            progress.finish_epoch(**scores)
            self.log_epoch(progress, unprinted=("max_staleness", "mean_staleness"))

    return by_name(Results)


@adapts("signals")
def _signals(old: Any) -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    from .runtime import collectives, stopping

    class StopVote(stopping.StopVote):
        """These scripts never close a vote, so theirs is held at every step, without a thread."""

        def __init__(self, timeout: float) -> None:
            self._group = collectives.cpu_group(timeout)
            self._received = 0
            for number in old.STOP_SIGNALS:
                signal.signal(number, self.handle_signal)

        def cast(self) -> None:
            self._votes = torch.tensor([self._received])
            self._work = dist.all_reduce(self._votes, dist.ReduceOp.MAX, self._group, async_op=True)

        def result(self) -> bool:
            self._work.wait()
            self._signal = int(self._votes)
            return bool(self._signal)

    return by_name(StopVote)


@adapts("snapshots")
def _snapshots(old: Any) -> dict[str, Any]:
    from .runtime.errors import RULES, UsageError
    from .saving import Snapshots

    identity = (
        "model",
        "optimizer",
        "seed",
        "hidden_size",
        "layers",
        "table_rows",
        "embedding_dim",
    )
    shared = (
        "total_epochs",
        "epochs",
        "save_every",
        "save_every_steps",
        "servers",
        "mode",
        "max_staleness",
    )
    tuning = (
        "batch_size",
        "global_batch_size",
        "accumulate",
        "lr",
        "schedule",
        "dropout",
        "clip",
        "compress",
    )

    class ReleasedSnapshots(Snapshots):
        """These scripts declare nothing, so a flag may change unless the optimizer undoes that."""

        def __init__(self, results: Any) -> None:
            super().__init__(results, results.fingerprints)
            own = [name for name in results.settings if name not in identity + shared + tuning]
            setattr(results.args, RULES, {"may_change": [*shared, *tuning], "per_node": own})
            self._tried = True

        def check(self, snapshot: dict[str, Any], like: dict[str, Any] | None) -> list[str]:
            notes = super().check(snapshot, like)
            saved = snapshot["SETTINGS"]
            now = self.out.settings
            for group in snapshot["OPTIMIZER_STATE"].get("param_groups", []):
                for name in group.keys() & saved.keys() & now.keys() - {"lr"}:
                    if saved[name] != now[name]:
                        change = f"--{name} {saved[name]}, not {now[name]}"
                        raise UsageError(f"{self.path} was saved with {change}. {old.FIX}")
            return notes

    def save_snapshot(
        results: Any, progress: Any, model_state: Any, optimizer_state: Any, **more: Any
    ) -> None:
        states = {"MODEL_STATE": model_state, "OPTIMIZER_STATE": optimizer_state}
        ReleasedSnapshots(results).save(states | progress.state_dict() | more)

    def read_snapshot(path: Path, results: Any, like: Any) -> dict[str, Any]:
        snapshots = ReleasedSnapshots(results)
        snapshots.path = path
        snapshot = old.read(path)
        snapshots.check(snapshot, like)
        return snapshot

    def newest_snapshot(results: Any, like: Any = None) -> dict[str, Any] | None:
        ReleasedSnapshots(results).require_one_job()
        return ReleasedSnapshots(results).load_newest(like)

    def resume(results: Any, snapshot: Any, epochs: int, mid_epoch: bool = False) -> Any:
        # These scripts cannot skip to an evaluation.
        return ReleasedSnapshots(results).resume(snapshot | {"TRAINED": False}, epochs, mid_epoch)

    broadcast = importlib.import_module(".collectives", __package__).broadcast
    added = by_name(ReleasedSnapshots, save_snapshot, read_snapshot, newest_snapshot, resume)
    return added | dict(broadcast=broadcast, IDENTITY=identity, SHARED=shared, TUNING=tuning)


@adapts("parts")
def _parts(old: Any) -> dict[str, Any]:
    def join(pieces: Any) -> Any:
        if isinstance(pieces[0], dict):
            names = dict.fromkeys(name for piece in pieces for name in piece)
            return {name: join([each[name] for each in pieces if name in each]) for name in names}
        return old.torch.cat(list(pieces)) if len(pieces) > 1 and pieces[0].dim() else pieces[0]

    return by_name(join)


@adapts("image_data", "images")
def _image_data(old: Any) -> dict[str, Any]:
    import torch

    def blank_batch(self: Any, size: int, device: torch.device) -> torch.Tensor:
        return torch.zeros(size, *self.shape).to(device)

    old.ImageData.blank_batch = blank_batch
    return {}


@adapts("layouts", "memory_plan")
def _layouts(old: Any) -> dict[str, Any]:
    todays_layout: Any = old.Layout

    class Layout(todays_layout):
        """It had six fields, and still unpacks to those."""

        def __iter__(self) -> Any:
            return iter(self[:6])

        def _replace(self, **changes: Any) -> Any:
            return Layout(*todays_layout(*self[:])._replace(**changes))

    def from_flags(world_size: int, args: Namespace) -> Any:
        names = ("replicas", "tp", "pp", "microbatches", "accumulate")
        sizes = {name: getattr(args, name, 1) for name in names}
        schedule = getattr(args, "pipeline_schedule", "1f1b") if "pp" in args else None
        return Layout(world_size, **sizes, fsdp="replicas" in args, pipeline_schedule=schedule)

    def choose_layout(shape: dict[str, Any], world_size: int, args: Namespace) -> Any:
        layout = from_flags(world_size, args)
        old.check_layout(layout, shape, args)
        return layout

    def print_plan(args: Namespace) -> None:
        old.print_memory_plan(from_flags(args.plan if "replicas" in args else 1, args), args)

    return by_name(Layout, choose_layout, print_plan)


def of_predict(name: str) -> Any:
    """predict.py once knew only images, and had the functions for them."""
    return getattr(importlib.import_module(".image_predictions", __package__), name)


def of_local_sgd(script: dict[str, Any], name: str) -> Any:
    if name not in ("Meeting", "train"):
        raise AttributeError(f"local_sgd.py has no attribute {name!r}")
    outer_optimizer: Any = script["OuterOptimizer"]

    class Meeting(outer_optimizer):
        def __init__(self, model: Any, args: Namespace) -> None:
            super().__init__(model, args)
            self.agreed = self.global_weights
            self.outer = self.optimizer

        def hold(self) -> None:
            super().step()

        def step(self) -> None:
            self.hold()

    def train(
        model: Any, optimizer: Any, meeting: Any, data: Any, progress: Any, args: Any
    ) -> None:
        script["train_epoch"](model, optimizer, meeting, data, progress, args)

    return script.setdefault(name, by_name(Meeting, train)[name])
