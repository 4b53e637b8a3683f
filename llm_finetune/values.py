"""JSON values that remember how they were written, and the limits for a row of them."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from support.runtime import UsageError

MOST_CHARACTERS = 8_000_000  # About two million tokens.
MOST_TURNS = 2_000
TOO_LONG = f"it has more than {MOST_CHARACTERS:,} characters, which is the limit. Split it"


class Number(float):
    """A reply of 2.50 is learned as 2.50."""

    written: str


class Arguments(dict):
    """A call's arguments that came as JSON text."""

    written: str


def number(written: str) -> Number:
    value = Number(written)
    value.written = written
    return value


def with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last value of a key, and drop the others."""
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UsageError(f"an object has the key {key!r} twice. Keep one")
    return value


DECODER = json.JSONDecoder(parse_float=number, object_pairs_hook=with_unique_keys)


def parsed(value: Any, name: str) -> Any:
    """For a list or an object that may be held as JSON text, as in a CSV."""
    try:
        return DECODER.decode(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise UsageError(f"{name} should be JSON, and is {value!r:.60} ({error.msg})") from None


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.written
    if isinstance(value, int | float):
        return json.dumps(value)
    raise UsageError(f"{name} should be text, and is {value!r:.60}")


def as_json(value: Any) -> str:
    return value.written if isinstance(value, Arguments) else json.dumps(value, ensure_ascii=False)


def texts_in(value: Any) -> Iterator[str]:
    """Every key, string and number. Templates spell true, false and null in several ways."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value)
