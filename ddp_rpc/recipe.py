"""What main.py and all_to_all.py share: their flags and their optimizers."""

from pathlib import Path

import torch

from kinds import KINDS, name_and_kind
from support.runtime import SAMPLE_DATA, Once, Parser, count, fraction, up_to
from table import add_format_arguments

# Adam takes no sparse gradients.
OPTIMIZERS = {"adagrad": torch.optim.Adagrad, "sgd": torch.optim.SGD}


def add_arguments(parser: Parser) -> None:
    rows = up_to(2**32 - 1, least=1024)
    parser.add_argument(
        "--data", type=Path, default=SAMPLE_DATA / "topics.csv", help="CSV or TSV, gzipped or not"
    )
    parser.add_argument(
        "--test_data", type=Path, help="held-out table (default: a fifth of --data)"
    )
    parser.add_argument(
        "--label", action=Once, help="column to predict (default: label, class, category or target)"
    )
    parser.add_argument(
        "--columns", nargs="+", help="columns to predict it from (default: all others)"
    )
    parser.add_argument(
        "--kinds", nargs="+", type=name_and_kind, help=f"COLUMN=KIND, from {', '.join(KINDS)}"
    )
    add_format_arguments(parser)
    parser.add_argument("--epochs", type=count, default=5, help="epochs to train in all")
    parser.add_argument(
        "--table_rows", type=rows, default=2**17, help="rows that features are hashed to"
    )
    parser.add_argument("--embedding_dim", type=up_to(65_536), default=64, help="numbers in a row")
    parser.add_argument("--dropout", type=fraction, default=0.3, help="fraction of units to drop")
    parser.add_run(batch_size=32)
    parser.add_optimizer({"adagrad": 0.1, "sgd": 2.0})
    parser.add_timeout()
    parser.add_resuming()
    parser.uses_memory("table_rows", "embedding_dim")
    parser.may_change("dropout", "epochs")
    # A resume compares the data that these give, and a server needs none of them.
    parser.per_node(
        "data", "test_data", "label", "columns", "no_header", "delimiter", "quotes", "encoding"
    )
    parser.per_node("decimal", "date_format")
