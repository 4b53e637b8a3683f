"""Gradients are finite and not all zero, are cleared between steps, and change the weights."""

from ..plan import Trials
from ..records import Record, Trial
from .verdict import Verdict, fault, not_checked, ok, some


def check(trials: Trials) -> Verdict:
    trial = trials.as_written
    steps = trial.all("step")
    if not steps:
        return without_steps(trial)

    for step in steps:
        if step.stale:
            return fault(
                f"step {step.step} added its gradient to the last step's, in {some(step.stale)}",
                "Call optimizer.zero_grad() between a step and the next backward()",
                step.where,
            )
        if step.not_finite and step.unfilled and trial.all("emptied"):
            return fault(
                f"{some(step.unfilled)} had no values, so the first gradient was not finite",
                "After to_empty(), initialise or load every weight and every buffer",
                trial.where("emptied"),
            )
        if step.not_finite:
            return fault(
                f"at step {step.step}, the gradient of {some(step.not_finite)} was not finite",
                "Look for NaN in the data, a log or division at zero, or too high a learning rate",
                trial.where("backward"),
            )
    if trial.length < 2:
        return not_checked("the job took fewer than two optimizer steps")

    for optimizer in dict.fromkeys(step.optimizer for step in steps):
        own = [step for step in steps if step.optimizer == optimizer]
        if verdict := idle_optimizer(trial, own):
            return verdict

    if names := never_updated(trial.all("step", 0)):
        return fault(
            f"no optimizer has {some(names)}, so the gradients there change nothing",
            "Give the optimizer every weight that should learn, and freeze the others with "
            "requires_grad_(False)",
            trial.where("optimizer"),
        )
    if names := [name for name in steps[-1].unreached if never_reached(name, steps)]:
        return not_checked(
            f"no gradient reached {some(names)}. That is right only if the loss is not meant to "
            "use them. Look for a detach(), or freeze them",
            trial.where("optimizer"),
        )
    last_change = max(step.step for step in steps if step.before != step.after)
    if trial.length - last_change > 2:
        return not_checked(
            f"after step {last_change} the weights no longer change. Look at the learning rate",
            steps[-1].where,
        )
    return ok(f"in {trial.length} steps, gradients are finite, are cleared, and change the weights")


def never_reached(name: str, steps: list[Record]) -> bool:
    return all(name in step.unreached for step in steps if name in step.before)


def without_steps(trial: Trial) -> Verdict:
    gave_up = any(halt.passes for halt in trial.all("halted"))
    if (
        trial.all("optimizer")
        and trial.all("backward")
        and (trial.outcome == "finished" or gave_up)
    ):
        return fault(
            "backward() was called, but the optimizer never took a step",
            "Call optimizer.step() after it",
            trial.where("backward"),
        )
    return not_checked("no optimizer of torch.optim took a step")


def idle_optimizer(trial: Trial, steps: list[Record]) -> Verdict | None:
    if all(step.norm == 0 for step in steps):
        if steps[-1].left_out:
            return fault(
                "the model has gradients, but the optimizer's weights have none",
                "Make the optimizer after the model is sharded, moved or loaded",
                trial.where("optimizer"),
            )
        return fault(
            "the gradient was zero, or missing, at every step",
            "Make the loss depend on the weights (a softmax over one output does not), and do not "
            "call zero_grad() between backward() and step()",
            trial.where("backward", "step"),
        )
    if all(step.before == step.after for step in steps):
        return fault(
            f"no step changed the weights, and the learning rate was {max(steps[-1].rates):g}",
            "Look at its schedule",
            steps[0].where,
        )
    return None


def never_updated(steps: list[Record]) -> list[str]:
    """A script may update a weight by hand, so it counts only if it also never changed."""
    values: dict[str, list[int]] = {}
    for step in steps:
        for name, checksum in step.left_out.items():
            values.setdefault(name, []).append(checksum)
    unchanged = [name for name, seen in values.items() if len(seen) > 1 and len(set(seen)) == 1]
    return [name for name in unchanged if name in steps[-1].left_out]
