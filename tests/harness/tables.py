"""Read a table, given as its content, the way ddp_rpc does."""

from argparse import Namespace

from features import load_splits
from table import LABEL_NAMES, read_table

DEFAULTS = dict(no_header=False, delimiter=None, quotes="auto", encoding=None, label=None, columns=None)


def read(tmp_path, content, **flags):
    (tmp_path / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / "table", Namespace(**DEFAULTS | flags), list(LABEL_NAMES))


def load(tmp_path, content, **flags):
    (tmp_path / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = DEFAULTS | dict(data=tmp_path / "table", test_data=None, table_rows=4096, seed=0)
    return load_splits(Namespace(**settings | flags))
