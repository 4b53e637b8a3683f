"""Each "Break it" edit in the READMEs causes the failure that they promise.

Those that edit no code (a signal, a kill, a bad flag) are in the tests of the promise that they
exercise.
"""

import shutil

import pytest

from harness.jobs import ALONE, FSDP, LESSON_1, LESSON_2, LESSON_5, PIPELINE
from harness.llamas import assert_same_model
from harness.results import assert_close, metrics

COUNT_ALL_REDUCES = """
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
DDP = torch.nn.parallel.DistributedDataParallel
def hook(group, bucket):
    if bucket.is_last() and torch.distributed.get_rank() == 0:
        print("all-reduce")
    return allreduce_hook(group, bucket)
def init(self, *words, real=DDP.__init__, **options):
    real(self, *words, **options)
    self.register_comm_hook(None, hook)
DDP.__init__ = init
"""


def broken(script, old, new, directory):
    assert (
        f"`{old}`" in script.with_name("README.md").read_text()
        and script.read_text().count(old) == 1
    )
    copy = (
        shutil.copytree(script.parent, directory / "copy", ignore=shutil.ignore_patterns("runs"))
        / script.name
    )
    copy.write_text(script.read_text().replace(old, new))
    return copy


def test_a_huge_rate_ends_the_job_before_it_saves(small, launch, tmp_path):
    launch.python(LESSON_1, "--data", small, "--optimizer", "sgd", "--lr", 1e30).refuses(
        "no longer finite"
    )
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.exhaustive
def test_totals_that_are_not_added_up(small, launch, tmp_path):
    script = broken(LESSON_2, "totals = add_up(shards)", "", tmp_path)
    launch.python(script, 1, "--data", small, "--out", "out", cold=True).succeeds()
    assert metrics(tmp_path / "out")[0]["test_count"] == 51


def test_accumulating_without_no_sync(small, launch, tmp_path):
    words = [1, "--data", small, "--accumulate", 4, "--optimizer", "sgd", "--out"]
    counts = [
        launch.torchrun(2, script, *words, out, patch={"code": COUNT_ALL_REDUCES})
        .succeeds()
        .stdout.count("all-reduce")
        for out, script in (
            ("whole", LESSON_5),
            ("out", broken(LESSON_5, "model.no_sync()", "nullcontext()", tmp_path)),
        )
    ]
    assert counts[1] - counts[0] == 3 * metrics(tmp_path / "out")[0]["step"]
    assert_close(tmp_path / "out", tmp_path / "whole", 1e-5)


@pytest.mark.parametrize(
    ("script", "old", "new"),
    [
        (FSDP, "batch.data_parallel_size / batch.tokens", "1 / (targets >= 0).sum()"),
        (PIPELINE, "stage.add_tied_gradients()", ""),
    ],
    ids=["a mean for each rank", "tied copies that drift"],
)
def test_a_llama_that_no_longer_equals_one_process(script, old, new, llama_job, launch, tmp_path):
    words = [*llama_job(), "--optimizer", "sgd", "--lr", 0.5, "--out"]
    launch.python(ALONE, *words, "alone").succeeds()
    launch.torchrun(2, broken(script, old, new, tmp_path), *words, "out").succeeds()
    with pytest.raises(AssertionError, match="not close"):
        assert_same_model(tmp_path / "out", tmp_path / "alone", 1e-3)
