"""recipes/stream.py: which samples make each batch, which shards are opened, and bad shards."""

import gzip
import io
import json
import tarfile
from collections import Counter

import pytest
from PIL import Image

from harness.images import sample
from harness.jobs import STREAM
from harness.results import metrics

SIZES = [70, 3, 0, 41, 18, 1, 55, 30, 25]  # 243 samples: 20 steps of 12, and a tail.
SHARD_OF = [shard for shard, size in enumerate(SIZES) for _ in range(size)]
# Each sample's label is its number.
WATCH = """
import os, sys, torch, torch.nn.functional as F
def log(kind, value):
    print(value, file=open(f"{kind}-{os.environ['RANK']}", "a"))
def cross_entropy(logits, labels, real=F.cross_entropy, **options):
    if torch.is_grad_enabled():
        log("batches", labels.tolist())
    return real(logits, labels, **options)
F.cross_entropy = cross_entropy
sys.addaudithook(lambda e, a: e == "open" and "train/" in str(a[0]) and log("opened", repr(a[0])))
"""


def tar_of(numbers, mode="w", about=()):
    picture, archive = io.BytesIO(), io.BytesIO()
    Image.new("RGB", (9, 5)).save(picture, "jpeg")
    with tarfile.open(fileobj=archive, mode=mode) as tar:
        for number in numbers:
            files = {f"a.b/{number}.JPG": picture.getvalue(), f"a.b/._{number}.JPG": b"macOS"}
            files |= {name: b"no sample" for name in about if number % 9 == 0}
            for name, content in (files | {f"a.b/{number}.cls": b"%d\n" % number}).items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def lines_of(numbers):
    rows = [{"text": f"word\u2028 {n} é", "label": n} for n in numbers]
    return "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in rows).encode()


@pytest.fixture
def words(tmp_path):
    (tmp_path / "train").mkdir()
    formats = {
        "tar": tar_of,
        "jsonl": lambda numbers: "\ufeff".encode() + lines_of(numbers),
        "tar.gz": lambda numbers: tar_of(
            numbers, "w:gz", ["README", "README.md", "__meta__/a.txt"]
        ),
        "jsonl.gz": lambda numbers: gzip.compress(lines_of(numbers)),
    }
    for shard in range(len(SIZES)):
        suffix, write = list(formats.items())[shard % 4]
        numbers = [number for number, own in enumerate(SHARD_OF) if own == shard]
        (tmp_path / f"train/{shard}.{suffix}").write_bytes(write(numbers))
    (tmp_path / "test.jsonl").write_bytes(lines_of(range(7)))
    words = ["--data", "train", "--test_data", "test.jsonl", "--classes", len(SHARD_OF)]
    return [*words, "--global_batch_size", 12, "--lanes", 3, "--buffer_size", 7]


def watched(launch, ranks, *words):
    """The global batches, and the shards that each rank opened."""
    launch.torchrun(ranks, STREAM, *words, patch={"code": WATCH}).succeeds()
    found = {"batches": [], "opened": []}
    for kind, of_ranks in found.items():
        for path in sorted(launch.directory.glob(f"{kind}-*")):
            of_ranks.append(path.read_text().splitlines())
            path.unlink()
    steps = zip(*found["batches"], strict=True)
    batches = [[label for part in parts for label in json.loads(part)] for parts in steps]
    opened = [[int(name.split("train/")[1][0]) for name in names] for names in found["opened"]]
    return batches, opened


def test_the_same_batches_at_any_size_and_after_a_resume(words, launch, tmp_path):
    batches, (opened,) = watched(launch, 1, *words, "--steps", 40, "--out", "one")
    epochs = [sum(batches[:20], []), sum(batches[20:], [])]
    assert [len(set(epoch)) for epoch in epochs] == [240, 240] and set(epochs[0]) != set(epochs[1])
    assert sum(b == a + 1 for a, b in zip(epochs[0], epochs[0][1:], strict=False)) < 60
    # For its checksum, to count, and once an epoch. Once more if a lane starts in it.
    assert len(opened) <= 2 * len(SIZES) + 2 * (len(SIZES) + 3)
    assert metrics(tmp_path / "one")[-1]["test_count"] == 7

    first, _ = watched(launch, 4, *words, "--steps", 19, "--out", "out")
    one_step, opened = watched(launch, 2, *words, "--steps", 20, "--out", "out")
    rest, _ = watched(launch, 3, *words, "--steps", 40, "--out", "out", "--workers", 2)
    assert first + one_step + rest == batches
    # The resume reads only its lanes' last buffers, which hold samples of the last two steps.
    assert set(sum(opened, [])) <= {SHARD_OF[number] for number in sum(batches[18:20], [])}
    assert all(max(Counter(of_rank).values()) <= 2 for of_rank in opened)

    shard = tmp_path / "train/1.jsonl"
    shard.write_bytes(shard.read_bytes().replace(b'"label": 70', b'"label": 17'))  # As long.
    launch.torchrun(2, STREAM, *words, "--steps", 50, "--out", "out").refuses("other data")
    shard.write_bytes(lines_of(range(4)))
    launch.torchrun(2, STREAM, *words, "--steps", 50, "--out", "out").refuses("the data was")


def test_a_picture_of_16_bits_looks_like_its_8_bit_twin(launch, tmp_path):
    pixels = sample("train")[0][0]
    Image.fromarray(pixels).save(tmp_path / "8.png")
    Image.fromarray(pixels.astype("uint16") * 257).save(tmp_path / "16.png")
    (tmp_path / "compare.py").write_text(f"""
import pathlib, sys
sys.path.insert(0, {str(STREAM.parent)!r})
from stream import decode
plain, deep = (decode(dict(cls=b"0", png=open(f"{{n}}.png", "rb").read()), 1)[0] for n in (8, 16))
print(plain.equal(deep), len(plain.unique()) > 50)
""")
    assert launch.python("compare.py").succeeds().stdout == "True True\n"


GOOD = tar_of(range(30))
DAMAGED = {
    "cut in a file": ("bad.tar", GOOD[:2600], ""),
    "cut between files": ("bad.tar", GOOD[:3584], "no end of the archive"),
    "a bad header": ("bad.tar", GOOD[:3584] + b"x" * 512 + GOOD[4096:], "byte 3584"),
    "two archives joined": ("bad.tar", GOOD + GOOD, "no end of the archive"),
    "no archive": ("bad.tar", b"<html>", ""),
    "cut gzip": ("bad.jsonl.gz", gzip.compress(lines_of(range(99)))[:-20], ""),
    "bad JSON": ("bad.jsonl", lines_of(range(2)) + b'{"text', "line 5"),
    "not UTF-8": ("bad.jsonl", lines_of(range(2)).decode().encode("utf-16"), "utf-8"),
}


@pytest.mark.parametrize("damage", DAMAGED)
@pytest.mark.ci_cases("cut between files", "bad JSON")
def test_a_damaged_shard_is_named_before_training(damage, words, launch, tmp_path):
    name, content, phrase = DAMAGED[damage]
    (tmp_path / "train" / name).write_bytes(content)
    launch.torchrun(2, STREAM, *words).refuses(f"train/{name}", phrase)
    assert not (tmp_path / "runs/stream/snapshot.pt").exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_cannot_be_decoded_is_named(workers, words, launch, tmp_path):
    (tmp_path / "train/bad.jsonl").write_bytes(lines_of([5, 999]))
    job = launch.torchrun(1, STREAM, *words, "--workers", workers)
    job.refuses("line 3 of train/bad.jsonl", "its label is 999")


def test_the_last_shard_is_held_out_and_other_files_are_noted(words, launch, tmp_path):
    (tmp_path / "train/part.parquet").touch()
    (tmp_path / "train/valid").mkdir()
    (tmp_path / "train/valid/0.jsonl").write_bytes(lines_of(range(9)))
    job = launch.torchrun(2, STREAM, "--data", "train", *words[4:], "--steps", 1).succeeds()
    assert "part.parquet" in job.stdout and "8 shards to train on" in job.stdout
    assert metrics(tmp_path / "runs/stream")[0]["test_count"] == SIZES[-1]
    two_held_out = ["--data", "train", "--test_data", "train/7.jsonl.gz", "train/8.tar"]
    launch.torchrun(2, STREAM, *two_held_out, *words[4:]).refuses("the data was")
    launch.torchrun(2, STREAM, "--data", "missing").refuses("missing is no shard")
    launch.torchrun(2, STREAM, "--data", "test.jsonl").refuses("--test_data")
