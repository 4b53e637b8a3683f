"""A run's settings: how they are recorded, and which of them a resume may change."""

import json
from argparse import Namespace
from typing import Any

from .errors import UsageError

RULES = "_rules"  # Where, in the parsed arguments, Parser leaves what was declared about the flags.


def recorded(args: Namespace) -> dict[str, Any]:
    """As plain values, which are the same after a trip through run.json or a snapshot."""
    return json.loads(
        json.dumps({k: v for k, v in vars(args).items() if k != RULES}, default=as_plain)
    )


def as_plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    # A function's own text holds its address.
    return getattr(value, "__qualname__", None) or str(value)


def declared(args: Namespace, rule: str) -> list[str]:
    return getattr(args, RULES, {}).get(rule, [])


def changes_since(saved: dict[str, Any], now: dict[str, Any], args: Namespace) -> list[str]:
    """Describe each change that is allowed.

    Any other is refused, because the snapshot might undo it.
    """
    allowed = declared(args, "may_change") + declared(args, "per_node")
    notes = []
    for name, value in (dict.fromkeys(saved) | now).items():
        before = saved.get(name)
        flag = name if name in declared(args, "positional") else f"--{name}"
        # A flag that the script has gained since, and that nobody has given, is no change.
        if json.dumps(before) == json.dumps(value) or (
            name not in saved and name in declared(args, "unset")
        ):
            continue
        if name in now and name not in allowed:
            raise UsageError(
                f"was saved with {flag} {before}, not {value}. "
                "Go back to that, or choose another --out. "
                f'If it may change in mid-run, declare parser.may_change("{name}").'
            )
        if name in now:
            notes.append(f"{flag} was {before}, and is now {value}.")
        elif before:
            notes.append(f"{flag} was {before}, and this script has no such setting.")
    return notes
