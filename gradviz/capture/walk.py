"""The one walk over a live graph. It is iterative, so depth is no limit."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .engine import Engine, LiveNode

NODE_LIMIT = 1_000_000

# Freeing a chain of visited nodes recurses, and 2,000 deep can overflow a small stack.
_HARMLESS_DEPTH = 1_000


@dataclass(slots=True)
class Visit:
    """A live node and its `next_functions`. Holding these keeps every `id()` unique."""

    node: LiveNode
    inputs: Sequence[tuple[LiveNode | None, int]]


def walk(
    roots: Sequence[LiveNode], engine: Engine, stop_at: Callable[[LiveNode], object] | None = None
) -> list[Visit]:
    """Each node reachable from `roots`: producers first, and a leaf just before its first use.

    A node for which `stop_at` is true is left out, with all that is reached only through it.
    """
    visits = _post_order(roots, engine, stop_at)
    ends = (visit for visit in visits if not visit.inputs)
    unplaced = {id(visit.node): visit for visit in ends if engine.leaf(visit.node) is not None}
    ops = [visit for visit in visits if id(visit.node) not in unplaced]
    numbers = [engine.sequence_number(visit.node) for visit in ops]
    # Each thread counts for itself. Where numbers collide, the graph's shape is the better guide.
    if len(set(numbers)) == len(numbers):
        ops = _in_sequence(ops, numbers)

    order = []
    for visit in ops:
        for node, _ in visit.inputs:
            if id(node) in unplaced:
                order.append(unplaced.pop(id(node)))
        order.append(visit)
    return order + list(unplaced.values())


def _post_order(
    roots: Sequence[LiveNode], engine: Engine, stop_at: Callable[[LiveNode], object] | None
) -> list[Visit]:
    seen: dict[int, LiveNode] = {}
    order: list[Visit] = []
    stack: list[Visit | LiveNode] = list(reversed(roots))
    try:
        while stack:
            top = stack.pop()
            if type(top) is Visit:
                order.append(top)
            elif id(top) not in seen and not (stop_at and stop_at(top)):
                seen[id(top)] = top
                if len(seen) > NODE_LIMIT:
                    raise _too_many_nodes()
                visit = Visit(top, top.next_functions)  # type: ignore[union-attr]
                stack.append(visit)
                for node, _ in visit.inputs[::-1]:
                    if node is not None:
                        stack.append(node)
    finally:
        if len(seen) > _HARMLESS_DEPTH:
            for node in seen.values():
                engine.make_safe_to_free(node)
    return order


def _too_many_nodes() -> ValueError:
    return ValueError(
        f"This graph has more than {NODE_LIMIT:,} nodes, the most that gradviz takes. Draw an "
        "earlier tensor, or run fewer steps. If it grows from step to step, a tensor that is "
        "carried over needs .detach()."
    )


def _in_sequence(ops: list[Visit], numbers: list[int]) -> list[Visit]:
    """The order of creation, except where a view rebuilt after a write would break the flow."""
    if numbers == sorted(numbers):
        return ops
    index = {id(visit.node): at for at, visit in enumerate(ops)}
    edges = [(index.get(id(n)), at) for at, visit in enumerate(ops) for n, _ in visit.inputs]
    if all(producer is None or numbers[producer] < numbers[at] for producer, at in edges):
        return [ops[at] for at in sorted(range(len(ops)), key=numbers.__getitem__)]
    producers = [[index[id(n)] for n, _ in visit.inputs if id(n) in index] for visit in ops]
    waiting = Counter(at for feeding in producers for at in feeding)
    ready = [(-number, at) for at, number in enumerate(numbers) if not waiting[at]]
    heapq.heapify(ready)
    backward = []
    while ready:
        _, at = heapq.heappop(ready)
        backward.append(ops[at])
        for producer in producers[at]:
            waiting[producer] -= 1
            if not waiting[producer]:
                heapq.heappush(ready, (-numbers[producer], producer))
    return backward[::-1]
