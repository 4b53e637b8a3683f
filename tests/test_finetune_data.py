"""llm_finetune reads files as people save them, with every value as it is written."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import os
import zipfile

import pytest

from harness.finetuning import (
    chats,
    learned,
    refusal,
    run_many,
    succeeded,
    trained_sequences,
    turn,
    write_rows,
    write_tokenizer,
)

PAIR = [turn("user", "Q"), turn("assistant", "A")]
ALPACA = {"instruction": "Q", "input": "more", "output": "A"}
LINE = json.dumps(ALPACA).encode()


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def with_replies(*replies):
    """The first row has a list of parts, which must not change how the others are read."""
    question = turn("user", [{"type": "text", "text": "Q"}])
    return lines(*({"messages": [question, turn("assistant", reply)]} for reply in replies))


def zipped(**files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


# Each file's content, the replies that it teaches, and something else that --show prints.
READ = {
    "messages.jsonl": (lines({"messages": PAIR, "id": 7}), ["A"], "without the columns id"),
    "sharegpt.jsonl": (
        lines({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}),
        ["A"],
        "<s><|turn|>user\nQ<|end|>",
    ),
    "alpaca.jsonl": (LINE, ["A"], "Q\n\nmore<|end|>"),
    "history.jsonl": (lines(ALPACA | {"history": [["P", "B"]]}), ["B", "A"], "user\nP<|end|>"),
    "dolly.jsonl": (
        lines({"instruction": "Q", "context": "", "response": "A", "category": "x"}),
        ["A"],
        "without the columns category",
    ),
    "lists.jsonl": (
        lines({"prompt": [PAIR[0], turn("assistant", "B"), PAIR[0]], "completion": PAIR[1:]}),
        ["A"],
        "B<|end|>",
    ),
    "bare.jsonl": (lines(PAIR, PAIR), ["A", "A"], "2 rows"),
    "gemini.jsonl": (lines({"messages": [PAIR[0], turn("model", "A")]}), ["A"], "assistant\n"),
    "array.json": (json.dumps([ALPACA] * 2, indent=2), ["A", "A"], "2 rows"),
    "wrapped.json": (json.dumps({"version": 2, "data": [ALPACA] * 2}), ["A", "A"], "2 rows"),
    "windows.jsonl": (b"\xef\xbb\xbf" + LINE + b"\r\n\r\n" + LINE, ["A", "A"], "2 rows"),
    "values.jsonl": (
        "".join(
            f'{{"instruction": "Q", "output": {value}}}\n'
            for value in ('"2026-03-05"', "2", "2.50", "1e3", "12345678901234567890", "true")
        ),
        ["2026-03-05", "2", "2.50", "1e3", "12345678901234567890", "true"],
        "",
    ),
    "parts.jsonl": (with_replies('"Hi"', "[]", "null", "42"), ['"Hi"', "[]", "null", "42"], ""),
    "formats.jsonl": (lines(ALPACA, {"messages": PAIR}), ["A", "A"], "Alpaca and as messages"),
    "lines.jsonl.gz": (gzip.compress(LINE), ["A"], ""),
    "lines.jsonl.bz2": (bz2.compress(LINE), ["A"], ""),
    "LINES.JSONL.XZ": (lzma.compress(LINE), ["A"], ""),
    "lines.jsonl.zip": (zipped(one=LINE), ["A"], ""),
    "long.csv": ("instruction,output,notes\nQ,A," + "x" * 200_000, ["A"], "the columns notes"),
    "turns.csv": ('messages\n"' + json.dumps(PAIR).replace('"', '""') + '"\n', ["A"], ""),
}
# Each gives the replies "007" and "None", after the prompts "Q, R; S" and "T".
TABLES = {
    "clean.csv": 'instruction,output\n"Q, R; S",007\nT,None\n',
    "excel.csv": '\ufeffinstruction,output,,\r\n"Q, R; S",007,,\r\n,,,\r\nT,None,,\r\n',
    "semicolons.csv": 'instruction;output\n"Q, R; S";007\nT;None\n',
    "hint.csv": 'sep=;\ninstruction;output\n"Q, R; S";007\nT;None\n',
    "tabs.csv": "instruction\toutput\nQ, R; S\t007\nT\tNone\n",
    "bars.csv": "instruction|output\nQ, R; S|007\nT|None\n",
    "header.csv": ' INSTRUCTION ,Output\n"Q, R; S",007\nT,None\n',
    "spaced.csv": 'instruction, output\n"Q, R; S", 007\nT, None\n',
    "title.csv": 'Our answers,\n\ninstruction,output\n"Q, R; S",007\n\nT,None\n',
    "index.csv": ',instruction,output\n0,"Q, R; S",007\n1,T,None\n',
    "joined.csv": 'instruction,output\n"Q, R; S",007\ninstruction,output\nT,None\n',
}
REFUSED = {
    "other.jsonl": (lines({"question": "Q", "answer": "A"}), "['question', 'answer']"),
    "role.jsonl": (lines({"messages": [PAIR[0], turn("bot", "A")]}), "row 1 of role.jsonl"),
    "null.jsonl": (lines({"instruction": "Q", "output": None}), "output should be text"),
    "picture.jsonl": (with_replies([{"type": "image"}]), "content should be text"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "the key 'text' twice"),
    "half.jsonl": ('{"text": "a\\ud83d"}', "half of a character"),
    "broken.jsonl": ('{"text": "a"}\n{"text": \n', "cannot read row 2 of broken.jsonl"),
    "cut.json": (json.dumps([ALPACA] * 2)[:-1], "cannot read row 3 of cut.json"),
    "cut.jsonl.gz": (gzip.compress(LINE)[:-9], "cannot read row 1 of cut.jsonl.gz"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, "cannot read row 1 of deep.jsonl"),
    "two.json": (json.dumps({"train": [ALPACA], "test": [ALPACA]}), "'test' is a second list"),
    "two.jsonl.zip": (zipped(one=LINE, two=LINE), "holds 2 files"),
    "empty.jsonl": ("", "empty.jsonl: it has no rows"),
    "latin.csv": ("text\ncafé\n".encode("latin-1"), "Save it as UTF-8"),
    "comma.csv": ("instruction,output\nQ,A, B\nQ,A\n", "line 2 has 3 cells"),
    "no rows.csv": ("instruction,output\n", "no rows"),
    "short.csv": ("instruction,output\nQ,A\nQ\n", "row 2 of short.csv"),
    "same.csv": ("instruction,output,output\nQ,A,B\n", "two columns are named 'output'"),
    "alike.csv": ("Instruction,Output,OUTPUT\nQ,A,B\n", "columns ['Output', 'OUTPUT']"),
    "quote.tsv": ('instruction\toutput\n"Q\tA\nQ\tA\nQ\tsay "A"\n', "row 1 of quote.tsv"),
    "not.parquet": ("Not Parquet", "cannot read row 1 of not.parquet"),
    "huge.jsonl": (
        lines({"text": "a"}, {"text": "a" * 8_000_001}),
        "row 2 of huge.jsonl: it has more than 8,000,000 characters",
    ),
    "huge.txt": ("a\n" + "a" * 8_000_001, "row 2 of huge.txt: it has more than 8,000,000"),
    "endless.jsonl": (
        lines({"messages": PAIR * 1001}),
        "row 1 of endless.jsonl: it has more than 2,000 turns",
    ),
}


def write_parquet_files(home):
    import datasets
    import pyarrow.parquet

    tables = {
        "turns": [{"messages": [PAIR[0], turn("assistant", "B", weight=0), *PAIR]}],
        "days": [{"instruction": "Q", "output": datetime.date(2026, 3, 5)}],
    }
    for name, rows in tables.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), home / f"{name}.parquet")
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    free_form = datasets.Dataset.from_list([{"messages": PAIR}], features=features)
    free_form.to_parquet(home / "free.parquet")
    with pyarrow.output_stream(home / "lines.jsonl.zst", compression="zstd") as file:
        file.write(LINE)


@pytest.fixture(scope="module")
def shown(launch_once):
    """What --show prints for each case, from one launch."""
    home = launch_once.directory
    files = {name: case[0] for name, case in (READ | REFUSED).items()} | TABLES
    files["strings.jsonl"] = lines({"prompt": "2+2=", "completion": "4</s>"})
    files["lines.txt"] = "<s>Plain, text\n\n007\n"
    files["long.jsonl"] = lines({"instruction": "Q", "output": "word " * 400_000})
    runs = {name: ["--data", name] for name in files}
    for name in ("many [1]/a.jsonl", "many [1]/deep/b.json", "splits/train.jsonl"):
        files[name] = LINE
    files["splits/test.jsonl"] = lines(ALPACA | {"output": "Held out"})
    for name in ("README.md", "README.txt", "LICENSE.txt", "license-mit/LICENSE"):
        files[f"many [1]/{name}"] = "Not data."
    for name, content in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(content.encode() if isinstance(content, str) else content)
    (home / "link.jsonl").symlink_to("splits/test.jsonl")
    write_parquet_files(home)
    runs |= {
        "columns": ["--data", "other.jsonl", "--columns", "instruction=Question", "output=answer"],
        "directory": ["--data", "many [1]"],
        "parquet": ["--data", "days.parquet", "free.parquet", "turns.parquet", "lines.jsonl.zst"],
        "pattern": ["--data", "splits/*.jsonl", "--test_data", "link.jsonl"],
        "held out": ["--data", "splits", "--test_data", "splits/test.jsonl"],
        "both splits": ["--data", "splits"],
        "all held out": ["--data", "link.jsonl", "--test_data", "splits/test.jsonl"],
        "missing": ["--data", "missing.jsonl"],
    }
    common = ["--model", write_tokenizer(home / "tokenizer"), "--show", 9]
    return run_many(launch_once, 1, {name: [*common, *words] for name, words in runs.items()})


def replies(log):
    return [text.removesuffix("<|end|>") for text in learned(log)]


def test_each_format_is_read_as_it_is_written(shown):
    for name, (_, expected, words) in READ.items():
        assert replies(shown[name]) == expected and words in shown[name], shown[name]
    assert learned(shown["strings.jsonl"]) == ["4</s>"] and "\n<s>2+2=⟦" in shown["strings.jsonl"]
    assert learned(shown["lines.txt"]) == ["Plain, text</s>", "007</s>"]
    assert replies(shown["columns"]) == ["A"] and "user\nQ<|end|>" in shown["columns"]
    assert replies(shown["parquet"]) == ["2026-03-05", "A", "A", "A"]
    assert replies(shown["long.jsonl"])[0].startswith("word word ")


def test_a_table_gives_the_clean_ones_rows_however_it_was_saved(shown):
    for name in TABLES:
        assert replies(shown[name]) == ["007", "None"], shown[name]
        assert "user\nQ, R; S<|end|>" in shown[name] and "user\nT<|end|>" in shown[name], name


def test_a_bad_file_is_refused_with_its_row(shown):
    for name, (_, words) in REFUSED.items():
        assert words in refusal(shown[name])
    assert "no data at missing.jsonl" in refusal(shown["missing"])


def test_held_out_files_and_notes_are_not_trained_on(shown):
    assert replies(shown["directory"]) == ["A", "A"]
    assert replies(shown["pattern"]) == replies(shown["held out"]) == ["A"]
    assert "looks like held-out data" in refusal(shown["both splits"])
    assert "nothing is left to train on" in refusal(shown["all held out"])


def test_a_late_column_a_changed_file_and_no_copy(launch, tmp_path):
    early = [{"instruction": "Q", "output": "A", "notes": "x" * 100_000}] * 110
    data = write_rows(tmp_path / "late.jsonl", [*early, ALPACA | {"system": "Secret one"}])
    words = ["--data", data, "--test_data", write_rows(tmp_path / "test.jsonl", chats(1))]
    words += ["--steps", 1]
    assert "111 examples" in succeeded(run_many(launch, 1, {"first": words})["first"])
    before = data.stat()
    data.write_text(data.read_text().replace("Secret one", "Secret two"))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    logs = run_many(launch, 1, {"first": words, "second": words})

    assert "checksum of the data" in refusal(logs["first"])
    from transformers import AutoTokenizer

    tokens, _ = trained_sequences(tmp_path / "second")[-1]
    assert "Secret two" in AutoTokenizer.from_pretrained(tmp_path / "second/model").decode(tokens)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"Secret" in path.read_bytes()] == [data]
    assert not [path for path in files if "cache" in path.relative_to(tmp_path).parts]
