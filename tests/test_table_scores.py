"""ddp_rpc says what guessing scores, gives AUC for two classes, and warns of an id."""

import math
import random

import pytest
import torch

from harness.jobs import ALL_TO_ALL, HYBRID
from harness.results import metrics
from harness.tables import in_one_process, load
from scores import area_under_curve


def by_pairs(margins, labels):
    differences = margins[labels == 1].unsqueeze(1) - margins[labels == 0]
    return ((differences.sign() + 1) / 2).mean().item()


def test_auc_counts_pairs_with_ties_as_half():
    generator = torch.Generator().manual_seed(0)
    margins = torch.randint(9, (300,), generator=generator).float()
    labels = torch.randint(2, (300,), generator=generator)
    assert area_under_curve(margins, labels) == pytest.approx(by_pairs(margins, labels))
    assert math.isnan(area_under_curve(margins, labels * 0))


def table(name, cell):
    chance = random.Random(0)
    rows = [(cell(n, chance), chance.randrange(9), chance.random()) for n in range(400)]
    lines = [
        f"{first},{size},{'yes' if size + 9 * luck > 12 else 'no'}\n" for first, size, luck in rows
    ]
    return f"{name},size,label\n" + "".join(lines)


COLUMNS = {
    "a counter": ("PassengerId", lambda n, _: 5000 + n, True),
    "a code": ("ticket", lambda _, chance: f"T-{chance.getrandbits(40):x}7", True),
    "by its name": ("order_id", lambda _, chance: chance.getrandbits(40), True),
    "an id that repeats": ("user_id", lambda n, _: n % 40, False),
    "a measurement": ("weight", lambda _, chance: chance.random(), False),
    "an amount": ("income", lambda _, chance: chance.getrandbits(30), False),
    "text": ("remark", lambda n, _: f"this is row {n}", False),
}


@pytest.mark.parametrize("column", COLUMNS)
def test_an_id_gets_a_note_if_it_is_used(column, tmp_path, capsys):
    name, cell, is_id = COLUMNS[column]
    load(tmp_path, table(name, cell))
    assert (f"{name.lower()!r} looks like an id" in capsys.readouterr().out) == is_id
    load(tmp_path, table(name, cell), columns=["size"])
    assert "looks like an id" not in capsys.readouterr().out


@pytest.mark.parametrize("script", [HYBRID, ALL_TO_ALL], ids=lambda path: path.stem)
@pytest.mark.ci_cases("main")
def test_guessing_and_auc_cover_all_held_out_rows(script, launch, tmp_path):
    (_, test), _ = load(tmp_path, table(*COLUMNS["a measurement"][:2]))
    words = ["--data", tmp_path / "table", "--table_rows", 4096, "--optimizer", "sgd"]
    job = launch.torchrun(3, script, *words, "--dropout", 0, "--out", "out").succeeds()
    assert f"class, 'no', scores {(test.labels == 0).double().mean():.2%}" in job.stdout
    ids, offsets, labels = test.batch(torch.arange(len(test)))
    logits = in_one_process(tmp_path / "out")(ids, offsets)
    expected = by_pairs(logits[:, 1] - logits[:, 0], labels)
    assert metrics(tmp_path / "out")[-1]["test_auc"] == pytest.approx(expected, abs=2e-3)
