"""The model is in evaluation mode, and no sample is scored twice to even out the shares."""

import itertools
from collections import defaultdict

from ..plan import Trials
from ..records import Record, Trial
from .verdict import Verdict, did_not_see, fault, not_checked, ok


def check(trials: Trials) -> Verdict:
    trial = trials.as_written
    calls = evaluation_calls(trial)
    if not calls:
        return not_checked(did_not_see(trial, "an evaluation"))

    for call in calls:
        if call.active_layers:
            return fault(
                f"after step {call.step}, the model was evaluated with "
                f"{' and '.join(call.active_layers)} acting as in training",
                "Call model.eval() first, and give functional dropout training=self.training",
                call.where,
            )
    if verdict := left_in_evaluation_mode(trial, calls):
        return verdict

    for loader in (call.loader for call in calls if call.loader):
        if (loader["surplus"] or 0) > 0:
            return fault(
                f"DistributedSampler repeats {loader['surplus']} of the held-out samples, to give "
                f"{trial.processes} ranks equal shares",
                "Give the loader sampler=range(rank, len(dataset), world_size), call the model "
                "without DDP, and all-reduce sums and counts",
                loader["where"],
            )
        if (loader["surplus"] or 0) < 0:
            return not_checked(
                f"DistributedSampler leaves out {-loader['surplus']} of the held-out samples. That "
                "is right only if the script scores them in another way",
                loader["where"],
            )
    if repeats := shared_samples(calls):
        return not_checked(
            f"{repeats} of the held-out inputs went to more than one rank. That is right only if "
            "the data has duplicates, or the script leaves its padding out of the score",
            calls[-1].where,
        )
    detail = "dropout and batch norm do not act as in training, and no sample is repeated"
    if any(call.loader and call.loader["surplus"] == 0 for call in calls):
        detail += ". DistributedSampler will repeat some at a size that does not divide the data"
    return ok(detail)


def evaluation_calls(trial: Trial) -> list[Record]:
    """The calls of a trained model that lead to no gradient, and are not part of its steps."""
    training = trial.training_calls()
    models = {call.model for call in training}
    training_places = {place_of(call) for call in training}
    by_line = defaultdict(list)
    for call in trial.other_calls():
        # Before the first step, a call in training mode only probes shapes or warms up.
        is_probe = call.step == 0 and call.training
        is_skipped_step = call.grad_enabled and place_of(call) in training_places
        if call.model in models and not is_probe and not is_skipped_step:
            by_line[call.where].append(call)

    trained_on = {sample for call in training for sample in call.samples}
    found = [
        calls for calls in by_line.values() if not is_part_of_training(calls, trial, trained_on)
    ]
    return sorted(itertools.chain.from_iterable(found), key=lambda call: call.step)


def is_part_of_training(calls: list[Record], trial: Trial, trained_on: set[str]) -> bool:
    """Such as a teacher, or a GAN's generator while the discriminator trains.

    Those run at most steps. A frequent evaluation does too, but always on the same held-out inputs.
    """
    by_step: dict[int, set[str]] = defaultdict(set)
    for call in calls:
        by_step[call.step].update(call.samples)
    first, *later = by_step.values()
    is_held_out = all(samples <= first for samples in later) and not first & trained_on
    return len(by_step) > max(2, trial.length / 3) and not is_held_out


def place_of(call: Record) -> tuple[str, str | None]:
    return call.where, call.loader["dataset"] if call.loader else None


def left_in_evaluation_mode(trial: Trial, evaluations: list[Record]) -> Verdict | None:
    evaluated = {(call.model, call.step) for call in evaluations}
    calls = [call for call in trial.training_calls(0) if call.has_modes]
    in_training_mode = {(call.model, call.step) for call in calls if call.training}
    for call in calls:
        this_and_next = {(call.model, call.step), (call.model, call.step + 1)}
        if (call.model, call.step) not in evaluated or this_and_next & in_training_mode:
            continue
        evidence = (
            f"from step {call.step + 1}, the model trained in evaluation mode, without its dropout "
            "or batch statistics"
        )
        if any(model == call.model for model, _ in in_training_mode):
            return fault(evidence, "Call model.train() after each evaluation", call.where)
        return not_checked(f"{evidence}. Unless you meant that, call model.train()", call.where)
    return None


def shared_samples(calls: list[Record]) -> int:
    """In the last evaluation. It is no fault if every rank scores the whole set."""
    ranks: dict[int, set[str]] = defaultdict(set)
    for call in calls:
        if call.step == calls[-1].step:
            ranks[call.rank].update(call.samples)
    distinct = set().union(*ranks.values())
    if all(samples == distinct for samples in ranks.values()):
        return 0
    return sum(map(len, ranks.values())) - len(distinct)
