"""Text and JSON lines become the right tokens, once, or are refused with the line."""

import gzip
import json
import os
from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F

from harness.jobs import ALONE, FSDP
from harness.llamas import SENTENCES, in_transformers, write_examples
from harness.results import metrics
from llm_tutorial_series.support.language.layouts import Layout
from llm_tutorial_series.support.language.sequences import Sequences, shuffled_place
from llm_tutorial_series.support.language.token_files import tokenise
from llm_tutorial_series.support.language.tokenizing import Bytes
from llm_tutorial_series.support.runtime import UsageError


def tokens(tmp_path, content, name="data.jsonl"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tokenise(tmp_path / name, None, Bytes(), tmp_path / "cache")


@pytest.mark.parametrize("length", [1, 2, 7, 64, 1000])
def test_a_pass_visits_everything_once(length):
    orders = [[shuffled_place(n, length, 0, epoch) for n in range(length)] for epoch in range(2)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(length))
    assert length < 7 or orders[0] != orders[1]


def test_a_pass_over_text_predicts_each_token_once(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    file = tokens(tmp_path, bytes(range(33, 96)), "data.txt")
    args = Namespace(seq_len=8, global_batch_size=8, accumulate=1, seed=0)
    data = Sequences(file, range(64), Layout(1, 1, 1, 1, 1, 1), "cpu", args)
    for position in (0, 8):
        assert sorted(data.shuffled(position).pieces[0][1].flatten().tolist()) == [
            0,
            *range(33, 96),
        ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "pack"), [("a.txt", bytes), ("a.jsonl.gz", gzip.compress)])
def test_json_lines_however_they_were_saved(encoding, name, pack, tmp_path):
    content = '\r\n{"text": "é\\nb", "id": 1}\r\n\r\n{"text": "c\u2028"}'
    assert (
        bytes(tokens(tmp_path, pack(content.encode(encoding)), name).tokens().tolist()).decode()
        == "\0é\nb\0c\u2028\0"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "is empty"),
        ('{"text": "a"}\n\n{"text": "b"', "line 3: this is not a JSON object"),
        ('[{"text": "a"}]', "line 1: this is not a JSON object"),
        ('{"messages": []}', 'line 1: "text" is missing'),
        (
            '{"prompt": "a", "completion": "b"}\n{"prompt": "a", "completion": 1}',
            'line 2: "completion"',
        ),
        (
            '{"text": "a"}\n{"text": "a", "completion": "b"}',
            "line 2: the first line had no completion",
        ),
        ('{"text": "\\ud800"}', "line 1: it has an unpaired"),
        (b'{"text": "caf\xe9"}', "--encoding"),
    ],
)
def test_a_bad_line_is_named(content, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        tokens(tmp_path, content)
    assert not list(tmp_path.glob("cache/*.tokens"))


def test_the_cache_is_used_until_the_source_changes(tmp_path, capsys):
    first, times = tokens(tmp_path, "abc", "a.txt"), (tmp_path / "a.txt").stat()
    assert (
        tokens(tmp_path, "abc", "a.txt") == first
        and capsys.readouterr().out.count("Tokenising") == 1
    )
    (tmp_path / "a.txt").write_text("abd")
    os.utime(tmp_path / "a.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert tokenise(tmp_path / "a.txt", None, Bytes(), tmp_path / "cache").tokens().tolist() == [
        0,
        *b"abd",
    ]
    os.truncate(first.path, 4)
    assert tokens(tmp_path, "abc", "a.txt").tokens().tolist() == [0, *b"abc"]


@pytest.mark.parametrize("suffix", [".tokens", ".index", ".json"])
def test_a_cache_that_is_damaged_but_keeps_its_size_is_made_again(suffix, tmp_path, capsys):
    content = '{"prompt": "ab", "completion": "cd"}\n' * 50
    first = tokens(tmp_path, content)
    whole = (path := first.path.with_suffix(suffix)).read_bytes()
    path.write_bytes(whole[:8].ljust(len(whole), b"\0"))
    assert tokens(tmp_path, content) == first and path.read_bytes() == whole
    assert "is damaged, so it is made again" in capsys.readouterr().out


@pytest.mark.parametrize("rewritten", [b"other text\n", b"\xff\xfe\xfd"], ids=["text", "not text"])
@pytest.mark.parametrize("put_back", [False, True])
def test_text_that_is_rewritten_while_it_is_tokenised_is_refused(rewritten, put_back, tmp_path):
    text, path = b"some text\n" * 50_000, tmp_path / "a.txt"

    class Meddling(Bytes):
        calls = 0

        def encode(self, texts, as_start=False):
            self.calls += 1
            if self.calls == 2:
                path.write_bytes(rewritten * 200_000)
            if self.calls == 4 and put_back:
                path.write_bytes(text)
            return super().encode(texts, as_start)

    path.write_bytes(text)
    with pytest.raises(UsageError, match="changed while it was tokenised"):
        tokenise(path, None, Meddling(), tmp_path / "cache")
    assert tokens(tmp_path, text, "a.txt").tokens().tolist() == [0, *text]


def test_only_completions_count_and_cuts_are_told(llama_job, launch, tmp_path):
    path = write_examples(tmp_path / "test.jsonl", 20)
    job = launch.torchrun(3, FSDP, *llama_job(), "--test_data", path, "--out", "out").succeeds()
    (model, tokenizer), losses, cut = in_transformers(tmp_path / "out/model"), [], 0
    for record in map(json.loads, path.read_text().splitlines()):
        prompt = tokenizer.encode(record["prompt"]) or [0]
        whole = torch.tensor(prompt + tokenizer.encode(record["completion"]) + [0])
        ids, cut = whole[:33], cut + (len(whole) > 33)
        each = F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        losses += each[len(prompt) - 1 :].tolist()
    row = metrics(tmp_path / "out")[-1]
    assert (row["test_count"], row["test_loss"]) == (
        len(losses),
        pytest.approx(sum(losses) / len(losses), abs=1e-4),
    )
    assert cut and f"{cut} of the 20 examples" in job.stdout
    (tmp_path / "long.jsonl").write_text(json.dumps({"prompt": "word " * 99, "completion": "a"}))
    launch.python(ALONE, *llama_job(), "--test_data", "long.jsonl").refuses(
        "every prompt", "--seq_len"
    )


def test_ten_times_the_text_takes_the_same_memory(small_text, launch, tmp_path):
    peaks = []
    for times in (15, 150):
        (tmp_path / "t.txt").write_text("\n".join(SENTENCES * times))
        words = [
            "--data",
            "t.txt",
            "--test_data",
            small_text,
            "--steps",
            10,
            "--seq_len",
            16,
            "--out",
            times,
        ]
        launch.python(ALONE, *words).succeeds()
        peaks.append((row := metrics(tmp_path / str(times))[-1])["peak_memory_mb"])
        assert row["test_count"] == small_text.stat().st_size
    assert peaks[1] < peaks[0] + 10, "30 MB of text are 120 MB of tokens"
