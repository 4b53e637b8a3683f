"""Read a table, given as its content, the way ddp_rpc does, and train on one in a plain loop."""

import json
from argparse import Namespace
from pathlib import Path

import torch
import torch.nn.functional as F

from features import load_splits
from hybrid_model import LocalModel
from support.data import shuffled_batches
from table import LABEL_NAMES, open_table

from .results import metrics

DEFAULTS = dict(no_header=False, quotes="auto", out="no run") | dict.fromkeys(
    ["delimiter", "encoding", "label", "columns", "kinds", "decimal", "date_format"]
)


def read(tmp_path, content, **flags):
    (tmp_path / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_table(tmp_path / "table", Namespace(**DEFAULTS | flags), list(LABEL_NAMES))


def load(tmp_path, content, **flags):
    (tmp_path / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = DEFAULTS | dict(data=tmp_path / "table", test_data=None, table_rows=4096, seed=0)
    return load_splits(Namespace(**settings | flags))


def in_one_process(out):
    args = Namespace(**json.loads((out / "run.json").read_text())["settings"])
    global_batch = args.batch_size * getattr(args, "trainers", metrics(out)[0]["world_size"])
    args.data, args.test_data = Path(args.data), args.test_data and Path(args.test_data)
    (train, _), facts = load_splits(args)
    model = LocalModel(len(facts["classes"]), args)
    optimizer = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}[args.optimizer](
        model.parameters(), args.lr
    )
    with torch.sparse.check_sparse_tensor_invariants():
        for epoch in range(1, args.epochs + 1):
            for samples in shuffled_batches(len(train), global_batch, args.seed, epoch):
                ids, offsets, labels = train.batch(samples)
                optimizer.zero_grad()
                F.cross_entropy(model(ids, offsets), labels).backward()
                optimizer.step()
    return model
