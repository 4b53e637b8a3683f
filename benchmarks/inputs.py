"""Write the data sets of each size that the comparisons need."""

import gzip
import itertools
import json
import struct
import sys
from pathlib import Path

from job import ROOT

FEW_TEST_IMAGES = 100  # So that scoring does not count as start-up.


class Inputs:
    """`source` holds Fashion-MNIST's four gzipped files. A `share` above 1 repeats the data."""

    def __init__(self, source: Path, directory: Path, scale: float) -> None:
        self.source = source
        self.directory = directory
        self.scale = scale

    def images(self, share: float = 1, all_tests: bool = False) -> Path:
        """In torchvision's layout, which the lessons read too."""
        root = self.directory / f"images-{share}-{all_tests}"
        if not (raw := root / "FashionMNIST/raw").exists():
            raw.mkdir(parents=True)
            for name, header, size in (
                ("images-idx3-ubyte", 16, 28 * 28),
                ("labels-idx1-ubyte", 8, 1),
            ):
                for split in ("train", "t10k"):
                    content = self.read(f"{split}-{name}.gz")
                    count = (len(content) - header) // size
                    if split == "train":
                        count = max(256, round(count * share * self.scale))
                    elif not all_tests:
                        count = FEW_TEST_IMAGES
                    # One copy at a time, because jobs inherit this process's peak memory.
                    with open(raw / f"{split}-{name}", "wb") as file:
                        file.write(content[:4] + struct.pack(">I", count) + content[8:header])
                        while missing := header + count * size - file.tell():
                            file.write(content[header : header + missing])
        return root

    def read(self, name: str) -> bytes:
        try:
            return gzip.decompress((self.source / name).read_bytes())
        except (OSError, EOFError):
            sys.exit(
                f"error: cannot read {self.source / name}. Install Debian's dataset-fashion-mnist, "
                "or give --data a directory with Fashion-MNIST's four gzipped files."
            )

    def lines(self, sample: str, share: float, header: int) -> Path:
        lines = (ROOT / sample).read_text().splitlines(keepends=True)
        count = round((len(lines) - header) * share * self.scale)
        path = self.directory / f"{share}-{Path(sample).name}"
        with open(path, "w") as file:
            file.writelines(
                itertools.chain(
                    lines[:header], itertools.islice(itertools.cycle(lines[header:]), count)
                )
            )
        return path

    def text(self, share: float = 1) -> Path:
        return self.lines("rnn_rpc/sample_data/sentences.txt", share, header=0)

    def table(self, share: float = 1) -> Path:
        return self.lines("ddp_rpc/sample_data/topics.csv", share, header=1)

    def llama(self, name: str = "llama", **changes: object) -> Path:
        """A tied Llama of 13 million parameters without weights.

        A third of them are its 16,384 words. `changes` go to its config.
        """
        (directory := self.directory / name).mkdir(exist_ok=True)
        config = dict(model_type="llama", vocab_size=16_384, hidden_size=256, intermediate_size=704)
        config |= dict(
            num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True, eos_token_id=0
        )
        config |= dict(num_hidden_layers=max(2, round(12 * self.scale)))
        words = ["<end>", "<unknown>", *sorted(set(self.text().read_text().split()))]
        model = {
            "type": "WordLevel",
            "vocab": {word: n for n, word in enumerate(words)},
            "unk_token": words[1],
        }
        tokenizer = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": model,
        }
        for stem, content in (("config", config | changes), ("tokenizer", tokenizer)):
            (directory / f"{stem}.json").write_text(json.dumps(content))
        return directory
