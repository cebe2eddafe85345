"""All that has been recorded so far, kept within a bound."""

import collections
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ...graph import Rank, words
from ...graph.words import describe_error
from .drafts import (
    NodeDraft,
    PassDraft,
    RegistrationDraft,
    Sample,
    SavedDraft,
    StepDraft,
    TensorDraft,
)
from .memory import Account

T = TypeVar("T")

MOST_NODES = 50_000
MOST_STEPS = 100_000
STRETCH = 3  # of both limits, for a graph that is too large to leave anything to drop
FAILURE_NOTE = "gradviz failed while recording"
_MOST_NOTES = 20
_MOST_REGISTRATIONS = 5_000


class _Watch(weakref.ref[Any]):
    __slots__ = ("argument", "react")
    react: Callable[[Any], object]
    argument: Any


class Tape:
    """Shared by all engines and threads. Whoever writes to it holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_open = True
        self.is_full = False
        self.nodes: list[NodeDraft] = []
        self.passes: list[PassDraft] = []
        self.samples: list[Sample] = []
        self.bystanders: dict[TensorDraft, None] = {}  # parameters and leaves, with a node or not
        self._stretch = 1
        self.registrations = collections.deque[RegistrationDraft](maxlen=_MOST_REGISTRATIONS)
        self.raised: tuple[str, TensorDraft] | None = None  # an op's error, and its first tensor
        self.rank: Rank | None = None
        self.unreduced: list[TensorDraft] = []  # parameters that DDP still waits for
        self.account = Account()
        self.steps = 0
        self.passes_running = 0
        self.tick = itertools.count().__next__
        self._notes: dict[str, None] = {}
        self._dropped_nodes = self._dropped_passes = 0
        self._watched: dict[int, _Watch] = {}
        self.deaths: collections.deque[Any] = collections.deque()
        self._on_death = self.deaths.append

    def note(self, text: str) -> None:
        if len(self._notes) < _MOST_NOTES:
            self._notes[text] = None

    def note_failure(self, error: Exception) -> None:
        self.note(f"{FAILURE_NOTE}, so this graph may be incomplete: {describe_error(error)}")

    def notes(self) -> Iterator[str]:
        if self._dropped_nodes or self._dropped_passes:
            yield (
                f"To bound memory, the oldest {words.count(self._dropped_nodes, 'node')} and "
                f"{words.count(self._dropped_passes, 'pass')} were dropped."
            )
        yield from self._notes

    def sample(self, node: NodeDraft | None = None, step: StepDraft | None = None) -> None:
        self.samples.append((self.tick(), self.account.total, node, step))

    def free(self, saved: SavedDraft) -> None:
        self.account.release(saved.held)
        saved.held = ()
        if saved.state in ("live", "packed"):
            saved.state = "freed"

    def on_death(self, thing: Any, react: Callable[[T], object], argument: T) -> weakref.ref[Any]:
        """Call `react(argument)` at the first `catch_up` after `thing` dies.

        A death can come at any moment on any thread, so at that moment it is only queued.
        """
        watch = _Watch(thing, self._on_death)
        watch.react, watch.argument = react, argument
        self._watched[id(watch)] = watch
        return watch

    def catch_up(self) -> None:
        before = self.account.total
        while self.deaths:
            watch = self._watched.pop(id(self.deaths.popleft()))
            watch.react(watch.argument)
        if self.account.total != before:
            self.sample()

    def make_room(self, nodes: int = 0) -> bool:
        """Whether `nodes` more will fit, if need be after dropping the older half of the past."""
        if self.is_full or self._fits(nodes):
            return not self.is_full
        if self.passes_running and self._fits(nodes, share=2):
            return True  # the pass in hand is kept whole
        if not self.passes_running:
            self._drop_before(self._halfway())
        if not self._fits(nodes, share=0.9):
            self._stretch = STRETCH
        if not self._fits(nodes, share=0.9):
            self.is_full = True
            self.note(
                f"Recording stopped early: more than {MOST_NODES * STRETCH:,} nodes were alive at "
                "once, or nearly so. Later ops and passes were dropped. Record fewer steps."
            )
        return not self.is_full

    def forget_before(self, time: int) -> None:
        """Drop the past on purpose, which is no loss to be noted."""
        dropped = self._dropped_nodes, self._dropped_passes
        self.catch_up()
        self._drop_before(time)
        self._dropped_nodes, self._dropped_passes = dropped

    def close(self) -> None:
        self.is_open = False
        for watch in self._watched.values():
            del watch.react  # its owner holds the watch in turn
        self._watched.clear()
        self.deaths.clear()
        self.bystanders.clear()
        self.registrations.clear()
        self._drop_all(self.nodes, self.passes)
        self.nodes, self.passes, self.samples = [], [], []

    def _fits(self, nodes: int, share: float = 1) -> bool:
        steps, share = self.steps + len(self.passes), share * self._stretch
        return len(self.nodes) + nodes <= MOST_NODES * share and steps <= MOST_STEPS * share

    @staticmethod
    def _drop_all(nodes: Iterable[NodeDraft], passes: Iterable[PassDraft]) -> None:
        """Emptied, they form no cycles, and what still points at one cannot hold all the past."""
        for node in nodes:
            node.inputs.clear()
            node.outputs.clear()
            node.saved.clear()
            node.constants = ()
        for each in passes:
            each.steps.clear()
            each.roots.clear()

    def _halfway(self) -> int:
        times = [node.died for node in self.nodes if node.died is not None]
        middles = [sorted(times)[len(times) // 2]] if times else []
        if self.passes:
            middles.append(self.passes[len(self.passes) // 2].began)
        return max(middles, default=0)

    def _drop_before(self, time: int) -> None:
        passes = [each for each in self.passes if each.began >= time]
        nodes = [node for node in self.nodes if node.died is None or node.died >= time]
        self._drop_all(set(self.nodes) - set(nodes), set(self.passes) - set(passes))
        self._dropped_nodes += len(self.nodes) - len(nodes)
        self._dropped_passes += len(self.passes) - len(passes)
        self.nodes, self.passes = nodes, passes
        self.bystanders = {each: None for each in self.bystanders if each.tensor() is not None}
        self.samples = [sample for sample in self.samples if sample[0] >= time]
        self.steps = sum(len(each.steps) for each in passes)
