"""Numbers, dates and labels mean the same however they are spelled, and the model learns them."""

import csv
import json
import random
from argparse import Namespace
from datetime import date, timedelta

import pytest

from features import load_splits
from harness.jobs import HYBRID, SERIES
from harness.results import metrics
from harness.tables import DEFAULTS, load
from support.runtime import UsageError

PREDICT = HYBRID.with_name("predict.py")


def ledger(amount=str, day=date.isoformat, delimiter=",", end=""):
    chance, lines = random.Random(0), [["amount", "day", "label"]]
    for _ in range(80):
        value, when = (
            chance.randint(-300_000, 300_000) / 100,
            date(2024, 1, 1) + timedelta(chance.randrange(700)),
        )
        lines.append([f'"{amount(value)}"', f'"{day(when)}"', chance.choice("ab")])
    return "".join(delimiter.join(line) + end + "\n" for line in lines)


def features(tmp_path, content, **flags):
    return load(tmp_path, content, **flags)[0][0].bags.ids.tolist()


def european(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


SPELLINGS = {
    "two decimals": dict(amount="{:.2f}".format),
    "thousands": dict(amount="{:,.2f}".format),
    "decimal comma": dict(amount=lambda value: f"{value:.2f}".replace(".", ","), delimiter=";"),
    "european": dict(amount=european, delimiter=";"),
    "spaces": dict(amount=lambda value: european(value).replace(".", "\u202f"), delimiter="\t"),
    "currency": dict(amount="{} EUR".format),
    "accounting": dict(amount=lambda value: f"(${-value:,.2f})" if value < 0 else f"${value:,.2f}"),
    "true minus": dict(amount=lambda value: str(value).replace("-", "\u2212")),
    "scientific": dict(amount="{:.6E}".format),
    "midnight": dict(day="{}T00:00:00Z".format),
    "trailing separator": dict(end=","),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_give_the_same_features(spelling, tmp_path):
    assert features(tmp_path, ledger(**SPELLINGS[spelling])) == features(tmp_path, ledger())


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%b %d, %Y", "%Y/%m/%d"])
def test_other_dates_need_their_form(form, tmp_path):
    content = ledger(day=lambda day: day.strftime(form))
    with pytest.raises(UsageError, match="'day'.*--date_format"):
        load(tmp_path, content)
    assert features(tmp_path, content, date_format=[form]) == features(tmp_path, ledger())


def test_an_ambiguous_number_needs_its_mark(tmp_path):
    content = "x;label\n" + "".join(f"{n + 1},250;{'ab'[n % 2]}\n" for n in range(20))
    with pytest.raises(UsageError, match="--decimal"):
        load(tmp_path, content)
    assert load(tmp_path, content, decimal=",")[1]["columns"]["x"]["edges"][-1] < 21
    assert load(tmp_path, content, decimal=".")[1]["columns"]["x"]["edges"][0] > 1000


def test_signs_missing_cells_and_lone_words(tmp_path, capsys):
    cells = ["-500 EUR", "500 EUR", "", "?", "0 EUR", *(f"{n} EUR" for n in range(40))]
    content = "x,code,label\n" + "".join(
        f"{cell},ref{n}x,{'ab'[n % 2]}\n" for n, cell in enumerate(cells)
    )
    bags = load(tmp_path, content, columns=["x"])[0][0].bags
    minus, plus, empty, unknown, zero = (
        bags.read(*bags.starts[n : n + 2]).tolist() for n in range(5)
    )
    assert minus != plus and empty == unknown and not set(empty) & set(zero)
    assert "left out: code" in capsys.readouterr().out
    assert load(tmp_path, content)[1]["columns"]["code"] == "text"
    assert "code: text" in (said := capsys.readouterr().out) and "x: number (" in said
    assert load(tmp_path, content, kinds=["X=category"])[1]["columns"]["x"] == "category"
    with pytest.raises(UsageError, match="--kinds names 'y'"):
        load(tmp_path, content, kinds=["y=number"])


def with_labels(tmp_path, trained, held_out):
    for name, labels in (("train", trained), ("test", held_out)):
        (tmp_path / name).write_text("x,label\n" + "".join(f"red,{label}\n" for label in labels))
    flags = dict(data=tmp_path / "train", test_data=tmp_path / "test", table_rows=4096, seed=0)
    (_, test), facts = load_splits(Namespace(**DEFAULTS | flags))
    return facts["classes"], test.labels.tolist()


def test_labels_spelled_otherwise(tmp_path, capsys):
    assert with_labels(tmp_path, ["0", "1.0", "1"], ["1.00", "0.0"]) == (["0", "1"], [1, 0])
    assert with_labels(tmp_path, ["False", "True"], ["TRUE", "false"])[1] == [1, 0]
    with pytest.raises(UsageError, match=r"'yes\.', 'no\.', against 'no', 'yes'"):
        with_labels(tmp_path, ["yes", "no"], ["yes.", "no."])
    with_labels(tmp_path, ["yes", "no"], ["yes", "maybe", "maybe"])
    assert "2 of 3 held-out rows count as wrong" in capsys.readouterr().err


def test_headers_that_are_padded_or_absent(tmp_path, capsys):
    assert load(tmp_path, "label,text,,\n" + "yes,fine day,indeed,\nno,bad day,,\n" * 5)[1][
        "classes"
    ] == [
        "no",
        "yes",
    ]
    assert "5 rows have cells after column 2" in capsys.readouterr().err
    bare = "".join(f"{n % 7},red,{'ab'[n % 2]}\n" for n in range(3, 43))
    for label in ("3", None):
        with pytest.raises(UsageError, match="--no_header"):
            load(tmp_path, bare, label=label)
    with pytest.raises(UsageError, match="line 1.*title"):
        load(tmp_path, "Survey,of,2024\n" + bare, label="3", no_header=True)


@pytest.mark.quick
def test_measurements_and_dates_are_learned_and_each_node_reads_once(launch, tmp_path):
    chance, labels = random.Random(0), ["=1+1", 'a,\n"b"']
    with open(tmp_path / "t.csv", "w", newline="") as file:
        (writer := csv.writer(file)).writerow(["a", "b", "day", "label"])
        for _ in range(1000):
            a, b, day = (
                chance.gauss(0, 1),
                chance.gauss(50, 10),
                date(2020, 1, 1) + timedelta(chance.randrange(2000)),
            )
            writer.writerow([a, b, day, labels[a + (b - 50) / 10 + 3 * (day.weekday() > 4) > 1]])
    watch = (
        "import os, sys; sys.addaudithook(lambda event, a: event == 'open' and str(a[0]) == "
        "'t.csv' "
    )
    watch += "and os.write(1, f'read by {os.environ[\"RANK\"]}\\n'.encode()))"
    job = launch.torchrun(
        3, HYBRID, "--data", "t.csv", "--out", "out", patch={"code": watch}
    ).succeeds()
    assert (
        set(job.wait_for(r"read by (\d)")) == {"0"}
        and metrics(tmp_path / "out")[-1]["test_accuracy"] > 0.88
    )
    assert len(json.loads((tmp_path / "out/run.json").read_text())["columns"]["a"]["edges"]) == 17

    plain, full, sheet = (
        launch.python(PREDICT, "out", "t.csv", *flags).succeeds().stdout.splitlines()
        for flags in ([], ["--probabilities"], ["--csv"])
    )
    assert len(plain) == 1000 and set(plain) == {"=1+1", 'a, "b"'}
    assert [
        max(row, key=row.get) for row in (json.loads(line)["probabilities"] for line in full)
    ] == plain
    assert [row[1] for row in csv.reader(sheet)] == [label.replace("=", "'=") for label in plain]


def test_a_category_counts_beside_numbers_in_a_small_table(launch, tmp_path):
    chance, lines = random.Random(0), ["a,b,c,d,e,kind,label"]
    for _ in range(400):
        numbers, kind = [chance.gauss(0, 1) for _ in range(5)], chance.choice("xy")
        lines.append(",".join(map(str, [*numbers, kind, numbers[0] + 4 * (kind == "x") > 2])))
    (tmp_path / "t.csv").write_text("\n".join(lines))
    launch.torchrun(3, HYBRID, "--data", "t.csv", "--out", "out").succeeds()
    assert metrics(tmp_path / "out")[-1]["test_accuracy"] > 0.9


def test_an_image_is_one_line_whatever_its_class_is_called(launch, small, tmp_path):
    launch.python(
        SERIES / "single_gpu.py", 1, "--data", small, "--model", "mlp", "--out", "out"
    ).succeeds()
    run = json.loads((path := tmp_path / "out/run.json").read_text())
    path.write_text(json.dumps(run | {"classes": [f"=1+\n{n}" for n in range(10)]}))
    words = [SERIES / "predict.py", "out", SERIES / "sample_data/images"]
    assert launch.python(*words).succeeds().stdout.count("\n") == 3
    rows = list(csv.reader(launch.python(*words, "--csv").succeeds().stdout.splitlines()))
    assert [row[1][:4] for row in rows] == ["'=1+"] * 3
