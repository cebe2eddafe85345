"""Freezes what only diagnosis needs: writes, absent parameters, hooks and the final error."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ...graph import Absentee, Cut, Failure, Operand, Registration, Write
from ...graph.words import describe_error
from ..source import raising_line
from .drafts import ModuleDraft, NodeDraft, OperandDraft, TensorDraft
from .modules import Paths, lineage, unwrapped
from .tape import Tape
from .values import Reading, summary_of


class Evidence:
    def __init__(self, tape: Tape, ids: Mapping[NodeDraft | None, int], paths: Paths) -> None:
        self._tape, self._ids, self._paths = tape, ids, paths
        self._beginnings = [each.began for each in tape.passes]

    def passes_before(self, time: int) -> int:
        return bisect.bisect(self._beginnings, time)

    def operands(self, drafts: Sequence[OperandDraft]) -> tuple[Operand, ...]:
        return tuple(
            Operand(summary_of(value), self._paths.name(tensor), self._node_of(tensor), spoiled_at)
            for tensor, value, spoiled_at in drafts
        )

    def writes(self) -> Iterator[Write]:
        for node in self._tape.nodes:
            for slot, write in node.writes:
                name = self._paths.of_parameter(write.tensor) or write.name or write.tensor.name
                result = write.tensor.node
                built = None if result is None or result.born <= node.born else result
                yield Write(
                    self._ids[node], slot, write.kind, write.source, name, self._ids.get(built)
                )

    def absentees(self) -> Iterator[Absentee]:
        """A leaf outside the modules that ran counts only if its value came into the graph."""
        absent = [draft for draft in self._tape.bystanders if draft.node is None]
        ops = (node for node in self._tape.nodes if not node.is_leaf)  # a leaf may be a mere copy
        constants = (each for node in ops for each in node.constants)
        used = {each.cut.tensor for each in constants if each.cut} if absent else set()
        for draft in absent:
            if draft.owner is not None or draft in used:
                cuts = tuple(Cut(*cut) for cut in draft.exits)
                yield Absentee(self._paths.name(draft), draft.is_frozen, cuts)

    def registrations(self) -> Iterator[Registration]:
        leaves = self._leaves_by_module() if self._tape.registrations else {}
        for hook, source, time, tensor, module in self._tape.registrations:
            known = source, self.passes_before(time)
            if module is None:
                node = self._node_of(tensor)
                if node is not None or (tensor is not None and tensor.node is None):
                    nodes = () if node is None else (node,)
                    yield Registration(hook, self._paths.name(tensor), *known, nodes)
                continue
            called = module.called is not None and module.called > time
            around = (each.called_at for each in lineage(module.parent))
            yield Registration(
                hook,
                unwrapped(self._paths.of(module)) or None,
                *known,
                tuple(leaves.get(module, ())),
                called,
                module.called is not None and not called,
                next(filter(None, around), None),
            )

    def failure(self, error: BaseException) -> Failure:
        described, source = describe_error(error), raising_line(error)
        if self._tape.raised is None or self._tape.raised[0] != described:
            return Failure(described, source)
        tensor = self._tape.raised[1]
        cut = None if tensor.cut is None else Cut(tensor.cut.how, tensor.cut.source)
        return Failure(described, source, self._paths.name(tensor), self._node_of(tensor), cut)

    def _node_of(self, tensor: TensorDraft | None) -> int | None:
        return None if tensor is None else self._ids.get(tensor.node)

    def _leaves_by_module(self) -> dict[ModuleDraft, list[int]]:
        leaves = defaultdict(list)
        for node in self._tape.nodes:
            if node.is_leaf and (owner := node.outputs[0].owner) is not None:
                for module in lineage(owner[0]):
                    leaves[module].append(self._ids[node])
        return leaves


def count_units(units: int, firing: Reading) -> tuple[int, int]:
    """How many units there are, and how many of them are dead."""
    count = summary_of(firing).max
    return (0, 0) if count is None else (units, units - int(count))
