"""One engine's share of a recording: the state that its observers have in common."""

from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from ...graph import Source
from .callsite import CallSites
from .drafts import Birth, Cut
from .modules import Modules, enclosing_module_of_line
from .nodes import Nodes
from .tap import Tap
from .tape import Tape
from .tensors import Tensors
from .threads import Whereabouts
from .values import Values
from .writes import Writes

T = TypeVar("T")


class Recorder:
    def __init__(self, tap: Tap, tape: Tape, sites: CallSites) -> None:
        self.tap, self.engine, self.tape, self.sites = tap, tap.engine, tape, sites
        self.here = Whereabouts()
        self.values = Values(tap)
        self.writes = Writes(tap.engine)
        self.tensors = Tensors(tape)
        self.nodes = Nodes(tap, tape, self.tensors, self.values, self.writes)
        self.modules = Modules(tap, tape, self.tensors)
        self.numbers_taken_out: dict[int, tuple[float, Cut]] = {}  # the latest, as by item()

    def safely(self, observe: Callable[..., T], *arguments: Any) -> T | None:
        """Every look at the user's program goes through here, so that none can disturb it."""
        tape = self.tape
        with tape.lock:
            if not tape.is_open:
                return None
            try:
                if tape.deaths:
                    tape.catch_up()
                return self.tap.quietly(observe, *arguments)
            except Exception as error:
                tape.note_failure(error)
                return None

    def source(self) -> Source | None:
        return self.sites.source(self.here.started_at)

    def birth(self, caller: FrameType) -> Birth:
        """The circumstances of the op that this thread has just run for `caller`."""
        module, run = self.here.module, self.tap.current_run()
        if run is None:
            source = self.sites.source(self.here.started_at, caller)
            if module is not None:
                module.lines.add(source)
            return Birth(self.here.stretch, source, module)
        running = run.running_node()
        cause = running.birth if running else Birth(None)
        if self.sites.is_recomputing():
            source = self.sites.source(cause.source, caller)
            module = module or enclosing_module_of_line(cause.module, source)
            return Birth(run.draft, source, module, run.draft, recomputed=True)
        source = self.sites.source(run.draft.source, caller)
        return Birth(run.draft, source, module or cause.module, run.draft)
