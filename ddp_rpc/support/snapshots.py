"""snapshot.pt: write it, find the newest on any node, and refuse one that is not this job's."""

import os
import socket
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .console import say
from .errors import UsageError
from .files import load_tensors, map_tensors, save_tensors
from .job import cpu_group, gather, require_same
from .progress import Progress
from .results import Results, require_finite

FORMAT = 1
POSITION = {
    "EPOCHS_RUN": int,
    "STEP": int,
    "SAMPLES": int,
    "LOSS_SUM": float,
    "SECONDS": float,
    "HISTORY": list,
}
CONTENTS = POSITION | {"MODEL_STATE": dict, "OPTIMIZER_STATE": dict, "SETTINGS": dict, "DATA": str}
# Of the flags that a script has, these say which job it is...
IDENTITY = ("model", "optimizer", "seed", "hidden_size", "layers", "table_rows", "embedding_dim")
# ...and these may change at a resume, but every rank needs the same value.
SHARED = ("total_epochs", "epochs", "save_every", "save_every_steps", "servers", "mode", "max_staleness")
TUNING = ("batch_size", "global_batch_size", "accumulate", "lr", "schedule", "dropout", "clip", "compress")
FIX = "Move it away to start afresh, or choose another --out."


def save_snapshot(
    results: Results,
    progress: Progress,
    model_state: dict[str, torch.Tensor],
    optimizer_state: dict[str, Any],
    **more: Any,
) -> None:
    if not results.writer:
        return
    require_finite([progress.loss_sum], model_state)
    results.begin(progress)
    snapshot = {key: getattr(progress, key.lower()) for key in POSITION}
    snapshot.update(FORMAT=FORMAT, MODEL_STATE=model_state, OPTIMIZER_STATE=optimizer_state, **more)
    snapshot.update(SETTINGS=results.settings, DATA=results.facts["data"])
    save_tensors(results.out / "snapshot.pt", snapshot)


def read_snapshot(path: Path, results: Results, like: dict[str, torch.Tensor] | None) -> dict[str, Any]:
    snapshot = load_tensors(path, FIX)
    if not isinstance(snapshot, dict) or not isinstance(snapshot.get("FORMAT"), int):
        raise UsageError(f"{path} is not a snapshot of these examples. {FIX}")
    if snapshot["FORMAT"] > FORMAT:
        raise UsageError(
            f"{path} has format {snapshot['FORMAT']}, and this code reads up to {FORMAT}. "
            "Use the newer version of the examples that wrote it."
        )
    if missing := [key for key, kind in CONTENTS.items() if not isinstance(snapshot.get(key), kind)]:
        raise UsageError(f"{path} is not a snapshot of these examples: it lacks {missing[0]}. {FIX}")
    if snapshot["DATA"] != results.facts["data"]:
        raise UsageError(f"{path} is from other data ({snapshot['DATA']}; now {results.facts['data']}). {FIX}")
    for name in IDENTITY:
        if (saved := snapshot["SETTINGS"].get(name)) != (now := results.settings.get(name)):
            raise UsageError(f"{path} was saved with --{name} {saved}, not {now}. {FIX}")
    if like is not None and shapes(like) != shapes(snapshot["MODEL_STATE"]):
        raise UsageError(f"{path} holds the weights of another model. {FIX}")
    return snapshot


def shapes(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(weight, "shape", None) for name, weight in weights.items()}


def broadcast(snapshot: Any, source: int, group: dist.ProcessGroup) -> dict[str, Any]:
    """An outline first, then each tensor. Pickled whole, a snapshot would take four times its size to send."""
    sending = dist.get_rank() == source
    outline = [map_tensors(lambda tensor: tensor.to("meta"), snapshot) if sending else None]
    dist.broadcast_object_list(outline, source, group)

    def fill(tensor: torch.Tensor) -> torch.Tensor:
        # empty_like keeps channels_last, which a fused optimizer needs its state to share with the weights.
        tensor = tensor if sending else torch.empty_like(tensor, device="cpu")
        dist.broadcast(plain := tensor.contiguous(), source, group)
        return tensor.copy_(plain)

    return map_tensors(fill, snapshot if sending else outline[0])


def newest_snapshot(results: Results, like: dict[str, torch.Tensor] | None = None) -> dict[str, Any] | None:
    """Give every rank the newest snapshot that any node has. Its weights must be shaped `like` these."""
    timeout, path = results.args.timeout, results.out / "snapshot.pt"
    agreed = {name: results.settings.get(name) for name in IDENTITY + SHARED + TUNING}
    require_same(agreed | {"data": results.facts["data"]}, timeout)

    snapshot, position, problem = None, (-1, -1), None
    if os.environ["LOCAL_RANK"] == "0" and os.path.lexists(path):
        try:
            snapshot = read_snapshot(path, results, like)
            position = (snapshot["EPOCHS_RUN"], snapshot["SAMPLES"])
        except UsageError as error:
            problem = str(error)
    found = gather((position, problem, str(path), socket.gethostname()), timeout)
    for rank, (_, problem, _, host) in enumerate(found):
        if problem:
            raise UsageError(problem if rank == dist.get_rank() else f"on {host} (rank {rank}), {problem}")

    source = max(range(len(found)), key=lambda rank: found[rank][0])
    newest, _, source_path, host = found[source]
    if newest == (-1, -1):
        return None
    shared = broadcast(snapshot, source, cpu_group(timeout))
    if results.writer and position != newest:
        save_tensors(path, shared)  # From here on, this node's disk is enough to carry on from.
    return shared | {"PATH": source_path if source == 0 else f"{source_path} on {host} (rank {source})"}


def resume(results: Results, snapshot: dict[str, Any], epochs: int, mid_epoch: bool = False) -> Progress:
    """Take up the snapshot's position, and say what will happen. `mid_epoch`: the script can start in one."""
    progress = Progress(**{key.lower(): snapshot[key] for key in POSITION})
    if progress.samples and not mid_epoch:
        raise UsageError(f"{snapshot['PATH']} stopped in mid-epoch. Carry on with the script that wrote it.")
    results.resumed = True
    position = f"{progress.epochs_run} epochs and {progress.samples} samples done, step {progress.step}"
    say(f"Resuming from {snapshot['PATH']}: {position}.")
    if progress.epochs_run >= epochs:
        say("Nothing to train: the job is already finished. Ask for more epochs to carry on.")
        if results.writer and not (results.out / "run.json").exists():
            results.begin(progress)
        elif results.writer:
            results.write_metrics(progress)
        return progress
    for name in TUNING:
        if (saved := snapshot["SETTINGS"].get(name)) != (now := results.settings.get(name)):
            say(f"note: --{name} was {saved}, and is now {now}.")
    return progress
