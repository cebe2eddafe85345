"""The `with` block: taps go in when it begins, and come out however it ends."""

import contextlib
import sys
import threading
from collections.abc import Mapping
from types import FrameType, TracebackType
from typing import Any, Self

from ...graph import Graph
from ...graph.words import describe_error
from ..engine import Module, engines_in_use
from ..patching import collector_paused, collector_slowed
from .callsite import CallSites
from .closing import take_last_look, variables_of
from .freeze import freeze
from .ranks import notice_ending
from .recorder import Recorder
from .tap import engines_imported, engines_to_tap, tap_of
from .tape import Tape
from .threads import threads_followed

# The taps see the whole process, so there is room for only one recording.
_only_one = threading.Lock()


class Recording:
    """Records the block that it is entered around; `graph` is the result.

    Names are looked for in `variables`, or else in the frame that holds the `with`.
    """

    def __init__(
        self, model: Module | None = None, variables: Mapping[str, Any] | None = None
    ) -> None:
        if model is not None and not any(each.is_module(model) for each in engines_in_use()):
            raise TypeError(
                f"model= should be a Module, but is a {type(model).__name__}. Leave it out to "
                "record plain tensors and functions."
            )
        self._model, self._variables = model, variables
        self._session: Session | None = None
        self._graph: Graph | None = None

    @property
    def graph(self) -> Graph:
        """All that happened in the block, also if it raised."""
        if self._graph is None:
            raise RuntimeError(
                "There is no graph until the block has ended. Read rec.graph after "
                "`with gradviz.record() as rec:`, outside its indentation."
            )
        return self._graph

    def __enter__(self) -> Self:
        if self._graph is not None:
            raise RuntimeError("This recording is over. Call gradviz.record() for a new one.")
        self._session = Session(sys._getframe(1), self._model)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        session, model, variables = self._session, self._model, self._variables
        self._session = self._model = self._variables = None
        if session is not None:
            self._graph = session.finish(model, variables, error)


class Session:
    """Records from when it is made until `finish`. `frame` is the one that holds the `with`."""

    def __init__(self, frame: FrameType, model: Module | None) -> None:
        self._frame, self._tape = frame, Tape()
        sites = CallSites(frame.f_code.co_filename)
        self._engines = engines_to_tap()
        self._recorders: list[Recorder] = []
        if not _only_one.acquire(blocking=False):
            raise RuntimeError(
                "gradviz is already recording, and recordings cannot nest or overlap. Remove the "
                "inner record() or %%gradviz: the outer one sees all that it would."
            )
        with contextlib.ExitStack() as undo:
            undo.callback(_only_one.release)
            undo.enter_context(collector_slowed())
            undo.enter_context(threads_followed(self._recorders))
            for name in self._engines:
                try:
                    recorder = Recorder(tap_of(name), self._tape, sites)
                    if recorder.engine.is_module(model):
                        recorder.safely(recorder.modules.draft, model)
                    undo.enter_context(recorder.tap.installed(recorder))
                except Exception as failure:  # the block still runs, with this engine unrecorded
                    self._tape.note_failure(failure)
                else:
                    self._recorders.append(recorder)
            self._undo = undo.pop_all()

    def finish(
        self, model: Module | None, variables: Mapping[str, Any] | None, error: BaseException | None
    ) -> Graph:
        tape = self._tape
        self._undo.close()
        with tape.lock, collector_paused():
            try:
                self._note_ending(error)
                found = variables_of(self._frame) if variables is None else variables
                for recorder in self._recorders:
                    recorder.safely(take_last_look, recorder, model, found)
                    recorder.safely(notice_ending, recorder)
                return freeze(tape, error)
            except Exception as failure:
                tape.note_failure(failure)
                return Graph((), (), notes=tuple(tape.notes()), recorded=True)
            finally:
                tape.close()
                self._recorders.clear()  # while the collector is paused, or it would scan them all
                del self._frame

    def _note_ending(self, error: BaseException | None) -> None:
        if error is not None:
            described = describe_error(error)
            if all(each.error != described for each in self._tape.passes):
                self._tape.note(f"The block ended with {described}")
        for name in engines_imported():
            if name not in self._engines:
                self._tape.note(
                    f"{name} was first imported inside the block, too late to be recorded. "
                    "Import it before."
                )
