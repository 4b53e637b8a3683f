"""Predict with a run, printing a line for each input. task.py says what an input is.

python predict.py runs/multigpu_torchrun sample_data/images --probabilities
"""

from argparse import Namespace
from pathlib import Path

import torch

import task
from support.reporting import add_output_arguments
from support.runtime import Parser, UsageError, one_line_errors, single_device
from support.saving import NOT_FACTS, load_run, load_weights


@one_line_errors
@torch.no_grad()
def main(args: Namespace) -> None:
    if not hasattr(task, "predict"):
        raise UsageError("task.py has no predict(model, args, facts, inputs). See your-job.md.")
    run, weights = load_run(args.run_dir, needs="settings")
    facts = {name: value for name, value in run.items() if name not in NOT_FACTS}
    # The task sees the settings that it was trained with, and then this command's own.
    settings = run["settings"] | vars(args)
    args = Namespace(**settings)
    args.predicting = True
    try:
        model = task.build_model(args, facts)
    except (AttributeError, KeyError) as error:
        raise UsageError(
            f"task.py cannot build a model from the run.json of {args.run_dir} ({error!r}). "
            "Use the task.py that trained it."
        ) from error
    load_weights(model, weights, args.run_dir)
    model.to(single_device(args.device)).eval()
    for line in task.predict(model, args, facts, args.inputs):
        print(line)


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("run_dir", type=Path, help="a run's --out, or a file in it such as best.pt")
    parser.add_argument(
        "inputs", nargs="+", help="what to predict for, such as image files or directories"
    )
    add_output_arguments(parser)
    parser.add_device()
    if hasattr(task, "add_prediction_arguments"):
        task.add_prediction_arguments(parser)
    return parser


if __name__ == "__main__":
    main(arguments().parse())
