"""Parse a script's flags, and record which of them a resume may change."""

import argparse
import io
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .errors import fail
from .settings import RULES

SAMPLE_DATA = Path(__file__).resolve().parents[2] / "sample_data"


def number(kind: type, allowed: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if math.isfinite(value := kind(text)) and allowed(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")

    return parse


def up_to(most: int, least: int = 1) -> Callable[[str], int]:
    return number(int, lambda n: least <= n <= most, f"a whole number from {least} to {most:,}")


count = number(int, lambda n: 0 < n < 2**62, "a whole number above 0 and below 2**62")
whole = number(int, lambda n: 0 <= n < 2**62, "a whole number, 0 or more")
positive = number(float, lambda x: x > 0, "a number above 0")
non_negative = number(float, lambda x: x >= 0, "a number, 0 or more")
fraction = number(float, lambda x: 0 <= x < 1, "a number from 0 up to, but not including, 1")


class Formatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Keeps the lines of a script's docstring, and shows defaults."""


class Once(argparse.Action):
    """For a flag that names one input. argparse would drop all but the last in silence."""

    def __call__(
        self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        before = getattr(args, self.dest)
        if before is not self.default and before != value:
            parser.error(
                f"{flag} takes one value, but was given {before} and then {value}. Give it once"
            )
        setattr(args, self.dest, value)


class Extend(argparse.Action):
    """For a flag that takes a list. Unlike argparse's "extend", it replaces the default."""

    def __call__(
        self, parser: Any, args: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        before = getattr(args, self.dest)
        setattr(args, self.dest, values if before is self.default else [*before, *values])


class Parser(argparse.ArgumentParser):
    """Takes `--a_flag` and `--a-flag` alike, shows defaults, and reports a mistake in one line.

    A repeated flag drops no data: lists are joined, and a second path is refused. For any other
    flag, the last value wins. A resume refuses a change in any setting, unless it is declared with
    `may_change` or `per_node`.
    """

    def __init__(self, description: str | None) -> None:
        self.rules: dict[str, list[str]] = {"may_change": [], "per_node": [], "positional": []}
        self.memory_flags: list[str] = []
        self.rates: dict[str, float] = {}
        super().__init__(description=description, formatter_class=Formatter, allow_abbrev=False)

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        flags = [name[2:] for name in names if name.startswith("--")]
        spellings = [
            f"--{flag.replace(*swap)}" for flag in flags for swap in (("_", "-"), ("-", "_"))
        ]
        if flags and options.get("nargs") in ("+", "*"):
            options.setdefault("action", Extend)
        elif flags and (options.get("type") is Path or flags[0].endswith("data")):
            options.setdefault("action", Once)
        action = super().add_argument(*dict.fromkeys([*names, *spellings]), **options)
        if not action.option_strings:
            self.rules["positional"].append(action.dest)
        shown = action.help and argparse.SUPPRESS not in (action.help, action.default)
        if shown and (action.default is None or action.nargs == 0):
            action.help = f"{action.help}%(default).0s"  # Spares the reader "(default: None)".
        return action

    def error(self, message: str) -> NoReturn:
        fail(f"{message}. See --help.", status=2)

    def may_change(self, *names: str) -> None:
        """A resume may give these settings new values.

        Declare only those that loading a snapshot keeps.
        """
        self.rules["may_change"] += names

    def per_node(self, *names: str) -> None:
        """These may change too, and may differ between the nodes of a job, as a path may."""
        self.rules["per_node"] += names

    def uses_memory(self, *names: str) -> None:
        """--help ends with the advice to lower these."""
        self.memory_flags += [f"--{name}" for name in names]
        self.epilog = f"If memory runs out, lower {' or '.join(self.memory_flags)}."

    def add_device(self) -> None:
        self.add_argument("--device", default="auto", help="auto, cpu, or a type of accelerator")
        self.per_node("device")

    def add_timeout(self, seconds: float = 300) -> None:
        # Clocks overflow.
        span = number(float, lambda x: 0 < x <= 1e9, "a number above 0, and at most 1e9")
        self.add_argument(
            "--timeout", type=span, default=seconds, help="most seconds to wait for a process"
        )
        self.per_node("timeout")

    def add_workers(self, workers: int = 0) -> None:
        self.add_argument(
            "--workers", type=up_to(256, 0), default=workers, help="loader processes for each rank"
        )
        self.per_node("workers")
        self.uses_memory("workers")

    def add_resuming(self) -> None:
        self.add_argument(
            "--allow_changed_data", action="store_true", help="resume although the data differs"
        )
        self.per_node("allow_changed_data")

    def add_out(self) -> None:
        out = Path("runs") / Path(sys.argv[0]).stem
        self.add_argument(
            "--out", action="store", type=Path, default=out, help="directory for the results"
        )
        self.add_argument("--tensorboard", action="store_true", help="also log to OUT/tensorboard")
        self.per_node("out", "tensorboard")

    def add_run(self, batch_size: int = 32) -> None:
        """Add what every script that trains in epochs takes, whatever it trains."""
        self.add_out()
        self.add_argument(
            "--batch_size", type=count, default=batch_size, help="samples for each process"
        )
        self.add_argument(
            "--seed", type=whole, default=0, help="fixes weights, data order and dropout"
        )
        self.add_device()
        self.may_change("batch_size")
        self.uses_memory("batch_size")

    def add_optimizer(self, rates: dict[str, float]) -> None:
        """Add --optimizer and --lr.

        `rates` gives each optimizer's usual rate, the default one first.
        """
        self.rates = rates
        usual = ", ".join(f"{rate} for {name}" for name, rate in rates.items())
        self.add_argument(
            "--optimizer", choices=rates, default=next(iter(rates)), help="update rule"
        )
        self.add_argument("--lr", type=positive, help=f"learning rate (default: {usual})")
        self.may_change("lr")

    def add_training(self, batch_size: int, dropout: float, rates: dict[str, float]) -> None:
        """For a script that has its job built in: `add_run`, `add_optimizer` and --dropout."""
        self.add_run(batch_size)
        self.add_optimizer(rates)
        self.add_argument(
            "--dropout", type=fraction, default=dropout, help="fraction of units to drop"
        )
        self.may_change("dropout")

    def parse(self) -> argparse.Namespace:
        # The locale may lack the letters of a label or a path.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(
                encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace"
            )
        if {"-h", "--help"} & set(sys.argv[1:]):
            # Intermixed parsing hides the positionals' defaults from the help.
            self.parse_known_args()
        args = self.parse_intermixed_args()
        unset = [
            name for name, value in vars(args).items() if str(value) == str(self.get_default(name))
        ]
        for name, value in vars(args).items():
            # A shell leaves the ~ in --out=~/x.
            if isinstance(value, Path) and not os.path.lexists(value):
                setattr(args, name, Path(os.path.expanduser(value)))
        if self.rates:
            args.lr = args.lr or self.rates[args.optimizer]
        setattr(args, RULES, self.rules | {"unset": unset})
        return args
