"""N ranks take the step that one process takes on the same samples."""

import math
import statistics

from ..plan import Trials
from ..records import Record, Trial
from . import replicas
from .verdict import Verdict, cannot_compare_ranks, fault, not_checked, ok

TOLERANCE = 0.003
HALF_PRECISION_TOLERANCE = 0.1


def check(trials: Trials) -> Verdict:
    if verdict := cannot_compare_ranks(trials.as_written):
        return verdict
    many = trials.without_noise
    one = trials.one_process
    if many is None or one is None:
        return not_checked("the job did not get far enough")
    if one.processes != 1:
        return not_checked("the script chose its own number of processes. Pass it {processes}")
    comparisons = one.all("comparison")
    if many.length < 2:
        return not_checked(f"without dropout and augmentation, it gave: {many.last_error()}")
    if not comparisons and one.length > 0:
        return not_checked("one process has other weights than the ranks have between them")
    if not comparisons:
        return not_checked(f"in one process, it gave: {one.last_error()}")

    steps = [comparison.step for comparison in comparisons]
    if len(set(samples_in(one, steps))) == 1:
        return not_checked("without random numbers, the Dataset gives one sample only")
    errors = [largest_error(comparison)[0] for comparison in comparisons]
    tolerance = HALF_PRECISION_TOLERANCE if many.all("step")[-1].half_precision else TOLERANCE
    if any(map(math.isnan, errors)) or all(total_norms(c) == (0, 0) for c in comparisons):
        return not_checked("the gradients are zero, or not finite")
    if max(errors) <= tolerance:
        return check_rates(many, one, steps, max(errors))
    if statistics.median_high(errors) <= tolerance and max(errors) <= 10 * tolerance:
        return not_checked(
            f"one step's gradients differ by {max(errors):.1%}, which rounding at a ReLU or a "
            "maximum could explain. Try another seed or batch size"
        )
    if replicas.check(trials).status == "not checked":
        return not_checked("the ranks keep weights of their own. See `replicas`")
    if reason := obstacle(many, one, steps):
        return not_checked(reason)
    return explain(many, max(comparisons, key=largest_error))


def total_norms(comparison: Record) -> tuple[float, float]:
    """Of the ranks' gradient, and of the one process's."""
    of_ranks, of_one, _ = zip(*comparison.norms.values(), (0, 0, 0), strict=True)
    return math.hypot(*of_ranks), math.hypot(*of_one)


def largest_error(comparison: Record) -> tuple[float, str]:
    """Relative to each weight's gradient, or to a hundredth of the whole if it has almost none."""
    floor = 0.01 * max(total_norms(comparison))
    if not 0 < floor < math.inf:
        return (0.0 if floor == 0 else math.nan), ""
    return max(
        (difference / max(of_one, floor), name)
        for name, (_, of_one, difference) in comparison.norms.items()
    )


def samples_in(trial: Trial, steps: list[int]) -> list[str]:
    calls = [call for call in trial.training_calls() if call.step + 1 in steps]
    first_model = {call.step: call.model for call in reversed(calls)}
    calls = [call for call in calls if call.model == first_model[call.step]]
    return sorted(sample for call in calls for sample in call.samples)


def obstacle(many: Trial, one: Trial, steps: list[int]) -> str | None:
    """A harmless reason for the gradients to differ."""
    of_ranks = samples_in(many, steps)
    of_one = samples_in(one, steps)
    if not of_one:
        return "no nn.Module was called with a batch of tensors, so the samples are unknown"
    if len(of_ranks) == many.processes * len(of_one):
        return (
            f"{many.processes} ranks take {many.processes} times the batch of one process. Write "
            f"the script's batch size as {{share:{24 * many.processes}}}"
        )
    if any(samples_in(many, [step]) != samples_in(one, [step]) for step in steps):
        return (
            "one process got other inputs than the ranks together. Make the data and the global "
            "batch from one seed, give each rank a part, and turn off any noise in the loop"
        )
    if any(step.drew for step in many.all("step") if step.step in steps):
        return "the model or the loss draws random numbers other than dropout's. Turn those off"
    return None


def check_rates(many: Trial, one: Trial, steps: list[int], error: float) -> Verdict:
    pairs = zip(many.all("step", 0), one.all("step", 0), strict=False)
    for of_ranks, of_one in pairs:
        if not all(map(math.isclose, of_ranks.rates, of_one.rates)):
            return not_checked(
                f"the gradients agree, but step {of_one.step} has lr {of_ranks.rates[0]:.4g} on "
                f"{many.processes} ranks and {of_one.rates[0]:.4g} in one process. That is right "
                "only if you meant the rate to depend on the number of processes",
                many.where("scheduler", "optimizer"),
            )
    return ok(
        f"in {len(steps)} steps, {many.processes} ranks' gradients match one process's within "
        f"{error:.0e}"
    )


def explain(many: Trial, comparison: Record) -> Verdict:
    error, name = largest_error(comparison)
    of_ranks, of_one = total_norms(comparison)
    evidence = (
        f"with the same weights and samples, the gradient of {name} at step {comparison.step} "
        f"differs by {error:.1%} between {many.processes} ranks and one process"
    )
    is_scaled = False
    for factor in (many.processes, 1 / many.processes):
        if math.isclose(of_ranks, factor * of_one, rel_tol=0.01):
            evidence += f", and the whole is {factor:.3g} times as large"
            is_scaled = True

    calls = many.training_calls(0)
    backward = many.all("backward", 0)[-1]
    # A gather between the model's call and backward() is part of the loss.
    during_loss = many.records[many.records.index(calls[-1]) : many.records.index(backward)]
    for record in during_loss:
        if record.kind == "collective" and record.rank == 0 and "all_gather" in record.what:
            fix = "all_gather carries no gradient. Use torch.distributed.nn.functional.all_gather"
            return fault(evidence, fix, record.where)
    if is_scaled:
        fix = "Average over the samples and over the ranks, once each. DDP and FSDP do the second"
    elif calls[-1].averaging in ("bypassed", "no_sync"):
        fix = "DDP did not average this step. See `replicas`"
    else:
        fix = (
            "Divide the summed loss by the count over all ranks, clip by the norm over all shards, "
            "and gather whatever the loss compares across the batch"
        )
    return fault(evidence, fix, backward.where)
