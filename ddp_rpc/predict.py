"""Print one label for each row of a table, in one process and without RPC.

python predict.py runs/main sample_data/topics.csv
"""

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from features import Bags, spelling_of
from hybrid_model import LocalModel
from labels import meaning
from support.reporting import add_output_arguments, class_lines
from support.runtime import Parser, UsageError, one_line_errors, single_device
from support.saving import load_run, load_weights
from table import Table, add_format_arguments, open_table


@one_line_errors
@torch.no_grad()
def main(args: Namespace) -> None:
    run, weights = load_run(args.run_dir, needs="columns")
    settings = Namespace(**run["settings"])
    columns = run["columns"]
    model = LocalModel(len(run["classes"]), settings).eval()
    load_weights(model, weights, args.run_dir)
    model.head.to(single_device(args.device))

    # A file without a header is laid out like the training file, with or without its label.
    if settings.no_header:
        args.no_header = True
    args.date_format = (args.date_format or []) + (run["settings"].get("date_format") or [])
    table = open_table(args.file, args, list(columns), narrowest=len(columns))
    if args.no_header:
        table.names = names_by_place(table, run)
    spelling = spelling_of(table, columns, args)
    spelling.decimal = spelling.decimal or run["settings"].get("decimal")

    with tempfile.TemporaryFile() as file:
        bags = Bags(table, columns, settings.table_rows, spelling, file)
        for rows in torch.arange(len(bags)).split(256):
            numbers = [str(row + 1) for row in rows.tolist()]
            logits = model(*bags.take(rows))
            for line in class_lines(logits, run["classes"], numbers, args.probabilities, args.csv):
                print(line)


def names_by_place(table: Table, run: dict[str, Any]) -> list[str]:
    layout = run["layout"]
    cells = len(table.names)
    if cells < len(layout) - 1 or table.filled > len(layout):
        raise UsageError(
            f"{table.path} has {cells} columns, and the training file had {len(layout)}. "
            "Give the same columns, with or without the label."
        )
    # An empty last column may be no more than a separator at the end of each line.
    place = layout.index(run["label"])
    labels = {"", *map(meaning, run["classes"])}
    if cells >= len(layout) and (
        table.filled == len(layout)
        or all(meaning(row.cells[place]) in labels for row in table.rows)
    ):
        return layout
    return [name for name in layout if name != run["label"]]


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("run_dir", type=Path, help="a run's --out, or a file in it such as best.pt")
    parser.add_argument("file", type=Path, help="a table with the run's feature columns")
    add_format_arguments(parser)
    add_output_arguments(parser)
    parser.add_device()
    return parser


if __name__ == "__main__":
    main(arguments().parse())
