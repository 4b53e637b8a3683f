"""The forms that --data takes."""

import gzip
import json
import shutil
import tracemalloc
from argparse import Namespace

import numpy as np
import pytest
import torch
from PIL import Image

from ddp_tutorial_series.support.image_files import read_idx
from ddp_tutorial_series.support.runtime import UsageError
from ddp_tutorial_series.support.vision import load_images, read_image
from harness.images import idx_bytes, sample, write_folders, write_idx
from harness.jobs import LESSON_1, LESSON_3, SERIES
from harness.results import metrics, weights


def load(path):
    return load_images(Namespace(data=str(path), image_size=None, seed=0, check_images=False))


@pytest.mark.parametrize("inside", [".", "raw", "MNIST/raw"])
@pytest.mark.parametrize("separator", "-.")
@pytest.mark.parametrize("zipped", [False, True])
def test_idx_layouts(inside, separator, zipped, tmp_path):
    write_idx(tmp_path / inside, 50, 7, separator, zipped)
    data = load(tmp_path)
    assert np.array_equal(data.train.pixels[:, 0], sample("train")[0][:50])
    assert (data.test.labels.tolist(), data.shape) == (sample("t10k")[1][:7].tolist(), (1, 28, 28))


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzipped"])
def test_an_idx_file_is_in_memory_once(pack, tmp_path):
    images = np.resize(np.arange(251, dtype=np.uint8), (40_000, 28, 28))
    (tmp_path / "images").write_bytes(pack(idx_bytes(images)))
    tracemalloc.start()
    pixels = read_idx(tmp_path / "images")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(pixels, images)
    assert peak < 1.4 * images.nbytes


def test_an_idx_file_is_not_unzipped_far_past_its_header(tmp_path):
    one_image = gzip.compress(idx_bytes(np.zeros((1, 28, 28), np.uint8)))
    surplus = gzip.compress(bytes(10_000_000))
    (tmp_path / "images").write_bytes(one_image + surplus + b"fails if it is reached")
    with pytest.raises(UsageError, match="claims 784 bytes"):
        read_idx(tmp_path / "images")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_class_names_however_they_were_saved(encoding, tmp_path):
    names = [f"é {number}" for number in range(10)]
    (write_idx(tmp_path, 50, 7) / "classes.txt").write_bytes(
        "\r\n".join([*names, ""]).encode(encoding)
    )
    assert load(tmp_path).classes == names


def test_untidy_class_folders_train_a_resnet_and_predict(launch, tmp_path):
    write_folders(tmp_path / "data", 10)
    launch.torchrun(
        2, LESSON_3, 1, "--data", "data", "--model", "resnet18", "--batch_size", 6
    ).succeeds()
    out = tmp_path / "runs/multigpu_torchrun"
    classes = json.loads((out / "run.json").read_text())["classes"]
    assert classes == ["bag", "sneaker é", "trouser"] and metrics(out)[0]["test_count"] == 6
    assert (weights(out)["conv1.weight"].shape[1], len(weights(out)["fc.bias"])) == (3, 3)
    assert (
        launch.python(SERIES / "predict.py", out, "data/bag/1.JPG").succeeds().stdout.strip()
        in classes
    )


@pytest.mark.parametrize("name", ["test", "Val"])
def test_a_held_out_folder_may_lack_a_class(name, launch, tmp_path):
    write_folders(tmp_path / "data/train", 40)
    shutil.rmtree(write_folders(tmp_path / "data" / name, 10, "t10k") / "bag")
    launch.python(LESSON_1, 3, "--data", "data", "--batch_size", 10, "--out", "out").succeeds()
    row = metrics(tmp_path / "out")[-1]
    assert row["test_count"] == 20 and row["test_accuracy"] >= 0.85


def test_folders_that_cannot_be_used(tmp_path):
    write_folders(tmp_path / "train", 2)
    (write_folders(tmp_path / "test", 2) / "bag").rename(tmp_path / "test/hat")
    with pytest.raises(UsageError, match="hat has no training images"):
        load(tmp_path)
    with pytest.raises(UsageError, match="0 folders of images"):
        load(tmp_path / "train/bag")


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    pixels, turned = sample("train")[0][0], Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(pixels.astype(np.uint16) * 257).save(tmp_path / "16 bits.png")
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "on its side.png", exif=turned)
    Image.fromarray(np.dstack([0 * pixels, 255 - pixels])).save(tmp_path / "black on clear.png")
    for path in tmp_path.iterdir():
        torch.testing.assert_close(
            read_image(path, (1, 28, 28))[0], torch.tensor(pixels) / 127.5 - 1
        )


@pytest.mark.parametrize(
    ("name", "files", "channels"), [("mnist", 4, 1), ("fashion-mnist", 4, 1), ("cifar10", 1, 3)]
)
def test_a_node_downloads_once(name, files, channels, mirror, launch, tmp_path):
    asked, options = mirror
    launch.torchrun(
        3, LESSON_3, 1, "--data", name, "--batch_size", 8, "--out", "out", **options
    ).succeeds()
    # torchvision asks for a file twice: once to follow redirects, and once to fetch it.
    assert (len(set(asked)), len(asked)) == (files, 2 * files)
    assert weights(tmp_path / "out")["0.weight"].shape[1] == channels


def test_a_failed_download(mirror, launch, tmp_path):
    (tmp_path / "mirror/train-images-idx3-ubyte.gz").unlink()
    launch.python(LESSON_1, "--data", "mnist", **mirror[1]).refuses("cannot download mnist")
