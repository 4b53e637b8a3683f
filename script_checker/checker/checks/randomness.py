"""Ranks, their loader workers and epochs do not draw the same dropout masks or augmentation."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from statistics import mean

from ..plan import Trials
from ..records import Augmentation, Call, Draw, Noise
from .findings import Findings, cannot_compare_ranks, fault, not_checked, ok

# Seeding every generator by rank would also give each rank its own shuffle, under some libraries.
FIXES = {
    "GPU": "Call torch.cuda.manual_seed(seed + rank), which leaves the order of the data alone. Do "
    "that after all other seeding, which Trainer() does too. A resume needs a seed for each step",
    "torch": "Give the shuffle a seed of its own, as DistributedSampler or Trainer's data_seed do. "
    "Then call torch.manual_seed(seed + rank) after all other seeding, which Trainer() does too. "
    "A resume needs a seed for each step",
}


def check(trials: Trials) -> Findings:
    trial = trials.as_written
    if reason := cannot_compare_ranks(trial):
        yield reason
        return
    calls = [call for call in trial.training_calls() if call.step > 0]
    datasets = {call.loader.dataset for call in calls if call.loader}
    masks = [call for call in calls if call.drawn]
    noise = [draw for draw in trial.all(Noise) if draw.step > 0]
    fetches = [fetch for fetch in trial.all(Augmentation) if fetch.dataset in datasets]

    if found := same_numbers(masks) or same_seed(masks):
        places, generator = found
        evidence = f"{places} drew the same random numbers inside the model, such as dropout masks"
        yield fault(evidence, fix_for(generator), masks[0].where)
    elif found := same_numbers(noise):
        places, generator = found
        yield fault(f"{places} drew the same noise", fix_for(generator), noise[0].where)
    if found := same_numbers(fetches):
        places, generator = found
        evidence = f"{places} drew the same random numbers in the Dataset"
        yield fault(evidence, fix_for(generator), fetches[0].where)

    sources: dict[str, Sequence[Draw]] = {
        "in the model": masks,
        "as noise": noise,
        "in the Dataset": fetches,
    }
    for source, draws in sources.items():
        if comes_again(draws) and not same_numbers(draws):
            yield fault(
                f"the same random numbers are drawn {source} again and again, for other samples",
                "Seed once, or add the epoch to the seed. In a loader's worker, seed from "
                "torch.initial_seed()",
                draws[0].where,
            )
    if seen := [source for source, draws in sources.items() if draws]:
        yield ok(f"each process draws its own random numbers {' and '.join(seen)}")
    else:
        yield not_checked(
            "neither the model nor a map-style Dataset drew random numbers in training"
        )


def fix_for(generator: str) -> str:
    if generator.startswith("self."):
        return f"Every process has a copy of {generator}. Seed it for each rank, worker and epoch"
    return FIXES.get(
        generator, f"Seed {generator}'s generator by the rank, the worker and the epoch"
    )


def place_of(draw: Draw) -> str:
    if isinstance(draw, Augmentation) and draw.worker is not None:
        return f"worker {draw.worker} of rank {draw.rank}"
    return f"rank {draw.rank}"


def same_numbers(draws: Sequence[Draw]) -> tuple[str, str] | None:
    """Two processes whose generator often ends in the same state, and that generator."""
    states: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for draw in draws:
        for generator, state in draw.drawn.items():
            states[generator][place_of(draw)].append(state)
    for generator, places in states.items():
        for first, second in itertools.combinations(sorted(places), 2):
            same = [a == b for a, b in zip(places[first], places[second], strict=False)]
            # Not once only: a Dataset may seed by the index, and two ranks meet the same index.
            if sum(same) >= len(same) / 4:
                return f"{first} and {second}", generator
    return None


def same_seed(calls: list[Call]) -> tuple[str, str] | None:
    """With batches of different lengths, ranks draw the same numbers a little apart."""
    ranks: dict[tuple, int] = {}
    for call in calls:
        for generator in call.drawn.keys() & FIXES.keys():
            other = ranks.setdefault((call.step, call.seed), call.rank)
            if other != call.rank:
                return f"ranks {min(other, call.rank)} and {max(other, call.rank)}", generator
    return None


def comes_again(draws: Sequence[Draw]) -> bool:
    """Whether a process's generator often ends in a state that it had for another batch."""
    batches: dict[str, dict[tuple, set]] = defaultdict(lambda: defaultdict(set))
    for draw in draws:
        # A Dataset that seeds by the index ends in the same state after the same last index.
        batch = draw.last_index if isinstance(draw, Augmentation) else draw.step
        for generator, state in draw.drawn.items():
            batches[generator][place_of(draw), state].add(batch)
    return any(mean(len(seen) > 1 for seen in own.values()) > 0.25 for own in batches.values())
