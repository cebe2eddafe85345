"""Counts the steps of a training loop, and measures those that are due."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from ...graph import Shape
from ...graph.flow import Flow
from ...graph.rank import Rank, Reduction
from ...graph.words import describe_error
from ..engine import Module, Tensor
from .history import History
from .probe import probe_for
from .step import Step

FAILURE_NOTE = "gradviz failed and stopped watching"
STEPS_PER_TRANSFER = 64

Stamps = list[tuple[Tensor | None, Hashable]]


class Watcher:
    """`on_step` is called after each measured step. Its failures, too, only end the watching."""

    def __init__(
        self, model: Module, optimizer: Any, scaler: Any, every: int, on_step: Callable[[], None]
    ) -> None:
        self._probe = probe_for(model, optimizer, scaler)
        self._model, self._every, self._on_step = model, every, on_step
        self._has_optimizer = optimizer is not None
        if next(iter(model.parameters()), None) is None:
            raise ValueError(
                f"This {type(model).__name__} has no parameters to watch. Layers kept in a plain "
                "list are not registered: use a ModuleList or a Sequential."
            )
        if self._has_optimizer and not self._optimized(dict(enumerate(model.parameters()))):
            raise ValueError(
                "The optimizer holds none of this model's parameters. Build it from "
                "model.parameters(), after any wrapping or sharding that replaces them."
            )
        self._lock = threading.RLock()
        self._history = History()
        self._rows: dict[str, int] = {}
        self._shapes: dict[int, Shape] = {}
        self._ever_optimized: set[int] = set()
        self._steps = 0
        self._begun: Step | None = None
        self._is_updating = False
        self._unread: list[Step] = []
        self._rank: Rank | None = None
        self._failure: str | None = None

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            try:
                undo.enter_context(self._probe.attached(self))
            except Exception as error:
                self._give_up(error)
            yield

    def flow(self) -> Flow:
        """All that was seen so far, without findings."""
        with self._guarded():
            self._read_steps()
        with self._lock:
            history, is_free = self._history, not self._has_optimizer
            tracks = [
                history.track(row, name, self._shapes[row], is_free or row in self._ever_optimized)
                for name, row in self._rows.items()
                if row < history.parameters
            ]
            return Flow(
                tuple(tracks),
                self._steps,
                "optimizer step" if self._has_optimizer else "backward call",
                self._every,
                self._every * history.stretch,
                history.skipped,
                history.nonfinite_from,
                self._rank,
                notes=(self._failure,) if self._failure else (),
            )

    # What the probe reports

    def backward_begins(self) -> Stamps:
        with self._guarded():
            return [] if self._failure else self._stamps()
        return []

    def backward_ended(self, token: Stamps) -> None:
        """A call that left every `.grad` as it was belongs to some other model."""
        is_step = False
        with self._guarded():
            now = [] if self._failure else self._stamps()
            is_step = [(id(g), v) for g, v in token] != [(id(g), v) for g, v in now]
        if is_step:
            self.update_begins()
            self.update_ended()

    def update_begins(self) -> None:
        self._is_updating, self._begun = True, None
        if not self._failure and self._steps % self._every == 0:
            with self._guarded():
                self._begun = self._begin()

    def update_ended(self) -> None:
        if not self._is_updating or self._failure:  # a subclass's step may call its parent's
            return
        step, self._begun, self._is_updating = self._begun, None, False
        self._steps += 1
        if step is not None:
            with self._guarded():
                step.measure_update()
                self._unread.append(step)
                if not self._probe.is_waiting() or len(self._unread) >= STEPS_PER_TRANSFER:
                    self._read_steps()
                self._on_step()

    # Measuring

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock, self._probe.engine.looking(), np.errstate(all="ignore"):
                yield
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._unread.clear()
        self._failure = self._failure or (
            f"{FAILURE_NOTE} at step {self._steps:,}: {describe_error(error)}"
        )

    def _stamps(self) -> Stamps:
        """Each gradient itself is held, so that no new one can take its id."""
        grads = (parameter.grad for parameter in self._model.parameters())
        return [(grad, None if grad is None else self._probe.version(grad)) for grad in grads]

    def _begin(self) -> Step:
        # Looked up anew each time: sharding and lazy modules swap parameters, and models grow.
        parameters = {}
        for name, parameter in self._model.named_parameters():
            if (shape := self._probe.shape(parameter)) is not None:
                row = self._rows.setdefault(name, len(self._rows))
                parameters[row], self._shapes[row] = parameter, shape
        optimized = self._optimized(parameters) if self._has_optimizer else set()
        self._ever_optimized |= optimized
        return Step(self._probe, self._steps, parameters, optimized, self._note_rank())

    def _optimized(self, parameters: dict[int, Tensor]) -> set[int]:
        held = set(map(id, self._probe.optimized()))
        return {row for row, parameter in parameters.items() if id(parameter) in held}

    def _note_rank(self) -> Reduction | None:
        if (found := self._probe.rank()) is None:
            return None
        index, world_size, reduction = found
        is_steady = self._rank is None or self._rank.reduction == reduction
        self._rank = Rank(index, world_size, reduction if is_steady else "mixed")
        return reduction

    def _read_steps(self) -> None:
        while self._unread:
            self._history.add(*self._unread.pop(0).read())
