"""The command-line conventions of every script."""

import argparse
import io
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .errors import fail

SAMPLE_DATA = Path(__file__).resolve().parents[1] / "sample_data"


def number(kind: type, allowed: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if math.isfinite(value := kind(text)) and allowed(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")

    return parse


count = number(int, lambda n: n > 0, "a whole number above 0")
whole = number(int, lambda n: 0 <= n < 2**62, "a whole number, 0 or more")
positive = number(float, lambda x: x > 0, "a number above 0")
non_negative = number(float, lambda x: x >= 0, "a number, 0 or more")
fraction = number(float, lambda x: 0 <= x < 1, "a number from 0 up to, but not including, 1")


class Formatter(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        silent = action.default is None or action.nargs == 0
        return f"{action.help}" + ("" if silent else " (default: %(default)s)")


class Parser(argparse.ArgumentParser):
    """Takes `--a_flag` and `--a-flag` alike, shows defaults, and reports a mistake in one line."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=Formatter, allow_abbrev=False)

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        dashed = [name.replace("_", "-") for name in names if name.startswith("--") and "_" in name]
        return super().add_argument(*names, *dashed, **options)

    def error(self, message: str) -> NoReturn:
        fail(f"{message}. See --help.", status=2)

    def add_device(self) -> None:
        self.add_argument("--device", default="auto", help="auto, cpu, or a type of accelerator")

    def add_timeout(self, seconds: float = 300) -> None:
        self.add_argument("--timeout", type=positive, default=seconds, help="most seconds to wait for a peer")

    def add_training(self, batch_size: int, dropout: float, rates: dict[str, float]) -> None:
        """Add what every training script takes. `rates` gives each optimizer's --lr, the default first."""
        out = Path("runs") / Path(sys.argv[0]).stem
        usual = ", ".join(f"{rate} for {name}" for name, rate in rates.items())
        self.add_argument("--out", type=Path, default=out, help="directory for the results")
        self.add_argument("--batch_size", type=count, default=batch_size, help="samples for each process")
        self.add_argument("--optimizer", choices=rates, default=next(iter(rates)), help="update rule")
        self.add_argument("--lr", type=positive, help=f"learning rate (default: {usual})")
        self.add_argument("--dropout", type=fraction, default=dropout, help="share of units to drop")
        self.add_argument("--seed", type=whole, default=0, help="fixes weights, data order and dropout")
        self.add_argument("--tensorboard", action="store_true", help="also log to OUT/tensorboard")
        self.add_device()
        self.set_defaults(rates=rates)

    def parse(self) -> argparse.Namespace:
        if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack the letters of a label or a path.
            sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
        if {"-h", "--help"} & set(sys.argv[1:]):
            self.parse_known_args()  # Intermixed parsing hides the positionals' defaults from the help.
        args = self.parse_intermixed_args()
        if rates := vars(args).pop("rates", None):
            args.lr = args.lr or rates[args.optimizer]
        return args
