"""Folders of images as people download and save them are understood, or refused with the cause."""

import json
import re
from argparse import Namespace

import numpy as np
import pytest
import torch
from PIL import Image

from ddp_tutorial_series.support.runtime import UsageError
from ddp_tutorial_series.support.vision import load_images, read_image
from harness.images import sample, write_idx
from harness.jobs import LESSON_1, SERIES


def load(path):
    return load_images(Namespace(data=str(path), image_size=None, seed=0, check_images=False))


def write(folder, count, suffix=".png", convert=lambda pixels: pixels, label=8):
    folder.mkdir(parents=True)
    images, labels = sample("train")
    for number, pixels in enumerate(images[labels == label][:count]):
        Image.fromarray(convert(pixels)).save(folder / f"{number}{suffix}")


def write_classes(folder, count, *more):
    for name, label in (("bag", 8), ("trouser", 1)):
        write(folder / name, count, *more, label=label)
    return folder


def sizes(data):
    return data.classes, len(data.train), len(data.test)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainImages", "TestImages"),
        ("train", "testing"),
        ("train", "dev"),
        ("train", "eval"),
        ("shapes/train", "shapes/val"),
    ],
)
def test_splits_by_other_names(train, test, tmp_path, capsys):
    write_classes(tmp_path / train, 5)
    write_classes(tmp_path / test, 2)
    assert sizes(load(tmp_path)) == (["bag", "trouser"], 10, 4)
    said = capsys.readouterr().out
    assert f"training on {tmp_path / train} | holding out {tmp_path / test}" in said
    assert "10 + 4 images of 1x28x28" in said and "bag 5+2, trouser 5+2" in said


def test_classes_that_sound_like_splits(tmp_path):
    for name in ("train", "car", "test tube"):
        write(tmp_path / name, 5)
    assert load(tmp_path).classes == ["car", "test tube", "train"]


def test_flat_folders_beside_a_table_of_labels(tmp_path):
    write(tmp_path / "train_images", 4)
    write(tmp_path / "test_images", 4)
    (tmp_path / "train.csv").write_text("image,label\n")
    with pytest.raises(UsageError, match="0 folders of images.*table of labels.*Dataset"):
        load(tmp_path)


def test_linked_subfolders_are_read_once(tmp_path):
    write_classes(tmp_path / "data", 5)
    write(tmp_path / "elsewhere", 5)
    (tmp_path / "data/shoe").mkdir()
    (tmp_path / "data/shoe/batch").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/bag/loop").symlink_to(tmp_path / "data")
    assert sizes(load(tmp_path / "data")) == (["bag", "shoe", "trouser"], 12, 3)


@pytest.mark.parametrize(("labelled", "expected"), [(True, (10, 6)), (False, (8, 2))])
def test_unlabelled_images_are_skipped_aloud(labelled, expected, tmp_path, capsys):
    write_classes(tmp_path / "train", 5)
    write(tmp_path / "test/images", 7)
    (tmp_path / "words.txt").touch()
    write_classes(tmp_path / "valid", 3) if labelled else write(tmp_path / "val/images", 2)
    assert sizes(load(tmp_path))[1:] == expected
    said = capsys.readouterr().out
    assert "has no class folders" in said and re.search(
        "left out: 7 images in .*test.*1 .txt files", said
    )


DEPTHS = {
    "0 to 1": lambda pixels: (pixels / 255).astype(np.float32),
    "large floats": lambda pixels: pixels.astype(np.float32) * 40,
    "8 in 16 bits": lambda pixels: pixels.astype(np.uint16),
    "10 in 16 bits": lambda pixels: pixels.astype(np.uint16) * 4,
    "12 in 16 bits": lambda pixels: pixels.astype(np.uint16) * 16,
    "16 bits": lambda pixels: pixels.astype(np.uint16) * 257,
    "signed": lambda pixels: pixels.astype(np.int32) * 8 - 1000,
}


@pytest.mark.parametrize("depth", DEPTHS)
def test_deep_pixels_look_like_their_8_bit_originals(depth, tmp_path):
    plain = load(write_classes(tmp_path / "plain", 10))
    deep = load(write_classes(tmp_path / "deep", 10, ".tif", DEPTHS[depth]))
    ours, wanted = (torch.stack([image for image, _ in data.train]) for data in (deep, plain))
    assert (ours - wanted).abs().max() < 0.05 * (wanted.max() - wanted.min())


def test_prediction_keeps_the_scale_of_training(launch, tmp_path):
    for name, convert in (
        ("dim", lambda p: p.astype(np.uint16) * 4),
        ("bright", DEPTHS["12 in 16 bits"]),
    ):
        write(tmp_path / "data" / name, 40, ".tif", convert)
    launch.python(
        LESSON_1, 8, "--data", "data", "--model", "mlp", "--batch_size", 8, "--out", "out"
    ).succeeds()
    assert json.loads((tmp_path / "out/run.json").read_text())["levels"] == {"I": [0, 4096]}
    files = ["data/dim/0.tif", "data/bright/0.tif"]
    assert launch.python(SERIES / "predict.py", "out", *files).succeeds().stdout == "dim\nbright\n"
    write(tmp_path / "other", 1, ".tif", DEPTHS["0 to 1"])
    launch.python(SERIES / "predict.py", "out", "other/0.tif").refuses("Save it on that scale")


def test_mixed_scales_are_refused(tmp_path):
    write(tmp_path / "a", 10, ".tif", DEPTHS["0 to 1"])
    write(tmp_path / "b", 10, ".tif", DEPTHS["large floats"])
    with pytest.raises(UsageError, match="no one scale"):
        load(tmp_path)


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_transparency_shows(ink, tmp_path):
    write(
        tmp_path / "a", 1, ".png", lambda alpha: np.dstack([np.full_like(alpha, ink)] * 3 + [alpha])
    )
    images, labels = sample("train")
    seen = read_image(tmp_path / "a/0.png", (1, 28, 28)).numpy()
    assert abs(np.corrcoef(seen.ravel(), images[labels == 8][0].ravel())[0, 1]) > 0.99


def test_idx_files_with_a_prefix(tmp_path):
    for path in list(write_idx(tmp_path, 50, 7).iterdir()):
        path.rename(tmp_path / f"emnist-digits-{path.name.replace('t10k', 'test')}")
    assert sizes(load(tmp_path))[1:] == (50, 7)


def test_heic_is_called_unsupported(tmp_path):
    (write_classes(tmp_path, 3) / "bag/photo.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(50))
    with pytest.raises(UsageError, match="photo.HEIC.*Convert HEIC to JPEG"):
        load(tmp_path)
