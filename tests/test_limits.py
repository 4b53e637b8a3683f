"""Input past a limit is refused before it takes memory, and a lack of memory loses nothing."""

import gzip
import struct

import pytest

from harness.images import write_folders, write_idx
from harness.jobs import HYBRID, LESSON_1, LESSON_3, RNN
from harness.results import contents, metrics
from harness.tasks import own_task

# What the process has already, and that many megabytes more.
CAP = """
import re, resource, torch
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + ({} << 20),) * 2)
"""
CAPPED = {"patch": {"code": CAP.format(1000)}}


@pytest.mark.parametrize(
    ("script", "words", "cause"),
    [
        (LESSON_3, ["--batch_size", 20_000], "only 5000"),
        (LESSON_3, ["--image_size", 100_000], "from 1 to 8,192"),
        (LESSON_3, ["--timeout", "1e10"], "at most 1e9"),
        (LESSON_3, ["--workers", 10_000], "from 0 to 256"),
        (RNN, ["--hidden_size", 1_000_000], "from 1 to 65,536"),
        (RNN, ["--hidden_size", 60_000], "--hidden_size"),
    ],
    ids=lambda value: getattr(value, "stem", str(value)),
)
def test_flags(script, words, cause, launch):
    launch.torchrun(2, script, *words, **CAPPED).refuses(cause)


def test_images_too_large_for_the_model(launch, tmp_path):
    words = ["--data", write_folders(tmp_path / "data", 4), "--image_size", 4000, "--batch_size", 1]
    launch.python(LESSON_1, *words, **CAPPED).refuses("needs at least", "--image_size")


@pytest.mark.parametrize("script", [LESSON_3, HYBRID], ids=["ddp", "rpc"])
def test_the_longest_timeout_is_not_the_shortest(script, small, small_table, launch, tmp_path):
    words = [1, "--data", small] if script == LESSON_3 else ["--epochs", 1, "--data", small_table]
    launch.torchrun(2, script, *words, "--timeout", "1e9", "--out", "out").succeeds()
    assert len(metrics(tmp_path / "out")) == 1


@pytest.mark.exhaustive
def test_gzip_is_not_unzipped_without_a_bound(launch, tmp_path):
    zeros = gzip.compress(b"0" * 10_000_000) * 784
    header = gzip.compress(struct.pack(">4I", 0x803, 10_000_000, 28, 28))
    (write_idx(tmp_path / "data", 8, 8) / "train-images-idx3-ubyte").write_bytes(header + zeros)
    launch.python(LESSON_1, "--data", "data", **CAPPED).refuses("7,840,000,000 bytes", "4 GiB")
    (tmp_path / "text.gz").write_bytes(zeros)
    for script in (RNN, HYBRID):
        launch.torchrun(2, script, "--data", "text.gz", **CAPPED).refuses(
            "text.gz", "Give a part of it"
        )


def test_help_names_the_flags_that_take_memory(launch):
    said = launch.python(LESSON_3, "--help").succeeds().stdout
    assert "If memory runs out, lower --batch_size or --workers or --image_size." in said


def test_a_snapshot_that_does_not_fit_is_not_called_damaged(launch, tmp_path):
    ballast = """
def build_model(args, facts, build=build_model):
    (model := build(args, facts)).register_buffer("ballast", torch.zeros(50_000_000))
    return model
"""
    cap = f"""
import zipfile
def capped(archive, testzip=zipfile.ZipFile.testzip):
    exec({CAP.format(50)!r})
    return testzip(archive)
zipfile.ZipFile.testzip = capped
"""
    words = [own_task(tmp_path, ballast) / LESSON_3.name, "--batch_size", 600, "--out", "out"]
    launch.torchrun(1, *words, 1).succeeds()
    before = contents(tmp_path / "out")
    job = launch.torchrun(1, *words, 2, patch={"code": cap}).fails()
    assert "allocate memory" in job.output
    assert "damaged" not in job.output and contents(tmp_path / "out") == before
