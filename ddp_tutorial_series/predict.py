"""Predict with a run, printing a line for each input. task.py says what an input is.

python predict.py runs/multigpu_torchrun sample_data/images --probabilities
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

import task
from support.cli import Parser, one_line_errors
from support.devices import single_device
from support.errors import UsageError
from support.finished_run import NOT_FACTS, RUN_HELP, load_run, load_weights
from support.predictions import add_output_arguments


@one_line_errors
@torch.no_grad()
def main(args: Namespace) -> None:
    run, weights = load_run(args.run_dir, needs="settings")
    facts = {name: value for name, value in run.items() if name not in NOT_FACTS}
    # The task sees the settings that it was trained with, under this command's own.
    args = Namespace(
        **{"probabilities": False, "csv": False} | run["settings"] | vars(args) | {"predicting": True}
    )
    try:
        model = task.build_model(args, facts)
    except (AttributeError, KeyError) as error:
        raise UsageError(
            f"task.py cannot build a model from the run.json of {args.run_dir} ({error!r}). "
            "Use the task.py that trained it."
        ) from error
    load_weights(model, weights, args.run_dir)
    model.to(single_device(args.device)).eval()
    for line in task.predict(
        model, args, facts, [str(each) for each in vars(args).get("inputs") or args.images]
    ):
        print(line)


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("run_dir", type=Path, help=RUN_HELP)
    parser.add_argument("inputs", nargs="+", help="what to predict for, such as image files or directories")
    add_output_arguments(parser)
    parser.add_device()
    if hasattr(task, "add_prediction_arguments"):
        task.add_prediction_arguments(parser)
    return parser


def __getattr__(name: str) -> Any:
    """For programs written when this script knew only images. They also pass `images` for `inputs`."""
    from support import image_predictions

    return getattr(image_predictions, name)


if __name__ == "__main__":
    main(arguments().parse())
