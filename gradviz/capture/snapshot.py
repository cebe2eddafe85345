"""A `Graph` of what exists now, taken from tensors that the user already has."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..graph import Absentee, Graph, Node, Root, Saved, Summary, words
from ..graph.model import LEAF_OP
from . import builders
from .engine import Engine, Layout, Module, Slot, Tensor
from .ledger import Ledger
from .modules import Use, infer_modules
from .names import Names
from .outputs import Found, find_tensors, no_graph_message
from .patching import collector_paused
from .walk import Visit, walk

Place = tuple[int, int]  # a node's id and one of its output slots


def take_snapshot(
    outputs: object,
    model: Module | None = None,
    names: Any = None,
    variables: Mapping[str, Any] | None = None,
    expression: str = "",
) -> Graph:
    """`variables` is a namespace to search for names; `expression` is what `outputs` is called."""
    engine, found = find_tensors(outputs)
    known = Names(engine)
    if names is not None:
        known.add_given(names)
    if model is not None:
        known.add_module(model)
    known.add_variables(variables or {})
    for path, tensor in found:
        known.add(expression + path if expression else _bare(path), tensor)

    with engine.looking(), collector_paused():
        if not any(tensor.requires_grad for _, tensor in found):
            raise ValueError(no_graph_message(engine, found, known))
        return _Snapshot(engine, found, known).graph()


def _bare(path: str) -> str:
    """The output under the key `'score'` is simply called `score`."""
    if path.startswith("['"):
        return path[2:].replace("']", "", 1)
    return f"outputs{path}" if path.startswith("[") else path.lstrip(".")


class _Snapshot:
    """Holds the live graph just while it is being described."""

    def __init__(self, engine: Engine, found: list[Found], names: Names) -> None:
        self.engine, self.names = engine, names
        self.outputs = [tensor for _, tensor in found if tensor.requires_grad]
        origins = filter(None, map(engine.origin, self.outputs))
        self.visits = walk([node for node, _ in origins], engine)
        self.ids = {id(visit.node): at for at, visit in enumerate(self.visits)}
        self.leaves = self._find_leaves()
        self.leaf_ids = {id(leaf): at for at, leaf in self.leaves.items()}
        self.slots = [engine.saved(visit.node) if visit.node else [] for visit in self.visits]
        self.tensors = self._find_tensors()
        self.edges = tuple(
            builders.edge(self.ids[id(producer)], consumer, output, argument)
            for consumer, visit in enumerate(self.visits)
            for argument, (producer, output) in enumerate(visit.inputs)
            if producer is not None
        )
        self.ledger = Ledger(engine, [*names.state, *self.leaves.values()])
        self.readings = self._start_reading()

    def graph(self) -> Graph:
        ops = [self.engine.op(visit.node) if visit.node else LEAF_OP for visit in self.visits]
        modules = self._modules(ops)
        nodes = tuple(self._node(at, op, modules.get(at)) for at, op in enumerate(ops))
        roots = tuple(Root(*place) for tensor in self.outputs if (place := self._place(tensor)))
        total = self.ledger.total
        notes, absentees = tuple(unsized_notes(nodes)), tuple(self._absentees())
        return Graph(nodes, self.edges, roots, total, total, notes=notes, absentees=absentees)

    def _absentees(self) -> Iterator[Absentee]:
        """A notebook may hold other models, so only those that the graph touches count."""
        parameters = [n for n in self.names if n.paths and self.engine.is_parameter(n.tensor)]
        touched = {
            n.paths[0].partition(".")[0] for n in parameters if id(n.tensor) in self.leaf_ids
        }
        for tensor, names, paths in parameters:
            is_related = "" in self.names.modules or paths[0].partition(".")[0] in touched
            if is_related and id(tensor) not in self.leaf_ids and self.engine.grad(tensor) is None:
                yield Absentee(names[0], frozen=not tensor.requires_grad)

    def _find_leaves(self) -> dict[int, Tensor]:
        leaves = {
            at: leaf
            for at, visit in enumerate(self.visits)
            if (leaf := self.engine.leaf(visit.node)) is not None
        }
        reached = set(map(id, leaves.values()))
        for tensor in self.outputs:
            # A leaf that nothing has used has no node yet, and asking for one would make it.
            if self.engine.origin(tensor) is None and id(tensor) not in reached:
                leaves[len(self.visits)] = tensor
                self.visits.append(Visit(None, ()))
        return leaves

    def _place(self, tensor: Tensor) -> Place | None:
        if id(tensor) in self.leaf_ids:
            return self.leaf_ids[id(tensor)], 0
        origin = self.engine.origin(tensor)
        if origin is None or id(origin[0]) not in self.ids:
            return None
        return self.ids[id(origin[0])], origin[1]

    def _find_tensors(self) -> dict[Place, Tensor]:
        """The outputs of nodes that are still in reach: by name, as leaves, or by being saved."""
        live = [
            (at, slot)
            for at, slots in enumerate(self.slots)
            for slot in slots
            if slot.state == "live" and slot.tensor is not None
        ]
        # Their grad_fn has been read since their last write, so reading it again changes nothing.
        settled = [*self.outputs, *(s.tensor for _, s in live if not s.name.startswith("ctx."))]
        settled_ids = set(map(id, settled))
        named = [
            tensor
            for tensor, *_ in self.names
            if id(tensor) in settled_ids or self.engine.is_origin_settled(tensor)
        ]
        tensors: dict[Place, Tensor] = {}
        for tensor in [*named, *self.leaves.values(), *settled]:
            if place := self._place(tensor):
                tensors.setdefault(place, tensor)
        for at, slot in live:
            if slot.output is not None:
                tensors.setdefault((at, slot.output), slot.tensor)
        return tensors | self._find_rebuilt_views(tensors)

    def _find_rebuilt_views(self, placed: Mapping[Place, Tensor]) -> dict[Place, Tensor]:
        """Named views of tensors that were written to, matched without reading their `grad_fn`."""
        views = defaultdict(list)
        for tensor, *_ in self.names:
            if not self.engine.is_origin_settled(tensor):
                base = self._place(self.engine.base(tensor))
                views[base].append(tensor)
        found = {}
        for at, visit in enumerate(self.visits if views else ()):
            if (at, 0) not in placed and len(visit.inputs) == 1 and visit.inputs[0][0] is not None:
                producer, output = visit.inputs[0]
                for view in views.get((self.ids[id(producer)], output), ()):
                    if self.engine.makes_view(visit.node, view):
                        found[at, 0] = view
        return found

    def _start_reading(self) -> dict[int, tuple[Tensor, Callable[[], Summary]]]:
        """All are started before any result is asked for, so a device is waited for just once."""
        reader = self.engine.reader()
        saved = [s.tensor for slots in self.slots for s in slots if s.state == "live"]
        grads = map(self.engine.grad, self.tensors.values())
        readings = {}
        for tensor in [*self.tensors.values(), *grads, *saved]:
            if tensor is not None and id(tensor) not in readings:
                readings[id(tensor)] = tensor, reader.read(tensor)
        return readings

    def _summary(self, tensor: Tensor | None) -> Summary | None:
        return None if tensor is None else self.readings[id(tensor)][1]()

    def _modules(self, ops: list[str]) -> dict[int, str]:
        parameters = {at: self.names.paths_of(leaf) for at, leaf in self.leaves.items()}
        stateless = {
            path: type(module).__name__ if self.engine.is_stateless(module) else None
            for path, module in self.names.modules.items()
        }
        named_ops = {at: op for at, op in enumerate(ops) if at not in self.leaves}
        modules = infer_modules(named_ops, self.edges, parameters, stateless, self._frozen_uses())
        owners = {at: paths[0].rpartition(".")[0] for at, paths in parameters.items() if paths}
        return modules | {at: owner for at, owner in owners.items() if owner}

    def _frozen_uses(self) -> list[Use]:
        """Found by storage, since an op often saves a view, such as a weight's transpose."""
        owners = defaultdict(list)
        for tensor, _, paths in self.names:
            if paths and not tensor.requires_grad and self.engine.is_parameter(tensor):
                for storage in self.engine.storages(tensor):
                    owners[storage].append(tuple(paths))
        return [
            Use(at, owners[storage][0])
            for at, slots in enumerate(self.slots if owners else ())
            for slot in slots
            if slot.tensor is not None
            for storage in self.engine.storages(slot.tensor)
            if len(owners.get(storage, ())) == 1  # a flat buffer does not tell whose it is
        ]

    def _node(self, at: int, op: str, module: str | None) -> Node:
        engine, live = self.engine, self.visits[at].node
        leaf = self.leaves.get(at)
        layouts = engine.outputs(live) if leaf is None else [engine.layout(leaf)]
        outputs, hooks = [], []
        for slot, layout in enumerate(layouts or [Layout()]):
            tensor = self.tensors.get((at, slot))
            if tensor is None:
                outputs.append(builders.output(*layout))
                continue
            value, grad = self._summary(tensor), self._summary(engine.grad(tensor))
            name = self.names.of(tensor)
            outputs.append(builders.output(*engine.layout(tensor), name, value, grad))
            hooks += engine.tensor_hooks(tensor, slot)
        return builders.node(
            id=at,
            op=op,
            name=", ".join(output.name for output in outputs if output.name) or None,
            module=module,
            saved=tuple([self._saved(at, slot) for slot in self.slots[at]]),
            hooks=(*hooks, *(engine.node_hooks(live) if live else ())),
            outputs=tuple(outputs),
            attributes=engine.attributes(live) if leaf is None else {},
            parameter=leaf is not None and engine.is_parameter(leaf),
            custom=leaf is None and engine.is_custom(live),
        )

    def _saved(self, at: int, slot: Slot) -> Saved:
        size = self.ledger.enter(slot)
        if slot.tensor is None:
            return builders.saved(slot.name, slot.state, *size, note=slot.note)
        shape, dtype, _ = self.engine.layout(slot.tensor)
        # A stale tensor no longer holds the values that were saved.
        value = self._summary(slot.tensor) if slot.state == "live" else None
        name = self.names.of(slot.tensor)
        if name is None and slot.state == "live" and not slot.name.startswith("ctx."):
            # An engine may hand back a stand-in for the user's tensor, which its place identifies.
            place = self._place(slot.tensor) if slot.output is None else (at, slot.output)
            name = self.names.of(self.tensors[place]) if place in self.tensors else None
        if name is None and slot.state == "stale":
            name = self.aliases.get((shape, *self.engine.storages(slot.tensor)))
        return builders.saved(slot.name, slot.state, *size, shape, dtype, name, value, slot.note)

    @functools.cached_property
    def aliases(self) -> dict[object, str]:
        """Names by shape and storage, since a tensor that was written to has left its place."""
        layout, storages = self.engine.layout, self.engine.storages
        named = reversed([each for each in self.names if each.names])
        return {(layout(n.tensor).shape, *storages(n.tensor)): n.names[0] for n in named}


def unsized_notes(nodes: tuple[Node, ...]) -> Iterator[str]:
    unsized = sum(
        any(saved.state in ("unknown", "live") and saved.nbytes is None for saved in node.saved)
        for node in nodes
        if node.saved
    )
    if unsized:
        yield f"Saved bytes leave out {words.count(unsized, 'node')} whose buffers cannot be seen."
