"""Ranks and their loader workers do not draw the same dropout masks or augmentation."""

import itertools
from collections import defaultdict
from collections.abc import Callable

from ..plan import Trials
from ..records import Record
from .verdict import Verdict, cannot_compare_ranks, fault, not_checked, ok


def check(trials: Trials) -> Verdict:
    trial = trials.as_written
    if verdict := cannot_compare_ranks(trial):
        return verdict
    calls = [call for call in trial.training_calls() if call.step > 0]
    datasets = {call.loader["dataset"] for call in calls if call.loader}
    masks = [call for call in calls if call.drawn]
    noise = [draw for draw in trial.all("noise") if draw.step > 0]
    fetches = [fetch for fetch in trial.all("augmentation") if fetch.dataset in datasets]

    if found := same_numbers(masks, lambda call: f"rank {call.rank}"):
        places, _ = found
        return fault(
            f"{places} drew the same random numbers inside the model, such as dropout masks",
            "Once the model is built, call torch.manual_seed(seed + rank)",
            masks[0].where,
        )
    if found := same_numbers(noise, lambda draw: f"rank {draw.rank}"):
        places, _ = found
        fix = "Once the model is built, call torch.manual_seed(seed + rank)"
        return fault(f"{places} drew the same noise", fix, noise[0].where)
    if found := same_numbers(fetches, place_of_fetch):
        places, generator = found
        fix = (
            "Seed each rank differently before its loader starts, or seed each sample by its index"
        )
        if generator.startswith("self."):
            fix = f"Every process has a copy of {generator}. Seed it for each rank and worker"
        elif generator != "torch":
            fix = f"Seed {generator}'s generator differently in each rank and each worker"
        return fault(f"{places} drew the same random numbers in the Dataset", fix, fetches[0].where)

    sources = {"in the model": masks, "as noise": noise, "in the Dataset": fetches}
    if seen := [source for source, draws in sources.items() if draws]:
        return ok(f"each process draws its own random numbers {' and '.join(seen)}")
    return not_checked("neither the model nor a map-style Dataset drew random numbers in training")


def place_of_fetch(fetch: Record) -> str:
    if fetch.worker is None:
        return f"rank {fetch.rank}"
    return f"worker {fetch.worker} of rank {fetch.rank}"


def same_numbers(draws: list[Record], place_of: Callable[[Record], str]) -> tuple[str, str] | None:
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
