"""Copies of the series in which only task.py has been replaced."""

import re
import shutil
from typing import NamedTuple

from .images import write_folders
from .jobs import ROOT, SERIES, first_lines

# Integer inputs of unequal lengths, a collate function, tensors at every depth, and a tuple as the
# output.
NESTED = """
import collections, dataclasses
Pair = collections.namedtuple("Pair", "mask names")
@dataclasses.dataclass
class Target:
    labels: torch.Tensor
def collate(samples):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids, _ in samples], batch_first=True)
    labels = torch.tensor([label for _, label in samples])
    return {"inputs": [ids, (Pair(ids != 0, ["text"] * len(ids)),)], "target": Target(labels)}
def load_data(args):
    samples = [([1 + i % 2] * (1 + i % 5) + [3], i % 2) for i in range(607)]
    return Data(samples, samples[:101], collate)
class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 2)
    def forward(self, ids, mask):
        return (self.table(ids) * mask.unsqueeze(2)).sum(1), "more"
def build_model(args, facts):
    return Bag()
def forward(model, batch):
    ids, (pair,) = batch["inputs"]
    assert pair.names == ["text"] * len(ids)
    return model(ids, pair.mask)[0], batch["target"].labels
"""


class Ready(NamedTuple):
    scores: list
    inputs: list
    lines: int


READY = {
    "text": Ready(["test_accuracy", "test_macro_f1"], ["a small animal with fur", "", "Ελλάδα"], 3),
    "regression": Ready(
        ["test_rmse", "test_r2"], [SERIES / "tasks/sample_arrays/brightness.npz"], 2000
    ),
    "finetune": Ready(["test_accuracy"], [SERIES / "sample_data/images"], 3),
}


def with_task(directory, source):
    folder = directory / "series"
    if not folder.exists():
        shutil.copytree(SERIES, folder, ignore=shutil.ignore_patterns("runs", "__pycache__"))
    # Python may miss an edit within one second.
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    (folder / "task.py").write_text(source)
    return folder


def copy_of(script, directory, edits=None):
    """In a copy of its folder, with each key of `edits` replaced by its value."""
    folder, *inside = script.relative_to(ROOT).parts
    unwanted = shutil.ignore_patterns("runs", "__pycache__")
    shutil.copytree(ROOT / folder, directory / folder, ignore=unwanted, dirs_exist_ok=True)
    copy = directory.joinpath(folder, *inside)
    copy.write_text(edited(script.read_text(), edits or {}))
    return copy


def edited(source, edits):
    for old, new in edits.items():
        assert old in source, old
        source = source.replace(old, new)
    return source


def own_task(directory, *changes):
    return with_task(
        directory, "\n".join([(ROOT / "tests/fixtures/own_task.py").read_text(), *changes])
    )


def readme_block(first_line):
    blocks = re.findall(r"```python\n(.*?)```", (SERIES / "your-job.md").read_text(), re.DOTALL)
    return next(block for block in blocks if block.startswith(first_line))


def ready_task(name, directory):
    """The folder, and flags that make its job small."""
    folder, words = with_task(directory, (SERIES / f"tasks/{name}.py").read_text()), []
    if name == "finetune":
        words = [
            "--data",
            write_folders(directory / "photos", 30),
            "--image_size",
            32,
            "--lr",
            0.001,
        ]
    elif name == "text":
        words = ["--data", first_lines(SERIES / "tasks/sample_text/topics.csv", 758, directory)]
    return folder, words
