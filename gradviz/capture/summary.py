"""Summaries of values that are on the host, as NumPy arrays or plain numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..graph import Shape, Summary
from . import builders

MOST_VALUES = 64  # a larger tensor keeps statistics alone
CHUNK = 1 << 20  # the most elements converted at once, so that nothing large is copied


def summarize_values(shape: Shape, values: Sequence[complex]) -> Summary:
    """A small tensor, given as a flat list."""
    if not values:
        return Summary(shape, 0.0, finite=True, values=())
    imag = None
    if isinstance(values[0], complex):
        imag = tuple([value.imag for value in values])
        real = tuple([value.real for value in values])
        sizes = tuple(map(math.hypot, real, imag))
    else:
        sizes = real = tuple(values if type(values[0]) is float else map(float, values))
    low, high, norm = min(sizes), max(sizes), math.hypot(*sizes)
    if not math.isfinite(norm) and any(map(math.isnan, sizes)):
        low = high = math.nan
    return summarize_statistics(shape, low, high, norm, real, imag)


def summarize_statistics(
    shape: Shape | None,
    low: float,
    high: float,
    norm: float,
    values: tuple[float, ...] | None = None,
    imag: tuple[float, ...] | None = None,
) -> Summary:
    """The extremes tell whether all is finite: both are NaN if any element is."""
    finite = math.isfinite(low) and math.isfinite(high)
    if not finite:
        norm = math.nan if math.isnan(low) else math.inf
    return builders.summary(shape, norm, low, high, finite, values, imag)


def extremes_of(array: NDArray[Any]) -> tuple[float, float]:
    """Both are NaN if any element is. `min` and `max` say the same, but are slower to start."""
    return array.item(array.argmin()), array.item(array.argmax())


def summarize_array(array: NDArray[Any]) -> Summary:
    if array.size <= MOST_VALUES:
        return summarize_values(array.shape, array.ravel().tolist())
    lows, highs, norms = [], [], []
    chunks = np.nditer(array, flags=["external_loop", "buffered"], buffersize=CHUNK)
    with np.errstate(all="ignore"):
        for chunk in chunks:
            part = (np.abs(chunk) if array.dtype.kind == "c" else np.asarray(chunk)).astype(float)
            lows.append(part.min())
            highs.append(part.max())
            scale = max(-lows[-1], highs[-1]) or 1.0  # squares could overflow or vanish
            norms.append(scale * np.linalg.norm(part / scale))
    return summarize_statistics(
        array.shape, float(np.min(lows)), float(np.max(highs)), math.hypot(*norms)
    )
