"""Turns the drafts on a tape into a `Graph`."""

import functools
from collections.abc import Iterator

from ...graph import (
    Constant,
    Cut,
    Graph,
    HookCall,
    MemoryPoint,
    Node,
    Output,
    Pass,
    Root,
    Saved,
    Step,
    Summary,
)
from .. import builders
from ..engine import Layout
from ..modules import infer_modules
from ..snapshot import unsized_notes
from .drafts import (
    UNSEEN,
    ConstantDraft,
    Gradients,
    HookCallDraft,
    NodeDraft,
    PassDraft,
    SavedDraft,
    StepDraft,
    TensorDraft,
)
from .evidence import Evidence, count_units
from .modules import Paths, unwrapped
from .order import forward_order
from .tape import FAILURE_NOTE, Tape
from .values import Pending, Reading, summary_of

_NOTHING = (
    "Nothing was recorded: no op in the block had an input that requires grad while gradients "
    "were enabled, and no backward pass ran."
)


def freeze(tape: Tape, error: BaseException | None) -> Graph:
    """`error` is the exception that ended the block."""
    return _Freezer(tape).graph(error)


class _Freezer:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.order = forward_order(tape.nodes)
        self.ids: dict[NodeDraft | None, int] = {node: at for at, node in enumerate(self.order)}
        self.pass_ids: dict[PassDraft | None, int] = {p: at for at, p in enumerate(tape.passes)}
        self.paths = Paths()
        self.evidence = Evidence(tape, self.ids, self.paths)
        self.edges = tuple(
            builders.edge(self.ids[producer], consumer, output, argument)
            for consumer, node in enumerate(self.order)
            for argument, (producer, output) in enumerate(node.inputs)
            if producer in self.ids
        )

    def graph(self, error: BaseException | None) -> Graph:
        inferred = self._infer_unseen_modules()
        nodes = tuple(self._node(at, node, inferred.get(at)) for at, node in enumerate(self.order))
        passes = tuple(map(self._pass, self.tape.passes))
        notes = (*self.tape.notes(), *unsized_notes(nodes))
        if not (nodes or passes or any(note.startswith(FAILURE_NOTE) for note in notes)):
            notes += (_NOTHING,)
        return Graph(
            nodes,
            self.edges,
            tuple(dict.fromkeys(root for each in passes for root in each.roots))
            or tuple(self._unconsumed()),
            self.tape.account.total,
            self.tape.account.peak,
            passes,
            memory=tuple(self._memory()),
            notes=notes,
            recorded=True,
            writes=tuple(self.evidence.writes()),
            absentees=tuple(self.evidence.absentees()),
            registrations=tuple(self.evidence.registrations()),
            failure=None if error is None else self.evidence.failure(error),
            rank=self.tape.rank,
            unreduced=tuple(self.paths.name(each) or "?" for each in self.tape.unreduced),
        )

    def _infer_unseen_modules(self) -> dict[int, str]:
        """Ops whose module call was not seen are placed as in a snapshot."""
        unseen = enumerate(self.order)
        ops = {at: node.op for at, node in unseen if node.birth is UNSEEN and not node.is_leaf}
        if not ops:
            return {}
        parameters = {
            at: self.paths.all_of_parameter(node.outputs[0])
            for at, node in enumerate(self.order)
            if node.is_leaf
        }
        edges = [edge for edge in self.edges if edge.consumer in ops]
        return infer_modules(ops, edges, parameters, {})

    def _unconsumed(self) -> Iterator[Root]:
        consumed = {edge.producer for edge in self.edges}
        for at, node in enumerate(self.order):
            if at not in consumed and not node.is_leaf:
                yield from (Root(at, each.slot) for each in node.outputs if each.layout.dtype)

    def _memory(self) -> Iterator[MemoryPoint]:
        ids, point = self.ids, builders.memory_point
        places = {
            step: (in_pass, at)
            for in_pass, each in enumerate(self.tape.passes)
            for at, step in enumerate(each.steps)
        }
        for _, nbytes, node, step in self.tape.samples:
            if step is None:
                if node is None or node in ids:
                    yield point(nbytes, ids.get(node))
            elif place := places.get(step):
                yield point(nbytes, ids[node], place[0], place[1])

    def _node(self, at: int, node: NodeDraft, module: str | None) -> Node:
        birth = node.birth
        if node.is_leaf:
            module = (self.paths.of_parameter(node.outputs[0]) or "").rpartition(".")[0]
        elif birth.module is not None:
            module = unwrapped(self.paths.of(birth.module))
        outputs, names = [], []
        cuts: list[Cut] = []
        for tensor in node.outputs:
            if name := self.paths.name(tensor):
                names.append(name)
            outputs.append(_output(tensor, name))
            for how, source in tensor.exits:
                cuts.append(Cut(how, source))
        units, dead_units = count_units(*node.units) if node.units else (0, 0)
        return builders.node(
            at,
            node.op,
            ", ".join(names) or None,
            module or None,
            node.outputs[0].made_at if node.is_leaf else birth.source,
            tuple(map(self._saved, node.saved)) if node.saved else (),
            tuple(node.hooks.values()) if node.hooks else (),
            tuple(outputs),
            node.attributes,
            node.parameter,
            node.custom,
            tuple(map(self._constant, node.constants)) if node.constants else (),
            self.pass_ids.get(birth.built_by),
            birth.recomputed,
            0 if birth is UNSEEN else self.evidence.passes_before(node.born),
            tuple(cuts),
            self.evidence.operands(node.operands) if node.operands else (),
            units,
            dead_units,
        )

    def _saved(self, saved: SavedDraft) -> Saved:
        size = saved.nbytes, saved.charged, saved.storage
        shape, dtype, _ = saved.layout
        name, value = self.paths.name(saved.tensor), summary_of(saved.value)
        return builders.saved(saved.slot, saved.state, *size, shape, dtype, name, value, saved.note)

    def _constant(self, constant: ConstantDraft) -> Constant:
        known = self.paths.name(constant.tensor), constant.layout.shape, summary_of(constant.value)
        if (cut := constant.cut) is None:
            return Constant(*known, argument=constant.argument)
        cut_from = self.ids.get(cut.tensor.node)
        return Constant(*known, cut.how, cut_from, cut.source, constant.argument)

    def _pass(self, draft: PassDraft) -> Pass:
        return Pass(
            tuple(map(self._step, draft.steps)),
            draft.source,
            draft.error,
            self.ids.get(draft.failed),
            draft.kind,
            tuple(Root(self.ids[node], output) for node, output in draft.roots),
            draft.retain_graph,
            draft.create_graph,
        )

    def _step(self, step: StepDraft) -> Step:
        return builders.step(
            self.ids[step.node],
            _summaries(step.received),
            _summaries(step.sent),
            step.freed,
            summary_of(step.grad_before),
            summary_of(step.grad_after),
            tuple(map(_hook_call, step.hooks)) if step.hooks else (),
            self.evidence.operands(step.operands) if step.operands else (),
        )


def _output(tensor: TensorDraft, name: str | None) -> Output:
    if name is None and tensor.value is None and tensor.grad is None:
        return _bare_output(tensor.layout)
    return builders.output(*tensor.layout, name, summary_of(tensor.value), summary_of(tensor.grad))


@functools.lru_cache(maxsize=1024)
def _bare_output(layout: Layout) -> Output:
    return Output(*layout)


def _hook_call(call: HookCallDraft) -> HookCall:
    answers = [_as_answer(difference) for difference in call.differences]
    changed = True if True in answers else None if None in answers else False
    return HookCall(call.hook, _summaries(call.before), _summaries(call.after), changed)


def _as_answer(difference: bool | Reading | None) -> bool | None:
    if not isinstance(difference, Reading):
        return difference
    flag = summary_of(difference).max
    return None if flag is None else bool(flag)


def _summaries(readings: Gradients) -> tuple[Summary | None, ...]:
    if Pending in map(type, readings):
        return tuple(map(summary_of, readings))
    return readings  # type: ignore[return-value]
