"""rnn_rpc: the split model is the one-process model, and text is read as people save it."""

import json
import math
import re
import unicodedata
from argparse import Namespace

import pytest
import torch

from corpus import PADDING, load_corpus, split_words, windows
from harness.jobs import RNN
from harness.results import assert_close, assert_same_run, metrics, weights
from rnn import LanguageModel
from support.runtime import UsageError

TEXT = "".join(f"Le café {n % 7} est très bon, naïve Ελληνικά!\n" for n in range(40))


def corpus_of(path, **changes):
    settings = dict(
        test_data=None, encoding=None, tokenize="auto", vocab_size=10_000, seed=0, batch_size=4
    )
    return load_corpus(Namespace(**settings | changes, data=path))


def rebuilt(out):
    args = Namespace(**json.loads((out / "run.json").read_text())["settings"])
    corpus = load_corpus(Namespace(**vars(args) | {"data": out.parent / args.data}))
    torch.manual_seed(args.seed)
    return args, corpus, LanguageModel(len(corpus.vocabulary), args)


@pytest.mark.quick
def test_it_equals_one_process_with_clipping(small_text, launch, tmp_path):
    words = [
        "--epochs",
        1,
        "--bptt",
        5,
        "--dropout",
        0,
        "--optimizer",
        "sgd",
        "--lr",
        1,
        "--clip",
        0.25,
    ]
    launch.torchrun(
        2, RNN, "--data", small_text, *words, "--layers", 2, "--out", "out", cold=True
    ).succeeds()
    args, corpus, model = rebuilt(tmp_path / "out")
    optimizer, state, total, norms = torch.optim.SGD(model.parameters(), lr=1), None, 0, []
    for inputs, targets in windows(corpus.train, args.batch_size, args.bptt):
        optimizer.zero_grad()
        loss, state = model(inputs.long(), targets.long(), state)
        (loss / (targets != PADDING).sum()).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip))
        optimizer.step()
        total += loss.item()
    assert len(norms) >= 20 and max(norms) > args.clip
    assert_close(tmp_path / "out", model.state_dict(), 1e-5)
    assert metrics(tmp_path / "out")[0]["train_loss"] == pytest.approx(
        total / len(corpus.train), abs=1e-5
    )


@pytest.fixture(scope="module")
def words(small_text):
    return ["--data", small_text, "--hidden_size", 32, "--bptt", 5, "--out", "out"]


@pytest.fixture(scope="module")
def unbroken(launch_once, words):
    launch_once.torchrun(2, RNN, *words).succeeds()
    return launch_once.directory / "out"


@pytest.mark.parametrize("rank", [0, 1], ids=["trainer", "server"])
def test_killed_and_resumed_gives_the_same_bits(rank, unbroken, words, launch, tmp_path):
    launch.torchrun(2, RNN, *words, fault={"do": ["SIGKILL"], "rank": rank, "step": 30}).fails()
    assert (
        "Resuming from out/snapshot.pt: 1 epochs"
        in launch.torchrun(2, RNN, *words).succeeds().stdout
    )
    assert_same_run(tmp_path / "out", unbroken)


def test_evaluation_has_no_dropout_and_counts_every_token(unbroken):
    args, corpus, model = rebuilt(unbroken)
    model.eval().load_state_dict(weights(unbroken))
    for _ in range(2):
        state, total = None, 0
        for inputs, targets in windows(corpus.test, args.batch_size, args.bptt):
            loss, state = model(inputs.long(), targets.long(), state)
            total += loss.item()
        row = metrics(unbroken)[-1]
        assert row["test_count"] == len(corpus.test)
        assert row["test_perplexity"] == pytest.approx(math.exp(total / len(corpus.test)), 1e-6)


@pytest.mark.quick
def test_generate_continues_a_prompt(unbroken, launch):
    job = launch.python(
        RNN.with_name("generate.py"), unbroken, "--prompt", "the zzz", "--words", 30
    ).succeeds()
    vocabulary = json.loads((unbroken / "run.json").read_text())["vocabulary"]
    assert job.stdout.startswith("the zzz") and set() < set(job.stdout.split()[2:]) <= set(
        vocabulary[2:]
    )
    assert "not in the vocabulary: zzz" in job.output


def test_generate_writes_any_script_under_an_ascii_locale(unbroken, launch):
    words, env = [unbroken, "--prompt", "Ελλάδα"], {"PYTHONIOENCODING": "ascii"}
    job = launch.python(RNN.with_name("generate.py"), *words, env=env, cold=True).succeeds()
    assert job.stdout.startswith("Ελλάδα")


@pytest.mark.parametrize("streams", [1, 3, 7, 200])
def test_windows_make_every_token_a_target_once(streams):
    inputs, targets = (
        torch.cat(side).t().flatten()
        for side in zip(*windows(torch.arange(1, 101), streams, 6), strict=True)
    )
    assert targets[targets != PADDING].tolist() == list(range(1, 101)) and inputs[
        :100
    ].tolist() == list(range(100))


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \n\n\t\n").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
        TEXT.rstrip().encode(),
    ],
    ids=[
        "BOM",
        "CRLF",
        "CR",
        "blank lines",
        "decomposed",
        "no last newline",
    ],
)
def test_text_however_it_was_saved(saved, tmp_path):
    (tmp_path / "clean").write_bytes(TEXT.encode())
    (tmp_path / "saved").write_bytes(saved)
    corpus = corpus_of(tmp_path / "saved")
    assert corpus.facts == corpus_of(tmp_path / "clean").facts and "café" in corpus.vocabulary
    assert corpus.train.dtype == torch.int32


def test_words_in_any_script():
    line = "“Don't,” she re-said. हिन्दी भाषा। 你好。"
    assert split_words(line, "words") == [
        "“",
        "Don't",
        ",",
        "”",
        "she",
        "re-said",
        ".",
        "हिन्दी",
        "भाषा",
        "।",
        "你",
        "好",
        "。",
    ]


def test_text_that_is_already_split_is_left_alone_and_the_vocabulary_is_capped(tmp_path):
    (tmp_path / "text").write_text("the U.S. 's well @-@ known <unk> , the end .\n" * 30)
    assert {"U.S.", "'s", "@-@"} < set(corpus_of(tmp_path / "text").vocabulary)
    assert corpus_of(tmp_path / "text", vocab_size=3).vocabulary == ["<eos>", "<unk>", "the"]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"", "has 0 tokens"),
        (b"too short", "has 3 tokens"),
        (
            b"one\ncaf\xe9 " * 100,
            "at byte 7 (line 2). Name its encoding, such as --encoding cp1252",
        ),
        (("word " * 200).encode("utf-16-le"), "--encoding utf-16-le"),
    ],
    ids=["empty", "short", "not UTF-8", "no BOM"],
)
def test_text_that_cannot_be_used(saved, cause, launch, tmp_path):
    (tmp_path / "my text").write_bytes(saved)
    launch.torchrun(2, RNN, "--data", "my text").refuses("my text", cause)


def test_the_encoding_flag(tmp_path):
    (tmp_path / "text").write_bytes(b"un caf\xe9\n" * 100)
    assert "café" in corpus_of(tmp_path / "text", encoding="cp1252").vocabulary
    (tmp_path / "wide").write_text("un café\n" * 100, "utf-16")
    assert "café" in corpus_of(tmp_path / "wide", encoding="utf-16").vocabulary
    with pytest.raises(UsageError, match="not valid UTF-8.*--encoding"):
        corpus_of(tmp_path / "wide")
    with pytest.raises(UsageError, match=re.escape("--encoding klingon is unknown")):
        corpus_of(tmp_path / "text", encoding="klingon")


def test_a_resume_tells_of_other_held_out_text_and_windows(small_text, launch, tmp_path):
    words = [RNN, "--data", small_text, "--hidden_size", 8, "--out", "out"]
    launch.torchrun(2, *words, "--epochs", 1, "--test_data", small_text).succeeds()
    (tmp_path / "other.txt").write_text("he said so")
    job = launch.torchrun(
        2, *words, "--epochs", 2, "--test_data", "other.txt", "--bptt", 7
    ).succeeds()
    assert (
        "the held-out data has changed" in job.stdout
        and "--bptt was 20, and is now 7" in job.stdout
    )


def test_japanese_is_generated_without_spaces(launch, tmp_path):
    (tmp_path / "t.txt").write_bytes(("猫が好きです。犬も好きです。\n" * 60).encode("shift_jis"))
    words = [
        RNN,
        "--data",
        "t.txt",
        "--hidden_size",
        16,
        "--epochs",
        1,
        "--batch_size",
        2,
        "--out",
        "out",
    ]
    launch.torchrun(2, *words).refuses("shift_jis", "gb18030")
    launch.torchrun(2, *words, "--encoding", "shift_jis").succeeds()
    text = launch.python(RNN.with_name("generate.py"), "out", "--prompt", "猫が").succeeds().stdout
    assert text.startswith("猫が") and len(text) > 20 and not re.search(r"[ぁ-龥] [ぁ-龥]", text)
