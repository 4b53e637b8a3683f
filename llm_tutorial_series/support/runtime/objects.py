"""Find an object that a user's code has made, wherever it keeps it."""

import gc
from collections.abc import Callable
from typing import Any


def any_alive(kind: type, wanted: Callable[[Any], Any]) -> bool:
    def found() -> bool:
        return any(issubclass(type(each), kind) and wanted(each) for each in gc.get_objects())

    if not found():
        return False
    gc.collect()  # It may be garbage.
    return found()
