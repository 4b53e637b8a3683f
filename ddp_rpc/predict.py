"""Print one label for each row of a table, in one process and without RPC.

python predict.py runs/main sample_data/topics.csv
"""

from argparse import Namespace
from pathlib import Path

import torch

from features import Bags
from hybrid_model import LocalModel
from support.cli import Parser
from support.devices import single_device
from support.errors import UsageError, one_line_errors
from support.finished_run import RUN_HELP, load_run, load_weights
from table import add_format_arguments, read_table


@one_line_errors
@torch.no_grad()
def main(args: Namespace) -> None:
    run, weights = load_run(args.run_dir, needs="columns")
    settings, columns = Namespace(**run["settings"]), run["columns"]
    model = LocalModel(len(run["classes"]), settings).eval()
    load_weights(model, weights, args.run_dir)
    model.head.to(single_device(args.device))

    # A file without a header is laid out like the training file, with or without its label.
    if settings.no_header:
        args.no_header = True
    table = read_table(args.file, args, list(columns), narrowest=len(columns))
    if args.no_header:
        layout = run["layout"]
        if len(table.names) == len(layout) - 1:
            table.names = [name for name in layout if name != run["label"]]
        elif len(table.names) == len(layout):
            table.names = layout
        else:
            raise UsageError(
                f"{args.file} has {len(table.names)} columns, and the training file had {len(layout)}. "
                "Give the same columns, with or without the label."
            )

    bags = Bags(table, columns, settings.table_rows)
    for rows in torch.arange(len(bags)).split(256):
        print("\n".join(run["classes"][number] for number in model(*bags.take(rows)).argmax(dim=1).tolist()))


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("run_dir", type=Path, help=RUN_HELP)
    parser.add_argument("file", type=Path, help="a table with the run's feature columns")
    add_format_arguments(parser)
    parser.add_device()
    return parser


if __name__ == "__main__":
    main(arguments().parse())
