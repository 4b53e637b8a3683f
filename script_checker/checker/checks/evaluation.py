"""The model is in evaluation mode, and no sample is scored twice to even out the shares."""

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
    if verdict := left_in_evaluation_mode(trial, calls[-1].step):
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

    found = []
    for calls in by_line.values():
        steps = {call.step for call in calls}
        # Such as a GAN's generator while the discriminator trains, or a teacher.
        is_part_of_training = len(steps) > max(2, trial.length / 3)
        if not is_part_of_training:
            found.extend(calls)
    return sorted(found, key=lambda call: call.step)


def place_of(call: Record) -> tuple[str, str | None]:
    return call.where, call.loader["dataset"] if call.loader else None


def left_in_evaluation_mode(trial: Trial, evaluated_at: int) -> Verdict | None:
    calls = trial.training_calls(0)
    for model in {call.model for call in calls if call.active_layers}:
        own = [call for call in calls if call.model == model]
        last_in_training = max(call.step for call in own if call.active_layers)
        later = [call for call in own if call.step > last_in_training]
        if len(later) > 2 and later[0].step <= evaluated_at and not later[-1].training:
            return fault(
                f"from step {later[0].step + 1} on, the model trained in evaluation mode, without "
                "its dropout or batch statistics",
                "Call model.train() after each evaluation",
                later[0].where,
            )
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
