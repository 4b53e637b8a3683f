"""Check what a task's functions return: one model, one optimizer, losses, and totals."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..runtime import UsageError, map_tensors

TWO_OF_THEM = "For two that take turns, as in a GAN, start from recipes/gan.py."


def check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(
            f"build_model() returned a {type(model).__name__}. Return one nn.Module. {TWO_OF_THEM}"
        )


def check_optimizer(optimizer: Any) -> None:
    if not hasattr(optimizer, "param_groups"):
        raise UsageError(
            f"build_optimizer() returned a {type(optimizer).__name__}. Return one optimizer. "
            f"{TWO_OF_THEM} For a scheduler, use schedule(), or start from recipes/plateau.py."
        )


def check_losses(losses: Any, samples: int) -> torch.Tensor:
    """Require one loss for each sample. A mean would depend on how the ranks split the batch."""
    if not isinstance(losses, torch.Tensor) or losses.shape != (samples,):
        found = (
            f"shape {list(losses.shape)}"
            if hasattr(losses, "shape")
            else f"a {type(losses).__name__}"
        )
        raise UsageError(
            f"losses() returned {found} for a batch of {samples}. Return one loss for each sample, "
            'with reduction="none". For a loss on each token or pixel, return a pair: each '
            "sample's sum of them, and their count without any padding."
        )
    return losses


def losses_and_counts(result: Any, samples: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The counts are None for a task that has one loss for each sample."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        return check_losses(result, samples), None
    sums, counts = result
    if getattr(counts, "requires_grad", False):
        raise UsageError(f"losses() returned two losses. Add them up. {TWO_OF_THEM}")
    return check_losses(sums, samples), check_losses(counts, samples)


class PerSample:
    """In `totals`, a value that is kept for each sample and not added up, such as a prediction.

    It is a tensor with a row for each sample, or a list with anything for each.
    """

    def __init__(self, rows: torch.Tensor | list[Any]) -> None:
        self.parts = [map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), rows)]

    def then(self, later: "PerSample") -> "PerSample":
        both = PerSample([])
        both.parts = self.parts + later.parts  # Joined only once, at the end.
        return both

    def joined(self, name: str, samples: int) -> Any:
        if all(isinstance(part, list) for part in self.parts):
            rows: Any = [row for part in self.parts for row in part]
        else:
            try:
                rows = torch.cat([torch.as_tensor(part) for part in self.parts])
            except (RuntimeError, TypeError) as error:
                raise UsageError(
                    f"the batches of {name!r} in totals() do not join ({error}). Give PerSample "
                    "a tensor with rows of one shape, or a list."
                ) from error
        if len(rows) != samples:
            raise UsageError(
                f"totals() gave {name!r} {len(rows)} rows for {samples} samples. Give PerSample "
                "one for each sample."
            )
        return rows


def add_up(totals: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The sum of several results of task.totals, on the CPU and in 64 bits."""
    sums: dict[str, Any] = {}
    for part in totals:
        for name, value in part.items():
            if isinstance(value, PerSample):
                sums[name] = sums[name].then(value) if name in sums else value
                continue
            value = torch.as_tensor(value).detach().cpu()
            value = value.double() if value.is_floating_point() else value.long()
            if name in sums and sums[name].shape != value.shape:
                raise UsageError(
                    f"totals() gave {name!r} the shapes {list(sums[name].shape)} and "
                    f"{list(value.shape)}, which do not add up. Sum over the samples, or keep a "
                    "row for each with support.data.PerSample."
                )
            sums[name] = sums[name] + value if name in sums else value
    return sums


def join_samples(totals: Mapping[str, Any], samples: int) -> dict[str, Any]:
    """For task.scores: each PerSample becomes one tensor or list, in the order of adding up."""
    return {
        name: value.joined(name, samples) if isinstance(value, PerSample) else value
        for name, value in totals.items()
    }
