"""Write the shards on which recipes/stream.py is measured."""

import io
import itertools
import tarfile
from pathlib import Path

from inputs import Inputs

SHARDS = 40
SAMPLES_A_SHARD = 480


def write_shards(inputs: Inputs, name: str, shards: int, samples: int) -> Path:
    """Tar files of that many Fashion-MNIST images each, as PNG."""
    from PIL import Image

    pixels = inputs.read("train-images-idx3-ubyte.gz")[16:]
    labels = inputs.read("train-labels-idx1-ubyte.gz")[8:5008]
    encoded = []
    for index, label in enumerate(labels):
        png = io.BytesIO()
        Image.frombytes("L", (28, 28), pixels[784 * index : 784 * (index + 1)]).save(png, "png")
        encoded.append({"png": png.getvalue(), "cls": str(label).encode()})

    directory = inputs.directory / name
    directory.mkdir()
    source = itertools.cycle(encoded)
    for shard in range(shards):
        with tarfile.open(directory / f"{shard:03}.tar", "w") as tar:
            for key, fields in enumerate(itertools.islice(source, samples)):
                for extension, content in fields.items():
                    member = tarfile.TarInfo(f"{key}.{extension}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    return directory
