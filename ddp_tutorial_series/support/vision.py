"""Image data sets from IDX files, class folders or a download; models for them; and predictions.

Importing torchvision takes seconds, so only the functions that need it do.
"""

import functools
import itertools
import math
import os
import random
import re
import statistics
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from .data import Data, listed, say_classes, sources
from .image_files import (
    IMAGE,
    class_names,
    composed,
    files_under,
    find_idx,
    find_levels,
    find_splits,
    images_under,
    labelled_images,
    normalise,
    open_image,
    read_idx,
    read_image,
    read_picture,
)
from .reporting import class_lines, earlier_facts, one_line
from .runtime import SAMPLE_DATA, Parser, UsageError, as_usage_error, say, up_to
from .saving import lock

DOWNLOADS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
FASHION = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


# Data sets


class InMemory(TensorDataset):
    """Images kept as bytes (N, C, H, W), so that one indexing operation fetches a whole batch."""

    def __init__(self, pixels: torch.Tensor, labels: torch.Tensor) -> None:
        if pixels.ndim == 3:
            pixels = pixels.unsqueeze(1)
        elif pixels.shape[3] <= 4:
            pixels = pixels.permute(0, 3, 1, 2)
        self.pixels = pixels.contiguous()
        self.labels = labels.long()
        self.checksum = zlib.crc32(self.pixels.numpy().data, zlib.crc32(self.labels.numpy().data))
        super().__init__(self.pixels, self.labels)

    def __getitem__(self, index: int) -> Any:
        return self.whole_batch(super().__getitem__(index))

    def whole_batch(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        pixels, labels = tensors
        return normalise(pixels), labels


class InFiles(Dataset):
    """Only the files' names are held in memory."""

    def __init__(self, samples: list[tuple[str, int]], read: Callable[[str], Any]) -> None:
        self.paths, self.labels = zip(*samples, strict=True)
        self.read = read

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.read(self.paths[index]), self.labels[index]


class Pictures(Dataset):
    """A split of `load_images` as RGB pictures, for a task that brings its own transforms."""

    def __init__(self, split: Any, side: int, transform: Callable, levels: Any = None) -> None:
        self.split = split
        self.read = functools.partial(read_picture, side=side, levels=levels)
        self.transform = transform

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        if isinstance(self.split, InFiles):
            picture = self.read(self.split.paths[index])
        else:
            pixels = self.split.pixels[index].permute(1, 2, 0).squeeze(2)
            picture = Image.fromarray(pixels.numpy()).convert("RGB")
        return self.transform(picture), int(self.split.labels[index])


class ImageData(Data):
    """`train` and `test` have pairs of a float C x H x W image and a class number."""

    def __init__(
        self, train: Any, test: Any, classes: list[str], checksum: int = 0, levels: Any = None
    ) -> None:
        self.classes = classes
        self.levels = levels or {}
        self.shape = tuple(test[0][0].shape)
        size = "x".join(map(str, self.shape))
        scale = "".join(
            f", black at {low:g} and white at {high:g}" for low, high in self.levels.values()
        )
        say(f"{len(train)} + {len(test)} images of {size}{scale}")
        if checksum:  # So our readers made it, and know the labels.
            say_classes(classes, train.labels, test.labels)
        data = f"{len(train)} images of {size} in {len(classes)} classes, crc {checksum:08x}{scale}"
        super().__init__(train, test, facts={"data": data, "classes": classes, "shape": self.shape})
        if levels:
            self.facts["levels"] = levels


def add_data_arguments(parser: Parser, side: int | None = None) -> None:
    """The flags that `load_images` reads."""
    about = "a directory of IDX files or of class folders, or mnist, fashion-mnist or cifar10"
    parser.add_argument("--data", help=about)
    about = "side of the model's input; if not set, that of folder images, up to 64"
    parser.add_argument("--image_size", type=up_to(8192), default=side, help=about)
    parser.add_argument("--check_images", action="store_true", help="first list unreadable images")
    parser.per_node("data", "check_images")  # The data itself is compared, so it may move.
    parser.uses_memory("image_size")


def load_images(args: Namespace) -> ImageData:
    root = Path(args.data or SAMPLE_DATA).expanduser()
    if args.data in DOWNLOADS and not root.exists():
        return download(args.data)
    fix = "Give a directory of IDX files or of class folders, or mnist, fashion-mnist or cifar10."
    with as_usage_error(f"read --data {root}", fix):
        if files := find_idx(root):
            return load_idx(files)
        return load_folders(root, args)


def in_memory(splits: list[InMemory], classes: list[str]) -> ImageData:
    train, test = splits
    sources.extend([("train", train.checksum), ("test", test.checksum)])
    return ImageData(train, test, classes, train.checksum)


def download(name: str) -> ImageData:
    import torchvision

    source = getattr(torchvision.datasets, DOWNLOADS[name])
    root = Path(torch.hub.get_dir(), "datasets")
    complete = root / f"{name}.complete"
    fix = "Check the network, or give --data a directory."
    # The first process to get the lock downloads. The others then find the files in place.
    with as_usage_error(f"download {name} to {root}", fix), lock(root / f"{name}.lock", wait=True):
        if not complete.exists():  # torchvision would trust a file that a kill left half unpacked.
            for unpacked in root.glob(f"{DOWNLOADS[name]}/raw/*-ubyte"):
                unpacked.unlink()
        sets = [source(root, train=train, download=True) for train in (True, False)]
        complete.touch()
    splits = [InMemory(torch.as_tensor(each.data), torch.as_tensor(each.targets)) for each in sets]
    return in_memory(splits, sets[0].classes)


def load_idx(files: dict[str, Path]) -> ImageData:
    """IDX files have only numbers. Names come from classes.txt beside them, one a line."""
    if len(files) < 4:
        raise ValueError("it needs images and labels for both train and t10k")
    splits = []
    for split in ("train", "test"):
        path = files[f"{split}-images"]
        pixels = read_idx(path)
        labels = read_idx(files[f"{split}-labels"])
        if pixels.dim() < 3 or labels.shape != pixels.shape[:1]:
            raise ValueError(f"{path} needs one label for each image")
        splits.append(InMemory(pixels, labels))
    train, test = splits
    if train.pixels.shape[1:] != test.pixels.shape[1:] or len(train.labels.unique()) < 2:
        raise ValueError("it needs images of one size, in two classes or more")
    if path.name.lower().startswith("emnist"):
        say("note: EMNIST stores its images transposed, so transpose yours before you predict.")
    count = int(max(train.labels.max(), test.labels.max())) + 1
    names = list(map(str, range(count)))
    if path.with_name("classes.txt").exists():
        lines = path.with_name("classes.txt").read_text("utf-8-sig").splitlines()
        names = [line.strip() for line in lines if line.strip()]
    elif count == 10 and re.search("fashion.?mnist", str(path.resolve().parts[-3:-1]), re.I):
        names = FASHION.split(",")
    if len(names) < count:
        raise ValueError(f"classes.txt names {len(names)} classes of {count}")
    return in_memory(splits, names)


def load_folders(root: Path, args: Namespace) -> ImageData:
    train_root, test_root = find_splits(root)
    classes = class_names(train_root)
    if len(classes) < 2:
        raise UsageError(
            f"{train_root} has no IDX files, and {len(classes)} folders of images. Put each class "
            "in a folder of its own. For a table of labels, give task.py a Dataset that reads it."
        )
    train = labelled_images(train_root, classes)
    test = labelled_images(test_root, classes) if test_root else []
    paths = [path for path, _ in train]
    test_paths = [path for path, _ in test]
    sources.extend([("train", paths), ("test", test_paths)])
    if args.check_images:
        require_readable(paths + test_paths)
    say(f"training on {train_root} | holding out {test_root or 'a seeded fifth of each class'}")
    say_what_is_left_out(root, paths + test_paths)
    # The weights of a run that this data carries on know only that run's size and scale.
    earlier = earlier_facts(args)
    some = paths[:: max(1, len(paths) // 1000)]
    levels = earlier.get("levels", {}) if earlier else find_levels(some)
    shape = earlier.get("shape")
    if args.image_size or not shape:
        shape = usual_shape(some, args.image_size)
    read = functools.partial(read_image, shape=shape, levels=levels)
    if not test:
        train, test = split_each_class(train, args.seed)
    listing = "\n".join(composed(Path(path).relative_to(train_root).as_posix()) for path in paths)
    checksum = zlib.crc32(listing.encode(errors="surrogateescape"))
    return ImageData(InFiles(train, read), InFiles(test, read), classes, checksum, levels)


def usual_shape(paths: list[str], side: int | None) -> tuple[int, int, int]:
    """Colour if any file is, and their median size."""
    channels = 1
    sides = []
    for path in paths:
        with open_image(path) as image:
            sides.append(max(image.size))
            if Image.getmodebase(image.mode) != "L":
                channels = 3
    side = side or min(statistics.median_low(sides), 64)
    return channels, side, side


def split_each_class(samples: list[tuple[str, int]], seed: int) -> tuple[list[Any], list[Any]]:
    train: list[Any] = []
    test: list[Any] = []
    shuffler = random.Random(seed)
    for _, group in itertools.groupby(samples, key=lambda sample: sample[1]):
        members = list(group)
        shuffler.shuffle(members)
        held_out = max(1, round(0.2 * len(members))) if len(members) > 1 else 0
        test += members[:held_out]
        train += members[held_out:]
    if not test:
        raise ValueError("it has one image of each class, so none can be held out")
    return train, test


def say_what_is_left_out(root: Path, used: list[str]) -> None:
    left: Counter[str] = Counter()
    for path in map(Path, sorted(set(files_under(root)) - set(used))):
        place = Path(root, *path.parent.relative_to(root).parts[:1])
        left[f"images in {place}" if IMAGE.search(path.name) else f"{path.suffix} files"] += 1
    if left:
        say(f"left out: {listed((f'{number} {what}' for what, number in left.most_common()), 10)}")


def require_readable(paths: list[str]) -> None:
    """Decode every file, and list all that fail."""

    def is_unreadable(path: str) -> bool:
        try:
            with open_image(path) as image:
                image.load()
        except UsageError:
            say(f"cannot read the image {path}")
            return True
        return False

    with ThreadPoolExecutor() as pool:
        failures = sum(pool.map(is_unreadable, paths))
    if failures:
        raise UsageError(
            f"{failures} of {len(paths)} images cannot be read, and are listed above. "
            "Replace them, or remove them and resume with --allow_changed_data."
        )
    say(f"All {len(paths)} images can be read.")


# Models. None uses batch normalisation, whose result depends on how ranks split a batch.


def mlp(shape: Sequence[int], classes: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 128),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(128, classes),
    )


def cnn(shape: Sequence[int], classes: int, dropout: float) -> nn.Module:
    channels, height, width = shape
    # Pooling before the ReLU gives the same numbers as after it, for a quarter of the work.
    return nn.Sequential(
        nn.Conv2d(channels, 16, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        *mlp((32, math.ceil(height / 4), math.ceil(width / 4)), classes, dropout),
    )


def resnet18(shape: Sequence[int], classes: int, dropout: float) -> nn.Module:
    from torchvision import models

    model = models.resnet18(num_classes=classes, norm_layer=functools.partial(nn.GroupNorm, 32))
    model.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    model.avgpool = nn.Sequential(model.avgpool, nn.Dropout(dropout))
    return model


MODELS: dict[str, Callable[..., nn.Module]] = {"cnn": cnn, "mlp": mlp, "resnet18": resnet18}


def channels_last(model: Any) -> nn.Module:
    """Convolutions and pooling are much faster with each pixel's channels side by side."""
    for layer in model.modules():
        # Not its subclasses, whose forward may take more than the pixels.
        if type(layer) is nn.Conv2d and layer.in_channels == 1:
            layer.register_forward_pre_hook(input_as_channels_last)
    return model.to(memory_format=torch.channels_last)


def input_as_channels_last(_layer: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """PyTorch does not convert an input of one channel, which is valid in either layout.

    On a GPU, the weight's gradient then has other strides than the weight, and DDP warns.
    """
    (pixels,) = inputs
    return pixels.to(memory_format=torch.channels_last) if pixels.ndim == 4 else pixels


def load_pretrained(model: Any, name: str, source: str) -> None:
    """Into a torchvision ResNet. `source` is "imagenet", a name on the hub, or a file."""
    fix = (
        f"Give imagenet, or a file or a name on the hub that has a state_dict of a {name}. "
        "The hub needs: pip install huggingface_hub safetensors."
    )
    with as_usage_error(f"load --weights {source}", fix):
        # The last layer is for other classes, and keeps the weights that it has.
        model.load_state_dict(read_pretrained(name, source) | model.fc.state_dict(prefix="fc."))


def read_pretrained(name: str, source: str) -> Any:
    if source == "imagenet":
        from torchvision import models

        with lock(Path(torch.hub.get_dir(), f"{name}.lock"), wait=True):  # One process downloads.
            return models.get_model_weights(name).DEFAULT.get_state_dict(check_hash=True)
    path = Path(source).expanduser()
    # Such as timm/resnet18.a1_in1k. A mistyped file's name should not reach the network.
    is_hub_name = re.fullmatch(r"\w[\w.-]*/(?!.*\.(pth?|bin|ckpt|safetensors)$)[\w.-]+", source)
    if is_hub_name and not path.exists():
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(source, "model.safetensors"))
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)


# Predictions


def classify_images(
    model: nn.Module, read: Callable, classes: Sequence[str], inputs: Sequence[str], args: Namespace
) -> Iterator[str]:
    """A line for each image. If a directory was named, each starts with a path and a tab."""
    paths: list[Path] = []
    for given in map(Path, inputs):
        found = sorted(map(Path, images_under(given))) if given.is_dir() else [given]
        if not found:
            raise UsageError(f"there are no images in {given}. Give a directory that has some.")
        paths += found
    if args.picture and (len(paths) > 4000 or args.picture.resolve() in map(Path.resolve, paths)):
        raise UsageError("--picture shows at most 4000 images, and cannot be one of the images.")
    with_paths = any(map(os.path.isdir, inputs)) and not (args.probabilities or args.csv)
    device = next(model.parameters()).device
    labels = []
    for start in range(0, len(paths), 64):
        names = list(map(str, paths[start : start + 64]))
        logits = model(torch.stack(list(map(read, names))).to(device))
        labels += [classes[number] for number in logits.argmax(dim=1).tolist()]
        lines = class_lines(logits, classes, names, args.probabilities, args.csv)
        for name, line in zip(names, lines, strict=True):
            yield f"{one_line(name)}\t{line}" if with_paths else line
    if args.picture:
        save_picture(paths, labels, args.picture)


def save_picture(paths: list[Path], labels: list[str], picture: Path) -> None:
    """Eight tiles a row, each 112 pixels wide, with 20 more below for its label."""
    sheet = Image.new("RGB", (112 * min(8, len(paths)), 132 * math.ceil(len(paths) / 8)), "white")
    for number, path in enumerate(paths):
        row, column = divmod(number, 8)
        image = read_picture(path, 112, find_levels([path]))
        sheet.paste(ImageOps.pad(image, (108, 108), color="white"), (112 * column, 132 * row))
        corner = (112 * column, 132 * row + 110)
        ImageDraw.Draw(sheet).text(corner, labels[number], fill="black", font_size=13)
    with as_usage_error(f"write {picture}", "Give --picture a name like out.png."):
        sheet.save(picture)
