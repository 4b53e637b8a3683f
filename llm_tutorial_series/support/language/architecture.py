"""What support/ is told about the model, and what it finds out by building it without memory."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..runtime import UsageError
from .layouts import Layout


class Counts(NamedTuple):
    """Numbers of parameters."""

    layer: float  # The mean of the layers.
    total: int
    trained: int


class Sparsity(NamedTuple):
    """How a layer differs from a Llama's, for the estimates of arithmetic and memory."""

    unused_weights: int = 0  # By any one token.
    absent_weights: int = 0  # Those that a rank never gathers.
    more_activations: int = 0  # The numbers that are kept for each token.


@dataclasses.dataclass
class Architecture:
    """The model's class and its config's, and the tables at the top of the model's file."""

    model: Any
    config: Any
    families: dict[str, dict[str, Any]]
    settings: dict[str, Any]
    fingerprints: dict[str, list[float]]
    # The model's own sizes, for the small model that a fingerprint is taken of.
    small_shape: dict[str, Any] = dataclasses.field(default_factory=dict)
    sparsity: Callable[[dict[str, Any], Layout], Sparsity] = lambda _shape, _layout: Sparsity()

    @property
    def file(self) -> str:
        return f"{self.model.__module__}.py"

    @property
    def config_fields(self) -> list[str]:
        return [field.name for field in dataclasses.fields(self.config)]

    def build(self, shape: dict[str, Any]) -> nn.Module:
        return self.model(self.config(**shape))

    def outline(self, shape: dict[str, Any]) -> nn.Module:
        """The whole model, on the meta device."""
        with torch.device("meta"):
            model = self.build(shape)
        refuse_tensors_that_would_be_lost(model)
        return model

    def count(self, shape: dict[str, Any]) -> Counts:
        weights = dict(self.outline(shape).named_parameters())
        in_layers = sum(w.numel() for name, w in weights.items() if name.startswith("layers."))
        return Counts(
            layer=in_layers / shape["num_hidden_layers"],
            total=sum(weight.numel() for weight in weights.values()),
            trained=sum(weight.numel() for weight in weights.values() if weight.requires_grad),
        )


def refuse_tensors_that_would_be_lost(model: nn.Module) -> None:
    """`to_empty` gives memory only to parameters and buffers, and to each name its own."""
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                raise UsageError(
                    f"{prefix or 'the model'} keeps the tensor {name} as a plain attribute, where "
                    "it would never get a value. Use register_buffer, or nn.Parameter."
                )
    first_names: dict[torch.Tensor, str] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if first_names.setdefault(weight, name) != name:
            raise UsageError(
                f"{first_names[weight]} and {name} are one parameter, a tie that sharding or "
                "loading would break. Keep it in one module, as the tied embedding is."
            )


def part_of(name: str) -> str:
    """The layer, or the module at either end, that a tensor belongs to."""
    return re.sub(r"^(layers\.\d+|\w+).*", r"\1", name)


def hub_name(name: str) -> str:
    return name if name.startswith("lm_head.") else f"model.{name}"


def tensors_of(model: nn.Module | dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights, and the persistent buffers, by name. A dict is taken to be the weights."""
    if isinstance(model, dict):
        return model, {}
    state = model.state_dict(keep_vars=True)
    weights = {name: value for name, value in state.items() if isinstance(value, nn.Parameter)}
    buffers = {name: value for name, value in state.items() if name not in weights}
    return weights, buffers
