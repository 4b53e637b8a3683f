"""Losses that count tokens, and scores that need every sample, are the same in every lesson."""

import runpy
import sys
import types

import pytest
import torch
import torch.nn.functional as F

from harness.jobs import LESSON_1, LESSON_2, LESSON_3, LESSON_4, LESSON_5
from harness.results import assert_close, assert_same_run, metrics, weights
from harness.tasks import own_task, readme_block

# Rows of 0 to 11 tokens, padded to the longest of their batch. The score depends on their order.
TOKENS = """
from support.data import PerSample
def rows(count):
    generator = torch.Generator().manual_seed(count)
    return [torch.randint(1, 9, (i * i % 13,), generator=generator) for i in range(count)]
def collate(samples):
    return F.pad(nn.utils.rnn.pad_sequence(samples, batch_first=True), (0, 1))
def load_data(args):
    return Data(rows(607), rows(101), collate)
def build_model(args, facts):
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 3))
def losses(model, batch):
    each = F.cross_entropy(model(batch).transpose(1, 2), batch % 3, reduction="none")
    return (each * (batch > 0)).sum(1), (batch > 0).sum(1)
def totals(model, batch):
    sums, counts = losses(model, batch)
    tokens = [row[row > 0] for row in batch]
    return {"sums": PerSample(sums), "rows": PerSample(tokens), "tokens": counts.sum()}
def scores(totals, count):
    assert [row.tolist() for row in totals["rows"]] == [row.tolist() for row in rows(101)] or (
        count < 101
    )
    return {
        "test_loss": totals["sums"].sum() / totals["tokens"],
        "test_weighted": totals["sums"] @ torch.linspace(0, 1, count) / count,
    }
"""
ONE_STEP = """
def load_data(args):
    return Data(rows(24), rows(101), collate)
"""
AS_THE_README_HAS_THEM = """
def collate(samples, pad=collate):
    tokens = pad(samples)
    return tokens, (tokens % 3).where(tokens > 0, -100)
"""
LAYOUTS = {
    LESSON_2: [2, "--batch_size", 8, "--world_size", 3],
    LESSON_3: [2, "--batch_size", 8],
    LESSON_4: [2, "--global_batch_size", 24, "--batch_size", 5],
    LESSON_5: [2, "--global_batch_size", 24, "--accumulate", 3],
}


def test_lesson_1_takes_the_mean_over_tokens(launch, tmp_path, monkeypatch):
    folder = own_task(tmp_path, TOKENS, ONE_STEP)
    launch.python(folder / LESSON_1.name, 1, "--batch_size", 24, "--out", "out").succeeds()

    unused = types.SimpleNamespace(Data=None, PerSample=None)
    monkeypatch.setitem(sys.modules, "support.data", unused)
    task = runpy.run_path(folder / "task.py")
    torch.manual_seed(0)
    model = task["build_model"](None, {})
    tokens = torch.cat(task["rows"](24))
    loss = F.cross_entropy(model(tokens), tokens % 3)
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(weights(tmp_path / "out"), model.state_dict())
    assert metrics(tmp_path / "out")[0]["train_loss"] == pytest.approx(loss.item())


@pytest.mark.parametrize("lesson", LAYOUTS, ids=lambda path: path.stem)
@pytest.mark.ci_cases("multigpu_torchrun", "multinode_tuned")
def test_it_equals_lesson_1_and_resumes_exactly(lesson, launch, tmp_path):
    folder = own_task(tmp_path, TOKENS)
    launch.python(folder / LESSON_1.name, 2, "--batch_size", 24, "--out", "one").succeeds()
    words = [folder / lesson.name, *LAYOUTS[lesson], "--out"]
    if lesson == LESSON_2:
        launch.python(*words, "out").succeeds()
    else:
        launch.torchrun(3, *words, "out", fault={"do": ["SIGKILL"], "step": 30}).fails()
        launch.torchrun(3, *words, "out").succeeds()
        launch.torchrun(3, *words, "unbroken").succeeds()
        assert_same_run(tmp_path / "out", tmp_path / "unbroken")
    assert_close(tmp_path / "out", tmp_path / "one", 1e-4)
    for name in ("train_loss", "test_loss", "test_weighted"):
        ours, theirs = ([row[name] for row in metrics(tmp_path / out)] for out in ("out", "one"))
        assert ours == pytest.approx(theirs, abs=1e-4)


def test_the_readmes_lines_on_simulated_devices(launch, tmp_path):
    block = readme_block("from support.data import PerSample")
    folder = own_task(tmp_path, TOKENS, AS_THE_README_HAS_THEM, block)
    launch.python(folder / LESSON_1.name, 1, "--batch_size", 48, "--out", "one").succeeds()
    words = [folder / LESSON_5.name, 1, "--batch_size", 12, "--accumulate", 2, "--out", "out"]
    launch.torchrun(2, *words, simulated={"devices": 2}).succeeds()
    assert_close(tmp_path / "out", tmp_path / "one", 1e-4)
    medians = [metrics(tmp_path / out)[0]["test_median_loss"] for out in ("out", "one")]
    assert medians[0] == pytest.approx(medians[1], abs=1e-4)
