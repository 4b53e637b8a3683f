"""How any Dataset is shuffled, loaded and recognised again."""

import os
import random
from argparse import Namespace
from collections import UserDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from ddp_tutorial_series.support.data import Data, fingerprint, read_columns, to_device
from ddp_tutorial_series.support.saving import difference

pytestmark = pytest.mark.quick
CPU = torch.device("cpu")
ARGS = Namespace(workers=0, timeout=300)
VALUES = np.random.default_rng(0).normal(size=(500, 20))
PIXELS = np.random.default_rng(0).integers(5, 250, (500, 20, 20), dtype=np.uint8)


class Items:
    def __init__(self, item, length=500):
        self.item, self.length = item, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index)


def loaded(dataset, rows, workers=0, epoch=1):
    batches = Data(dataset, dataset).load(
        dataset, rows, CPU, Namespace(seed=0, workers=workers, timeout=300), epoch
    )
    return torch.cat([batch for batch, _ in batches])


def changed(before, after):
    return difference(fingerprint(Items(before), ARGS), fingerprint(Items(after), ARGS))


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), np.random.normal, random.random])
@pytest.mark.parametrize("first", [0, 37], ids=["always", "only late"])
def test_augmentation_depends_on_the_sample_and_the_epoch_alone(draw, first):
    dataset, order = Items(lambda index: draw() if index >= first else 0.0), torch.arange(60)
    before, whole = torch.get_rng_state(), loaded(dataset, [order])
    assert len(set(whole[first:].tolist())) == 60 - first and torch.get_rng_state().equal(before)
    assert loaded(dataset, order.split(7)).equal(whole) and loaded(
        dataset, order.split(5), 2
    ).equal(whole)
    assert not loaded(dataset, [order], epoch=2).equal(whole)


def test_a_dataset_without_randomness_is_neither_seeded_nor_read_twice():
    read = []
    random.seed(1)
    before = random.getstate()
    loaded(Items(lambda index: read.append(index) or index), torch.arange(60).split(7))
    assert read == list(range(60)) and random.getstate() == before


def test_a_subclass_of_tensor_dataset_keeps_its_transform():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    assert loaded(Doubled(torch.arange(5)), [torch.arange(5)]).tolist() == [0, 2, 4, 6, 8]


def test_weights_set_how_often_a_sample_is_drawn_and_repeats_are_augmented_anew():
    data = Data(
        Items(lambda index: index + random.random(), 4000), [0], weights=[0, 1, 3, 0] * 1000
    )
    table = data.shuffled_batches(100, 0, 1)
    drawn = loaded(data.train, table)
    assert (drawn.long() % 4).bincount(minlength=4).tolist() == pytest.approx(
        [0, 1000, 3000, 0], rel=0.1
    )
    assert len(drawn.unique()) == 4000 and data.shuffled_batches(100, 0, 1, start=300).equal(
        table[3:]
    )


def test_with_workers_the_dataset_is_first_touched_in_a_worker():
    touched = []
    data = Data(*[Items(lambda index: touched.append(index) or index)] * 2)
    args = Namespace(seed=0, workers=2, timeout=300)
    data.first_batch(4, 1, CPU, args)
    assert fingerprint(data.train, args)["parts"] and not touched


def test_a_dataset_may_decline_to_fetch_many():
    dataset = Items(lambda index: index)
    dataset.__getitems__ = None
    assert loaded(dataset, [torch.arange(3)]).tolist() == [0, 1, 2]


def test_any_nest_of_tensors_moves_to_the_device():
    route = namedtuple("route", "start to")(torch.zeros(1), torch.zeros(1))
    moved = to_device(UserDict(a=[route], b="text"), torch.device("meta"))
    assert type(moved) is UserDict and moved["a"][0].to.is_meta and moved["b"] == "text"


@pytest.mark.parametrize(("batch_size", "lengths"), [(1, {1}), (32, {31, 32})])
def test_the_trial_score_keeps_to_the_batch_size(batch_size, lengths):
    seen = set()
    task = SimpleNamespace(totals=lambda _, batch: seen.add(len(batch)) or {}, scores=lambda *_: {})
    args = Namespace(seed=0, workers=0, batch_size=batch_size)
    Data(range(200), range(200)).try_scoring(task, torch.nn.Identity(), CPU, args)
    assert seen == lengths


@pytest.mark.parametrize("above", ["", "\n\n", "sep=;\n", 'Labels, by text\n"June;;\n;\n'])
def test_columns_are_found_below_a_title(above, tmp_path):
    (path := tmp_path / "t.csv").write_text(f'{above}"Text"; Label\na, b;x\n\nc;y\n')
    assert read_columns(path, [["text"], ["label"]], None) == [("a, b", "x"), ("c", "y")]


def unseeded():
    return random.Random(os.urandom(8)).random()


SAME = {
    "rounding": (
        lambda i: (VALUES[i], i % 3),
        lambda i: (VALUES[i].astype(np.float32) * (1 + 1e-6), i % 3),
    ),
    "another decoder": (
        lambda i: Image.fromarray(PIXELS[i]),
        lambda i: Image.fromarray(PIXELS[i] + (PIXELS[i - 1] % 3) - 1),
    ),
    "seeded augmentation": (lambda i: (torch.tensor(VALUES[i]) + torch.randn(20), i % 3),) * 2,
    "unseeded augmentation": (lambda i: (VALUES[i] * unseeded(), i % 3),) * 2,
    "unseeded lengths": (lambda i: ([{"box": 1.0}] * int(9 * unseeded() ** 9), i % 3),) * 2,
    "NaN": (lambda i: torch.tensor([i, torch.nan]),) * 2,
}
OTHER = {
    "labels": (lambda i: (VALUES[i], i), lambda i: (VALUES[i], i + 1)),
    "labels under unseeded augmentation": (
        lambda i: [unseeded(), i % 3],
        lambda i: [unseeded(), i % 2],
    ),
    "inputs under augmentation": (
        lambda i: VALUES[i] + random.random(),
        lambda i: random.random() - VALUES[i],
    ),
    "targets, slightly": (lambda i: 1000 + VALUES[i, 0], lambda i: 1000.1 + VALUES[i, 0]),
    "a small column beside a large one": (
        lambda i: np.array([1e6 * i, i % 2]),
        lambda i: np.array([1e6 * i, 0]),
    ),
    "order": (lambda i: VALUES[i], lambda i: VALUES[-i]),
    "columns": (lambda i: VALUES[i], lambda i: VALUES[i, ::-1]),
    "pictures": (lambda i: Image.fromarray(PIXELS[i]), lambda i: Image.fromarray(PIXELS[i].T)),
    "flipped pictures": (lambda i: PIXELS[i, :16, :16], lambda i: PIXELS[i, :16, 15::-1]),
    "a small row beside a large one": (
        lambda i: VALUES[i].reshape(2, 10) * [[1e3], [1]],
        lambda i: VALUES[i].reshape(2, 10) * [[1e3], [0]],
    ),
    "a deep part": (lambda i: [[[[[{"y": i}]]]]], lambda i: [[[[[{"y": -i}]]]]]),
    "text": (lambda i: {"text": f"a {i}"}, lambda i: {"text": f"b {i}"}),
    "tokens": (lambda i: {"ids": [1] * (i % 4)}, lambda i: {"ids": [2] * (i % 4)}),
    "an object": (lambda i: SimpleNamespace(y=i), lambda i: SimpleNamespace(y=-i)),
    "a part more": (lambda i: (i,), lambda i: (i, i)),
}


@pytest.mark.parametrize("name", SAME)
def test_a_fingerprint_is_not_upset_by(name):
    assert changed(*SAME[name]) is None


@pytest.mark.parametrize("name", OTHER)
def test_a_fingerprint_notices_other(name):
    assert "differs" in changed(*OTHER[name])


def test_a_fingerprint_notices_another_length():
    assert difference(fingerprint([1] * 5, ARGS), fingerprint([1] * 6, ARGS)) == "5 samples; now 6"
