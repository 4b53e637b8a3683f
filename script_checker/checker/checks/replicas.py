"""What should be equal on all ranks is, after each step."""

from collections import defaultdict

from ..plan import Trials
from ..records import Record, Trial
from .verdict import Verdict, fault, not_checked, ok, some


def check(trials: Trials) -> Verdict:
    trial = trials.as_written
    if trial.processes == 1:
        return not_checked("there was one process. Give --processes 2")
    if trial.length == 0:
        return not_checked("the job took no optimizer step")
    # For each step, the records of all ranks.
    steps = list(zip(*(trial.all("step", rank) for rank in trial.ranks), strict=False))

    # Beside DDP or FSDP, a weight that differs from the start may be the rank's part of a table.
    start = steps[0][0]
    own = set()
    if len(start.unwrapped) < len(start.before):
        own = set(unequal([step.before for step in steps[0]])) & set(start.unwrapped)
    if names := [name for name in unequal([step.before for step in steps[0]]) if name not in own]:
        return fault(
            f"the ranks start with different values of {some(names)}",
            "Wrap the model in DDP after loading its weights, or use one seed until it is built",
            trial.where("optimizer"),
        )

    for number, records in enumerate(steps):
        if len({tuple(step.rates) for step in records}) > 1 and not trial.all("model parallel"):
            rates = ", ".join(f"{step.rates[0]:g}" for step in records)
            return fault(
                f"at step {number + 1} the ranks had different learning rates: {rates}",
                "Step the scheduler on every rank, and all-reduce any score that it reads",
                trial.where("scheduler") or records[0].where,
            )
        names = [name for name in unequal([step.after for step in records]) if name not in own]
        if names:
            return drifted(trial, steps[number:], names)

    if own:
        return not_checked(
            f"the ranks have different values of {some(sorted(own))}, outside DDP. That is right "
            "only if each is meant to have its own. All other weights are equal"
        )
    if not any(len(values) > 1 for values in by_shard([step.after for step in steps[0]]).values()):
        return ok("every weight is sharded, and the ranks use the same rates")
    return ok(f"the weights are equal on all ranks after each of {len(steps)} steps")


def by_shard(ranks: list[dict[str, list]]) -> dict[tuple[str, str], list[int]]:
    """The checksums of the ranks that hold each part of each weight."""
    found = defaultdict(list)
    for weights in ranks:
        for name, (shard, checksum) in weights.items():
            found[name, shard].append(checksum)
    return found


def unequal(ranks: list[dict[str, list]]) -> list[str]:
    names = [name for (name, _), values in by_shard(ranks).items() if len(set(values)) > 1]
    return list(dict.fromkeys(names))


def drifted(trial: Trial, steps: list[tuple[Record, ...]], names: list[str]) -> Verdict:
    """`steps` begins with the one after which `names` differ."""
    first = steps[0][0]
    evidence = f"after step {first.step}, the ranks have different values of {some(names)}"
    for records in steps[1:]:
        is_same_optimizer = records[0].optimizer == first.optimizer
        if is_same_optimizer and not unequal([step.before for step in records]):
            return not_checked(
                f"{evidence}, but they are equal again before step {records[0].step}, as in "
                "local SGD"
            )

    calls = [call for call in trial.training_calls(0) if call.step == first.step - 1]
    for call in calls:
        if call.averaging == "bypassed":
            fix = (
                "This call goes around DDP, which then averages nothing. Call the DDP model itself"
            )
            return fault(evidence, fix, call.where)
    if calls and calls[-1].averaging == "no_sync":
        fix = "The step's last pass was inside no_sync(). Leave that pass outside it"
        return fault(evidence, fix, calls[-1].where)
    if set(names) <= set(first.unwrapped):
        fix = "DDP does not see these weights. Put them in the model before it is wrapped"
        return fault(evidence, fix, first.where)
    if len({step.gradients for step in steps[0]}) > 1:
        fix = (
            "Their gradients differ. DDP averages only those of weights that required one when it "
            "was built. Wrap the model again after unfreezing, and clip alike on all ranks"
        )
        return fault(evidence, fix, first.where)
    fix = "Their gradients are equal. Give every rank the same optimizer state and weights"
    return fault(evidence, fix, first.where)
