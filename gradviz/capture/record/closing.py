"""The last look at what is still alive when the block ends: names, states, hooks and grads."""

import inspect
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from ..engine import LiveNode, Module, Tensor
from ..names import Names
from .drafts import NodeDraft
from .hooks import list_hook, tensor_sites
from .recorder import Recorder


def variables_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    code = frame.f_code
    if sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED:
        # The frame keeps this copy of its locals, which would keep them alive past a `del`.
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables | {
        name: each for name, each in frame.f_globals.items() if name not in variables
    }


def take_last_look(recorder: Recorder, model: Module | None, variables: Mapping[str, Any]) -> None:
    names = Names(recorder.engine)
    if recorder.engine.is_module(model):
        names.add_module(model)
    names.add_variables(variables)
    _place_named_tensors(recorder, names)
    survivors = _survivors(recorder)
    try:
        for draft, node in survivors.items():
            recorder.nodes.reread_saved(node, draft)
            _list_node_hooks(recorder, node, draft)
    finally:
        recorder.nodes.untag(survivors.values())
    _learn_bypassed_modules(recorder, names)
    _name_modules(recorder, names)
    _name_tensors(recorder, names)
    for tensor, output in recorder.tensors:
        if output.node is not None:
            has_grad = output.node.is_leaf or recorder.tap.retains_grad(tensor)
            grad = recorder.engine.grad(tensor) if has_grad else None
            output.grad = None if grad is None else recorder.values.read(grad)
            for site in tensor_sites(recorder, output):
                list_hook(output.node, site)
    recorder.values.fetch()


def _origin_node(recorder: Recorder, tensor: Tensor) -> LiveNode | None:
    engine = recorder.engine
    origin = engine.origin(tensor if engine.is_origin_settled(tensor) else engine.base(tensor))
    return None if origin is None else origin[0]


def _place_named_tensors(recorder: Recorder, names: Names) -> None:
    """A variable may hold the output of a node that was built before the block."""
    for tensor, *_ in names:
        if recorder.engine.is_origin_settled(tensor):
            node = _origin_node(recorder, tensor)
            if node is not None and recorder.nodes.find(node):
                recorder.nodes.place(tensor)


def _survivors(recorder: Recorder) -> dict[NodeDraft, LiveNode]:
    nodes = [_origin_node(recorder, tensor) for tensor, draft in recorder.tensors if draft.node]
    return recorder.nodes.behind(node for node in nodes if node is not None)


def _list_node_hooks(recorder: Recorder, node: LiveNode, draft: NodeDraft) -> None:
    """A node that a pass reached has had its hooks listed already."""
    if not draft.was_in_pass:
        handles, neighbours = recorder.tap.probe(node, _do_nothing, _do_nothing)
        for handle in handles:
            handle.remove()
        for site in neighbours:
            list_hook(draft, site)


def _do_nothing(*_: object) -> None:
    return None


def _name_modules(recorder: Recorder, names: Names) -> None:
    for path, module in reversed(names.modules.items()):
        if (draft := recorder.modules.find(module)) is not None:
            draft.path = path


def _learn_bypassed_modules(recorder: Recorder, names: Names) -> None:
    """A module that ran only through `.forward()` is unknown so far, and so are its hooks."""
    for module in names.modules.values():
        if recorder.modules.find(module) is None and any(recorder.tap.module_hooks(module)):
            drafts = (recorder.tensors.find(t) for _, t in recorder.engine.module_state(module))
            if any(draft is not None and draft.node is not None for draft in drafts):
                recorder.modules.draft(module)


def _name_tensors(recorder: Recorder, names: Names) -> None:
    for tensor, found, paths in names:
        draft = recorder.tensors.find(tensor)
        if draft is None or not found:
            continue
        if paths:
            draft.name, draft.path = found[0], paths[0]
        elif draft.name is None or (draft.name not in found and "[" not in found[0]):
            draft.name = found[0]
