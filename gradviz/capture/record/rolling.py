"""A recording with no `with` block, which can run for ever by keeping only its latest steps."""

import sys
import textwrap
import threading
from collections.abc import Iterator
from traceback import walk_stack, walk_tb
from types import FrameType, ModuleType
from typing import Any

from ...graph import Graph
from ...graph.words import describe_error
from ..source import is_user_file
from .closing import variables_of
from .drafts import PassDraft
from .recording import Session
from .values import Reading, is_nonfinite


class RollingSession(Session):
    """Records from now on. Names come from the frames that are live at the end, and `script`."""

    def __init__(self, script: ModuleType) -> None:
        # The frame is held to the end, so it has to be one that is not about to return.
        frames = [frame for frame, _ in walk_stack(sys._getframe())][::-1]
        super().__init__(next((f for f in frames if f.f_globals is vars(script)), frames[0]), None)
        self._script = script
        self._previous_step: list[PassDraft] = []

    def looks_healthy(self) -> bool:
        """Whether the step that has just ended is not worth diagnosing. Waits for the device."""
        with self._tape.lock:
            for recorder in self._recorders:
                recorder.safely(recorder.values.fetch)
            readings = (each for backward in self._step() for each in _outcome(backward))
            is_spoiled = any(map(is_nonfinite, readings))
            has_raised = any(backward.error for backward in self._step())
            return not (is_spoiled or has_raised or self._tape.is_full)

    def forget_earlier_steps(self) -> None:
        """The step that has just ended stays, since the next may trip over what it left."""
        with self._tape.lock:
            if step := self._step():
                self._tape.forget_before(step[0].began)
                self._previous_step = step

    def close(self, error: BaseException | None) -> Graph:
        """A step that an `error` cut short comes with the one before, which may explain it."""
        if error is None:
            self.forget_earlier_steps()
        frames = [frame for frame, _ in walk_stack(sys._getframe())][::-1]
        frames += [frame for frame, _ in walk_tb(error.__traceback__)] if error is not None else []
        return self.finish(None, self._variables(frames), error)

    def abandon(self) -> None:
        """In a forked child, where the lock may be held by a thread that no longer exists."""
        self._tape.lock = threading.RLock()
        self._tape.is_open = False
        self._undo.pop_all()  # the patches stay, and pass everything on

    def _note_ending(self, error: BaseException | None) -> None:
        if error is not None:
            self._tape.note(f"The step ended with {textwrap.shorten(describe_error(error), 200)}")

    def _step(self) -> list[PassDraft]:
        since = self._previous_step[-1].began if self._previous_step else -1
        return [each for each in self._tape.passes if each.began > since]

    def _variables(self, frames: list[FrameType]) -> dict[str, Any]:
        """Inner frames come first, and so win."""
        variables: dict[str, Any] = {}
        for frame in reversed(frames):
            if frame.f_globals is vars(self._script) or is_user_file(frame.f_code.co_filename):
                variables |= {k: v for k, v in variables_of(frame).items() if k not in variables}
        return variables | {k: v for k, v in vars(self._script).items() if k not in variables}


def _outcome(backward: PassDraft) -> Iterator[Reading | None]:
    """The loss, and the gradients that reached the leaves or, for `grad`, were sent anywhere."""
    yield from (node.outputs[at].value for node, at in backward.roots if at < len(node.outputs))
    for step in backward.steps:
        if step.node.is_leaf:
            yield from step.received
        elif backward.kind == "grad":
            yield from step.sent
