"""Drafts live nodes, recognises them later, and notices when they die."""

import itertools
from collections.abc import Iterable

from ...graph.model import LEAF_OP
from ..engine import Layout, LiveNode, Slot, Tensor
from ..walk import Visit, walk
from .drafts import UNSEEN, Birth, ConstantDraft, NodeDraft, SavedDraft, TensorDraft
from .tap import Tap
from .tape import Tape
from .tensors import Tensors
from .values import Values
from .writes import Writes

_TAG_KEY = "gradviz.recording"
_tag_numbers = itertools.count()  # never reused, so an earlier recording's tag matches nothing
_HARMLESS_DEPTH = 200  # a visited chain that is longer could overflow the stack as it is freed


class _Tag:
    """Lives in a node's metadata, and so dies with it. Nodes themselves refuse weak references."""

    __slots__ = ("__weakref__", "number")
    number: int


class Nodes:
    def __init__(
        self, tap: Tap, tape: Tape, tensors: Tensors, values: Values, writes: Writes
    ) -> None:
        self._engine, self._tape = tap.engine, tape
        self._tensors, self._values, self._writes = tensors, values, writes
        self._metadata = tap.metadata
        self._drafts: dict[int, NodeDraft] = {}

    def find(self, node: LiveNode) -> NodeDraft | None:
        tag = self._metadata(node).get(_TAG_KEY)
        return None if tag is None else self._drafts.get(tag.number)

    def adopt(
        self, root: LiveNode, birth: Birth = UNSEEN, numbers: range | None = None
    ) -> list[NodeDraft]:
        """Draft `root` and all that is new behind it, and return the ops that `birth` applies to.

        Given `numbers`, it applies only to nodes with those sequence numbers.
        """
        if self.find(root):
            return []
        visits = [Visit(root, root.next_functions)]
        if not all(node is None or self.find(node) for node, _ in visits[0].inputs):
            visits = walk([root], self._engine, stop_at=self.find)
        if not self._tape.make_room(len(visits)):
            for visit in visits:
                self._engine.make_safe_to_free(visit.node)
            return []
        born = []
        for visit in visits:
            if not visit.inputs and (leaf := self._engine.leaf(visit.node)) is not None:
                self._tag(visit.node, self._leaf(leaf))
            elif numbers is None or self._engine.sequence_number(visit.node) in numbers:
                born.append(self._op(visit, birth))
            else:
                self._op(visit, UNSEEN)
        return born

    def behind(self, roots: Iterable[LiveNode]) -> dict[NodeDraft, LiveNode]:
        """The drafted nodes that `roots` lead to, each under its draft."""
        found: dict[NodeDraft, LiveNode] = {}
        stack = [(self.find(root), root) for root in roots]
        while stack:
            draft, node = stack.pop()
            if draft is not None and draft not in found:
                found[draft] = node
                for at, (live, _) in enumerate(node.next_functions):
                    stack.append((draft.inputs[at][0], live))
        return found

    def place(self, tensor: Tensor) -> TensorDraft:
        """The draft of `tensor` as the output of its node, whose `grad_fn` must be safe to read."""
        origin = self._engine.origin(tensor)
        node = origin and self.find(origin[0])
        if origin and not node:
            self.adopt(origin[0])
            node = self.find(origin[0])
        if not origin or not node or origin[1] >= len(node.outputs):
            return self._tensors.draft(tensor)
        draft = node.outputs[origin[1]]
        if self._tensors.current(draft) is None:  # or else `tensor` is it, or an unpacked copy
            self._tensors.bind(tensor, draft).layout = self._engine.layout(tensor)
            draft.value = draft.value or self._values.read_if_small(tensor, draft.layout)
        return draft

    def reread_saved(self, node: LiveNode, draft: NodeDraft) -> None:
        """Learn of the writes that made a slot stale, and of passes that were not recorded."""
        if not any(saved.state in ("live", "packed") for saved in draft.saved):
            return
        slots = {slot.name: slot for slot in self._engine.saved(node)}
        for saved in draft.saved:
            slot = slots.get(saved.slot) or slots.get(saved.slot.partition("[")[0])
            if slot is not None and slot.state == "freed":
                self._tape.free(saved)
            elif slot is not None and slot.state == "stale" and saved.state != "stale":
                saved.state, saved.note = slot.state, slot.note
                self._blame(slot, draft)

    def untag(self, nodes: Iterable[LiveNode]) -> None:
        """The tags that go here do not mean that their nodes have died."""
        self._drafts.clear()
        for node in nodes:
            self._metadata(node).pop(_TAG_KEY, None)

    def _blame(self, stale: Slot, node: NodeDraft) -> None:
        if stale.version is not None and (
            write := self._writes.ending(stale.tensor, stale.version)
        ):
            node.writes += ((stale.name, write),)

    def _tag(self, node: LiveNode, draft: NodeDraft) -> None:
        tag = self._metadata(node)[_TAG_KEY] = _Tag()
        tag.number = next(_tag_numbers)
        self._drafts[tag.number] = draft
        self._tape.on_death(tag, self._bury, tag.number)

    def _leaf(self, leaf: Tensor) -> NodeDraft:
        """One draft for each leaf, though the engine gives it a new node in each iteration."""
        output = self._tensors.draft(leaf)
        if output.node is not None and not output.node.is_leaf:  # it was detached in place
            output = self._tensors.bind(leaf, TensorDraft())
        if output.node is None:
            output.layout = self._engine.layout(leaf)
            output.value = self._values.read_if_small(leaf, output.layout)
            output.node = NodeDraft(LEAF_OP, UNSEEN, [], [output], is_leaf=True)
            output.node.parameter = self._engine.is_parameter(leaf)
            if output.cut is not None:
                output.node.constants = [ConstantDraft(None, output.layout, None, output.cut)]
            self._tape.nodes.append(output.node)
        if output.owner is None:  # or else it has been since its module was first called
            self._tape.account.exempt(self._engine, leaf)
        return output.node

    def _op(self, visit: Visit, birth: Birth) -> NodeDraft:
        engine, node = self._engine, visit.node
        draft = NodeDraft(engine.op(node), birth, [], [], engine.attributes(node))
        draft.custom, draft.born = engine.is_custom(node), self._tape.tick()
        for slot, layout in enumerate(engine.outputs(node) or [Layout()]):
            draft.outputs.append(TensorDraft(layout, draft, slot))
        for live, output in visit.inputs:
            producer = None if live is None else self.find(live)
            draft.inputs.append((producer, output))
            if producer is not None and producer.depth >= draft.depth:
                draft.depth = producer.depth + 1
        if draft.depth > _HARMLESS_DEPTH:
            engine.make_safe_to_free(node)
        self._tag(node, draft)
        self._tape.nodes.append(draft)
        for each in engine.saved(node):
            draft.saved.append(self._saved(each, draft))
        self._tape.sample(draft)
        return draft

    def _saved(self, slot: Slot, node: NodeDraft) -> SavedDraft:
        saved = SavedDraft(slot.name, slot.state, slot.note)
        self._tape.account.hold(self._engine, slot, saved)
        built_by = node.birth.built_by if node.birth.recomputed else None
        if built_by is not None and slot.state == "packed" and len(slot.payload) == 1:
            built_by.loans.append(self._lend(saved, slot.payload[0]))
        if slot.tensor is None:
            return saved
        saved.layout = self._engine.layout(slot.tensor)
        if slot.state == "live":
            saved.value = self._values.read_if_small(slot.tensor, saved.layout)
        elif slot.state == "stale":
            self._blame(slot, node)
        if slot.output is not None:
            saved.tensor = node.outputs[slot.output]
            saved.tensor.value = saved.tensor.value or saved.value
        else:
            saved.tensor = self._saved_input(slot, saved, node)
        return saved

    def _saved_input(self, slot: Slot, saved: SavedDraft, node: NodeDraft) -> TensorDraft | None:
        """Being saved is all that keeps some tensors in reach, with their values and hooks."""
        tensor: Tensor = slot.tensor
        if known := self._tensors.find(tensor):
            return known
        if slot.state != "live" or node.custom or not self._engine.is_origin_settled(tensor):
            return self._tensors.draft(tensor)
        if origin := self._engine.origin(tensor):
            # A large tensor that never left the op has no name, hook or value to learn.
            is_internal = node.birth is not UNSEEN and saved.value is None
            # An in-place op saves a copy of its target, and no gradient goes through that copy.
            if is_internal or self.find(origin[0]) is None:
                return None
        return self.place(tensor)

    def _lend(self, saved: SavedDraft, tensor: Tensor) -> SavedDraft:
        """A checkpoint discards the nodes it rebuilds, but keeps their tensors for the old ones."""
        loan = SavedDraft(saved.slot, "live", None, held=saved.held)
        saved.held = ()
        self._tape.on_death(tensor, self._tape.free, loan)
        return loan

    def _bury(self, number: int) -> None:
        draft = self._drafts.pop(number, None)
        if draft is not None and not draft.is_leaf:  # a leaf lives as long as its tensor
            draft.died = self._tape.tick()
            for saved in draft.saved:
                self._tape.free(saved)
