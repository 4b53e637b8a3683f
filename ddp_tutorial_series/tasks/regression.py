"""Predict numbers from the arrays in an .npz file. To use it, copy it over task.py.

    python single_gpu.py --data arrays.npz      # From np.savez("arrays.npz", x=inputs, y=targets)

It shows a TensorDataset, scaling that travels with the model, and RMSE and R².
"""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from support.data import Data, read_arrays
from support.reporting import earlier_facts, one_cycle
from support.runtime import SAMPLE_DATA, Parser, UsageError, fraction, say, up_to

SAMPLE = SAMPLE_DATA.parent / "tasks/sample_arrays/brightness.npz"


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--data", type=Path, default=SAMPLE, help=".npz file, with a row for each sample"
    )
    parser.add_argument("--test_data", type=Path, help="held-out file (default: a fifth of --data)")
    parser.add_argument("--x", default="x", help="the array of inputs")
    parser.add_argument("--y", default="y", help="the array of targets")
    parser.add_argument(
        "--hidden_size", type=up_to(65_536), default=128, help="units in each of two layers"
    )
    parser.add_argument("--dropout", type=fraction, default=0.1, help="fraction of units to drop")
    parser.add_optimizer({"adam": 0.003, "sgd": 0.02})
    parser.set_defaults(total_epochs=20)
    parser.may_change("dropout")
    parser.uses_memory("hidden_size")
    parser.per_node("data", "test_data")


def scaled(values: torch.Tensor, facts: dict[str, Any], name: str) -> torch.Tensor:
    """Scale in float64, because float32 would round large numbers such as timestamps."""
    mean, spread = torch.tensor(facts[name], dtype=torch.float64)
    if values.shape[1] != len(mean):
        raise UsageError(
            f"{name} has {values.shape[1]} numbers a row, and {len(mean)} in training. Give as "
            "many."
        )
    return ((values - mean) / spread).float()


def load_data(args: Namespace) -> Data:
    train = read_arrays(args.data, [args.x, args.y])
    if args.test_data:
        test = read_arrays(args.test_data, [args.x, args.y])
    else:
        order = torch.randperm(len(train[0]), generator=torch.Generator().manual_seed(args.seed))
        test = [array[order[: len(order) // 5]] for array in train]
        train = [array[order[len(order) // 5 :]] for array in train]
    rows, inputs = train[0].shape
    targets = train[1].shape[1]
    say(
        f"{rows} + {len(test[0])} rows | {inputs} inputs in {args.x!r} | {targets} targets in "
        f"{args.y!r}"
    )

    facts = {}
    for name, array in zip("xy", train, strict=True):  # From the training rows alone.
        spread = array.std(dim=0, correction=0)
        facts[name] = [array.mean(dim=0).tolist(), spread.where(spread > 0, 1).tolist()]
        facts[name] = earlier_facts(args).get(name, facts[name])  # With --allow_changed_data.
    splits = [TensorDataset(scaled(x, facts, "x"), scaled(y, facts, "y")) for x, y in (train, test)]
    return Data(splits[0], splits[1], facts=facts)


class Regressor(nn.Sequential):
    """From scaled inputs to scaled targets.

    `spread` takes an error back to the targets' own units.
    """

    spread: torch.Tensor

    def __init__(self, inputs: int, spread: list[float], args: Namespace) -> None:
        width = args.hidden_size
        hidden = [nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width), nn.GELU()]
        super().__init__(*hidden, nn.Dropout(args.dropout), nn.Linear(width, len(spread)))
        self.register_buffer("spread", torch.tensor(spread))


def build_model(args: Namespace, facts: dict[str, Any]) -> nn.Module:
    return Regressor(len(facts["x"][0]), facts["y"][1], args)


def build_optimizer(args: Namespace, model: nn.Module) -> torch.optim.Optimizer:
    kind = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[args.optimizer]
    return kind(model.parameters(), lr=args.lr, fused=True)


def schedule(args: Namespace, done: float) -> float:
    return one_cycle(done)


def losses(model: nn.Module, batch: Any) -> torch.Tensor:
    x, y = batch
    return (model(x) - y).square().mean(dim=1)


def totals(model: Regressor, batch: Any) -> dict[str, torch.Tensor]:
    """R² needs the variance of all the targets, which follows from sums of y and y²."""
    x, y = batch
    errors = (model(x) - y).square().sum(dim=0)
    return {
        "errors": errors,
        "in units": errors * model.spread**2,
        "y": y.sum(dim=0),
        "y²": y.square().sum(dim=0),
    }


def scores(totals: dict[str, torch.Tensor], count: int) -> dict[str, float]:
    variation = totals["y²"] - totals["y"].square() / count
    return {
        "test_loss": totals["errors"].mean().item() / count,
        "test_rmse": (totals["in units"].mean() / count).sqrt().item(),
        "test_r2": (1 - totals["errors"] / variation).mean().item(),
    }


def predict(
    model: nn.Module, args: Namespace, facts: dict[str, Any], inputs: list[str]
) -> Iterable[str]:
    """`inputs` are .npz files.

    Each of their rows gets a line, with commas between several targets.
    """
    if args.probabilities:
        raise UsageError("a regression has no probabilities. Leave out --probabilities.")
    device = next(model.parameters()).device
    mean, spread = torch.tensor(facts["y"], dtype=torch.float64)
    for path in inputs:
        (x,) = read_arrays(Path(path), [args.x])
        for rows in scaled(x, facts, "x").split(1024):
            for row in (model(rows.to(device)).cpu() * spread + mean).tolist():
                yield ",".join(f"{number:.10g}" for number in row)
