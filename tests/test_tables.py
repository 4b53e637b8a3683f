"""Tables as people save them read the same as a clean one, or are refused with the cause."""

import csv
import gzip
import io
import random
import subprocess
import sys

import pytest

from bags import cell_features
from harness.jobs import HYBRID
from harness.tables import load, read
from kinds import column_kind
from support.runtime import UsageError

PIECES = [
    "café",
    "a,b",
    "x;y",
    'say "hi"',
    '"',
    "two\nlines",
    "tab\there",
    "€5",
    "a|b",
    "it's",
    "plain",
    "words",
]


@pytest.mark.parametrize("seed", range(300))
def test_any_dialect_reads_back(seed, tmp_path):
    chance = random.Random(seed)
    names = chance.sample(["text", "other words", "extra"], chance.randint(1, 3))
    names.insert(chance.randint(0, len(names)), "label")

    def cell(name):
        return (
            chance.choice("ab")
            if name == "label"
            else " ".join(chance.choices(PIECES, k=chance.randint(0, 3)))
        )

    rows = [[cell(name) for name in names] for _ in range(chance.randint(2, 30))]
    text, delimiter = io.StringIO(), chance.choice(",;\t|")
    quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(
        text, delimiter=delimiter, quoting=quoting, lineterminator=chance.choice(["\n", "\r\n"])
    )
    padding = [""] * chance.choice([0, 0, 2])
    if chance.random() < 0.3:
        writer.writerows([["Tickets, by month", *[""] * chance.choice([0, len(names) - 1])], []])
    writer.writerow([chance.choice([name, name.upper(), f" {name} "]) for name in names] + padding)
    for row in rows:
        writer.writerow(
            [
                chance.choice([value, f" {value} "]) if value in ("a", "b") else value
                for value in row
            ]
            + padding
        )
        if chance.random() < 0.1:
            writer.writerow(chance.choice([[], [""] * len(names)]))
    encoding = chance.choice([None, None, "utf-16", "cp1252"])
    saved = text.getvalue().encode(encoding or chance.choice(["utf-8", "utf-8-sig"]))

    table = read(
        tmp_path, gzip.compress(saved) if chance.random() < 0.2 else saved, encoding=encoding
    )
    assert table.names == names
    assert [table.column(name) for name in names] == [
        list(column) for column in zip(*rows, strict=True)
    ]


def test_stray_quotes_in_a_tsv_merge_no_rows(tmp_path):
    cells = ['"opens only', 'a 5" nail', '"quoted" start', "plain"]
    assert (
        read(tmp_path, "text\tlabel\n" + "".join(f"{cell}\ta\n" for cell in cells)).column("text")
        == cells
    )
    ambiguous = 'text\tlabel\n"opens\ta\ncloses"\tb\n'
    with pytest.raises(UsageError, match="line 2.*--quotes none"):
        read(tmp_path, ambiguous)
    assert read(tmp_path, ambiguous, quotes="none").column("label") == ["a", "b"]


def test_long_cells_hints_and_an_unnamed_index(tmp_path):
    assert len(read(tmp_path, f"text,label\n{'x' * 500_000},a\n").column("text")[0]) == 500_000
    assert read(tmp_path, "sep=;\ntext;label\n1,5;a\n").column("text") == ["1,5"]
    assert read(tmp_path, ",text,label\n0,hi,a\n").feature_names(None, "label") == ["text"]


def test_choosing_columns_and_a_split_of_sorted_rows(tmp_path):
    content = "".join(f"{'ab'[n // 50]},id{n},some words {n % 3},red\n" for n in range(100))
    (train, test), facts = load(tmp_path, content, no_header=True, label="1", columns=["3,4"])
    assert facts["columns"] == {"3": "text", "4": "category"} and set(test.labels.tolist()) == {
        0,
        1,
    }
    assert sorted(train.rows.tolist() + test.rows.tolist()) == list(range(100))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("text,label\n", "no rows"),
        ("text,topic\nhi,a\n", "--label. Its columns are: text, topic"),
        ("Report\ntext;topic\nhi;a\nho;b\n", "Its columns are: text, topic"),
        ("text,label,class\nhi,a,b\n", "both label and class"),
        ("text,text,label\nhi,ho,a\nhi,ho,b\n", "2 columns called 'text'"),
        ("text,label\nhi,a\nho\n", "line 3: 1 cells"),
        ("text,label\nhi,a\nho, \n", r"line 3: the label \(label\) is empty"),
        ('text,label\n"hi,a\nho,b\n', "line 2: a quote is not closed"),
        ('text,label\n"hi,a\n"ho",b\n', "line 2: a quote is not closed"),
        ("text,label\nhi,a\ntext,label\nho,b\n", "line 3: the header is repeated"),
        ("text,label\nhi,a\nho,a\n", "only one class"),
        ("text,label\n" + "".join(f"hi,{n}\n" for n in range(50)), "looks like an id"),
        ("text,label\n" + "".join(f"hi,{n // 3}\n" for n in range(30_003)), "limit of 10,000"),
        (f"text,label\nhi,a\n{'x' * 1_000_001},b\n", "line 3: a cell is over the limit"),
        ("text,label\ncafé,a\n".encode() + b"caf\xe9,b\n", "--encoding"),
        (gzip.compress(b"text,label\nhi,a\n", mtime=0)[:-9], "truncated"),
        (b"PK\x03\x04...", "Export it"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_tables_that_cannot_be_used(content, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        load(tmp_path, content)


def test_features_are_tied_to_their_column_and_the_same_in_every_process():
    ours = cell_features("title", "text", "Naïve words").tolist()
    assert not set(ours) & set(cell_features("body", "text", "Naïve words"))
    assert (column_kind(["red", "blue"]), column_kind(["你好世界你好世界"])) == ("category", "text")
    code = (
        "from bags import cell_features; print(cell_features('title', 'text', 'Naïve "
        "words').tolist())"
    )
    other = subprocess.run(
        [sys.executable, "-c", code], cwd=HYBRID.parent, capture_output=True, text=True, timeout=120
    )
    assert other.stdout.strip() == str(ours)


@pytest.mark.parametrize("kind", ["text", "category"])
def test_features_do_not_depend_on_the_keyboard(kind):
    assert cell_features("c", kind, "Ｐａｒｉｓ  isn’t “it”") == cell_features(
        "c", kind, 'paris isn\'t "it"'
    )
