"""Put a function of ours in the place of one of PyTorch's."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

TORCH_MODULES: list[dict[str, Any]] = []


def replace(owner: Any, name: str, new: Any) -> None:
    """Also in every module of torch that has imported the old one by name."""
    old = getattr(owner, name, None)
    setattr(owner, name, new)
    if old is None or not isinstance(owner, ModuleType):
        return
    if not TORCH_MODULES:
        names = [name for name in sys.modules if name.partition(".")[0] == "torch"]
        TORCH_MODULES.extend(getattr(sys.modules[name], "__dict__", {}) for name in names)
    for variables in TORCH_MODULES:
        if variables.get(name) is old:
            variables[name] = new


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """A call of `owner.name(...)` becomes `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    replace(owner, name, wrapped)
