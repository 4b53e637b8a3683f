"""Ranks that share a data set get different samples, and a shuffled order changes each epoch."""

import itertools

from ..plan import Trials
from ..records import Trial
from .verdict import Verdict, cannot_compare_ranks, did_not_see, fault, not_checked, ok

# Until a rank repeats a sample, k chance matches with another rank have a probability near 2**-k.
TOO_MANY_FOR_CHANCE = 16

Batches = list[list[str]]


def check(trials: Trials) -> Verdict:
    if verdict := cannot_compare_ranks(trials.as_written):
        return verdict
    trial = clearest_trial(trials)
    ranks = [batches_of(trial, rank) for rank in trial.ranks]
    if not all(ranks):
        return not_checked("no nn.Module was called with a batch of tensors")
    first_call = trial.training_calls(0)[-1]
    where = first_call.loader["where"] if first_call.loader else first_call.where

    for first, second in itertools.combinations(trial.ranks, 2):
        if evidence := overlap(ranks[first], ranks[second]):
            return fault(
                f"ranks {first} and {second} {evidence}",
                "Shuffle with one seed on all ranks and give each its own part, as "
                "DistributedSampler does. For batches drawn at random, seed each rank differently",
                where,
            )
    loaded = [call.loaded for call in trial.training_calls(0) if call.loaded]
    repeats = sum(first == second for first, second in itertools.pairwise(loaded))
    if len(loaded) / 3 <= repeats < len(loaded) - 2 and len(set(loaded[0])) > 3:
        return fault(
            f"{repeats} of the loader's {len(loaded)} batches were the same as the one before",
            "Each worker runs the whole IterableDataset. Split it by get_worker_info() too",
            where,
        )
    return check_epochs(trial, ranks[0], trials.as_written)


def clearest_trial(trials: Trials) -> Trial:
    """The one without augmentation, unless the Dataset's samples are themselves random."""
    quiet = trials.without_noise
    if quiet is None or quiet.length < trials.as_written.length:
        return trials.as_written
    distinct = {sample for batch in batches_of(quiet, 0) for sample in batch}
    return quiet if len(distinct) > 1 else trials.as_written


def batches_of(trial: Trial, rank: int) -> Batches:
    """From step 2, because a script may warm up on any batch before step 1."""
    batches = []
    for step, calls in trial.calls_by_step(rank).items():
        # A batch counts once, however often the step passes it to the model.
        parts = dict.fromkeys(tuple(call.loaded or call.samples) for call in calls)
        if 1 < step <= trial.length and any(parts):
            batches.append([sample for part in parts for sample in part])
    return batches


def until_first_repeat(batches: Batches) -> list[str]:
    seen: dict[str, None] = {}
    for sample in itertools.chain.from_iterable(batches):
        if sample in seen:
            break
        seen[sample] = None
    return list(seen)


def overlap(first: Batches, second: Batches) -> str | None:
    if first == second:
        return "trained on the same batch at every step"
    ours = until_first_repeat(first)
    theirs = until_first_repeat(second)

    def shared(count: int) -> int:
        return len(set(ours[:count]) & set(theirs[:count]))

    count = min(len(ours), len(theirs))
    # Ranks that trade shards after an epoch share samples too, but none early on.
    if shared(count) >= TOO_MANY_FOR_CHANCE and shared(count // 3) > 0:
        return f"had {shared(count):,} of {count:,} samples in common before either repeated one"
    return None


def check_epochs(trial: Trial, batches: Batches, as_written: Trial) -> Verdict:
    so_far = "ranks get different samples"
    shuffles = trial.all("shuffle", 0)
    period = next((n for n in range(2, len(batches)) if batches[n:] == batches[:-n]), None)
    if period and len(batches) - period >= 2:
        for earlier, later in itertools.combinations(shuffles, 2):
            if earlier.order == later.order and later.step - earlier.step >= period:
                return fault(
                    f"the data is shuffled into the same order in every epoch of {period} steps",
                    "Call sampler.set_epoch(epoch) before each epoch, or add the epoch to the seed",
                    later.where,
                )
        return not_checked(
            f"{so_far}, but their order repeats every {period} steps. That is right only if the "
            "data is not meant to be shuffled"
        )

    loaders = [call.loader for call in trial.training_calls(0) if call.loader and call.step > 0]
    if len(until_first_repeat(batches)) < sum(map(len, batches)):
        return ok(f"{so_far}, and they come round again in another order")
    if len({loader["number"] for loader in loaders}) > 1 or len({s.step for s in shuffles}) > 2:
        return not_checked(
            "no input came twice, not even in a second epoch, so samples cannot be told from "
            "their augmentation or packing. Turn that off"
        )
    if (loaders or shuffles) and as_written.outcome != "finished":
        return not_checked(f"{so_far}, but {did_not_see(as_written, 'a second epoch')}")
    return ok(f"{so_far}, and none came twice")
