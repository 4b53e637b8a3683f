"""Bring pixels of 16 or 32 bits, or floats, to 8 bits, on one scale for a whole data set.

Levels give the values that become black and white, for integer ("I") and for float ("F") images.
"""

from typing import Any

import numpy as np

USUAL = {"I": [0, 65536], "F": [0, 256]}
WHITES = {"I": [2**8, 2**10, 2**12, 2**14, 2**16], "F": [1, 256]}


def to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = (values.astype(np.float64) - black) * (256 / (white - black))
    return np.nan_to_num(scaled).clip(0, 255).astype(np.uint8)


def choose_levels(kind: str, values: np.ndarray) -> list[float]:
    """The smallest usual range that holds these values.

    If they use little of it, the range of their bulk.
    """
    if not (values := values[np.isfinite(values)].astype(np.float64)).size or not np.ptp(values):
        return list(USUAL[kind])
    low, high = np.quantile(values, [0.002, 0.998]).tolist()
    white = next(
        (white for white in WHITES[kind] if values.max() < white + (white == 1) * 1e-6), None
    )
    if white and values.min() >= 0 and (high - low > white / 8 or low == high):
        return [0, white]
    return [low, high] if low < high else [values.min().item(), values.max().item()]


def fits(values: np.ndarray, black: float, white: float) -> bool:
    """Whether the levels neither cut off much of this picture, nor leave a mere few greys of it."""
    values = values[np.isfinite(values)]
    span = white - black
    if not values.size:
        return False
    if np.mean((values < black - span) | (values > white + span)) > 0.05:
        return False
    return len(np.unique(to_bytes(values, black, white))) > 4 or len(np.unique(values)) <= 32


def describe(levels: dict[str, Any]) -> str:
    return ", ".join(
        f"black at {black:g} and white at {white:g}" for black, white in levels.values()
    )
