"""Sharding really divides the memory, and --plan foretells it."""

import re

import pytest

from harness.jobs import ALONE, CONTEXT, EXPERT, FSDP, PIPELINE, TENSOR

pytestmark = pytest.mark.slow


@pytest.fixture
def words(small_text):
    return ["--data", small_text, "--steps", 3, "--global_batch_size", 8]


def peak(launch, ranks, script, *words):
    job = launch.torchrun(ranks, script, *words, "--out", len(launch.jobs), cold=True).succeeds(900)
    return float(job.wait_for(r"peaked at ([\d,]+) MB")[0].replace(",", ""))


@pytest.mark.parametrize(
    "saves", [[], ["--save_every_steps", 2]], ids=["at the end", "also in the background"]
)
def test_four_ranks_each_need_under_two_fifths(saves, words, launch):
    alone, each = (
        peak(launch, *layout, *words, *saves, "--model", "100m")
        - peak(launch, *layout, *words, *saves)
        for layout in ((1, ALONE), (4, FSDP))
    )
    print(f"{each:.0f} MB of {alone:.0f}: {each / alone:.2f}")
    assert each / alone <= 0.4


@pytest.mark.parametrize(
    "layout",
    [
        (1, ALONE),
        (4, FSDP),
        (2, FSDP, "--checkpoint_activations", "--save_every_steps", 1),
        (4, TENSOR),
        (4, PIPELINE),
        (4, PIPELINE, "--tp", 2, "--pipeline_schedule", "gpipe"),
        (4, CONTEXT, "--cp", 4, "--seq_len", 256),
        (4, EXPERT, "--ep", 4),
    ],
    ids=lambda layout: " ".join(str(getattr(word, "stem", word)) for word in layout),
)
def test_the_plan_is_near_the_peak(layout, words, launch):
    ranks, *words = [*layout, *words, "--model", "100m"]
    plan = launch.python(*words, "--plan", ranks, cold=True).succeeds().stdout
    planned = max(map(float, re.search("total on a CPU(.*)", plan)[1].replace(",", "").split()))
    measured = peak(launch, ranks, *words)
    print(f"{plan}Planned {planned:.0f} MB, measured {measured:.0f}: {planned / measured - 1:+.0%}")
    assert planned == pytest.approx(measured, rel=0.15)
