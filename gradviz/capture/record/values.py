"""Readings of tensors, which stay on their device until someone asks for them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ...graph import Shape, Summary
from .. import builders
from ..engine import Layout, Tensor
from ..summary import MOST_VALUES

if TYPE_CHECKING:
    from .tap import Tap

_MOST_PENDING = 10_000  # each holds a little memory on its device


class Pending:
    """A summary that is on its way from a device."""

    __slots__ = ("_summary",)

    def __init__(self, summary: Callable[[], Summary]) -> None:
        self._summary: Summary | Callable[[], Summary] = summary

    def wait(self) -> Summary:
        if not isinstance(self._summary, Summary):
            self._summary = self._summary()
        return self._summary


Reading = Summary | Pending
Ready = TypeVar("Ready", bound=Summary | None)


def summary_of(reading: Pending | Ready) -> Summary | Ready:
    """Unless its tensor was on the host, this waits for the device."""
    return reading.wait() if isinstance(reading, Pending) else reading


def is_nonfinite(reading: Reading | None) -> bool:
    return reading is not None and summary_of(reading).finite is False


class Values:
    def __init__(self, tap: Tap) -> None:
        self._reader, self._extremes = tap.engine.reader(), tap.extremes
        self._is_on_host = tap.is_on_host
        self._pending: list[Pending] = []

    def read(self, tensor: Tensor) -> Reading:
        summary = self._reader.read(tensor)
        return summary() if self._is_on_host(tensor) else self._postponed(summary)

    def reshaped(self, whole: Reading, shape: Shape) -> Reading:
        """The same statistics, for another view of the same elements."""
        if isinstance(whole, Summary):
            return _with_shape(whole, shape)
        return self._postponed(lambda: _with_shape(whole.wait(), shape))

    def read_if_small(self, tensor: Tensor, layout: Layout) -> Reading | None:
        is_small = layout.shape is not None and 0 <= math.prod(layout.shape) <= MOST_VALUES
        return self.read(tensor) if is_small else None

    def read_extremes(self, tensor: Tensor, layout: Layout) -> Reading | None:
        """Enough to tell inf and NaN, for the cost of one reduction."""
        extremes = self._extremes(tensor) if "float" in (layout.dtype or "") else None
        if extremes is None:
            return None
        if isinstance(extremes, tuple):
            return _range(layout.shape, *extremes)
        pair = self.read(extremes)
        return Pending(lambda: _range(layout.shape, summary_of(pair).min, summary_of(pair).max))

    def fetch_if_many(self) -> None:
        if len(self._pending) > _MOST_PENDING:
            self.fetch()

    def fetch(self) -> None:
        """Bring all readings to the host, in one transfer per device."""
        pending, self._pending = self._pending, []
        for reading in pending:
            reading.wait()

    def _postponed(self, summary: Callable[[], Summary]) -> Reading:
        reading = Pending(summary)
        self._pending.append(reading)
        return reading


def _with_shape(whole: Summary, shape: Shape) -> Summary:
    return builders.summary(shape, whole.norm, whole.min, whole.max, whole.finite)


def _range(shape: Shape | None, low: float | None, high: float | None) -> Summary:
    if low is None or high is None:
        return Summary(shape)
    return builders.summary(shape, None, low, high, math.isfinite(low) and math.isfinite(high))
