"""Observes ops and module calls: which nodes they build, from what, and under which name."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ...graph.words import describe_error
from ..engine import Module, Tensor
from . import constants, hooks, registrations
from .drafts import ModuleDraft, NodeDraft, WriteDraft, WriteKind
from .modules import is_borrowed
from .recorder import Recorder
from .results import inspect, inspect_constant

_HOOK_REGISTRARS = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")


@dataclass(slots=True)
class Op:
    """A call of the engine, with what was true just before it."""

    name: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    tensors: list[Tensor]
    versions: list[int]
    first_number: int


def run_op(
    recorder: Recorder,
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    __tracebackhide__ = True
    op = None if recorder.tape.is_full else recorder.safely(_begin_op, recorder, name, args, kwargs)
    if op is None:
        return function(*args, **kwargs)
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        recorder.safely(_abandon_op, recorder, op, error)
        raise
    recorder.safely(_end_op, recorder, op, result, sys._getframe(1))
    return result


def run_untracked_op(recorder: Recorder, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """An op that builds no node, and whose tensors are not safe to ask about theirs."""
    __tracebackhide__ = True
    op = None if recorder.tape.is_full else recorder.safely(_begin_op, recorder, "", args, {})
    result = function(*args)
    if op is not None:
        recorder.safely(lambda: _log_writes(recorder, op, _written(recorder, op)))
    return result


def run_lookup(recorder: Recorder, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """A call that only hands out a tensor that exists already, which may get a name by it."""
    __tracebackhide__ = True
    result = function(*args)
    if result is not None and not recorder.tape.is_full:
        recorder.safely(_name_results, recorder, result, recorder.tape.tick(), sys._getframe(1))
    return result


def run_module(
    recorder: Recorder,
    module: Module,
    call: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    __tracebackhide__ = True
    here = recorder.here
    caller, began = here.module, recorder.tape.tick()
    first_number = recorder.tap.next_sequence_number()
    try:
        here.module = recorder.safely(_begin_module, recorder, module)
        result = call(*args, **kwargs)
        recorder.safely(_end_module, recorder, result, first_number, began, sys._getframe(1))
        return result
    finally:
        here.module = caller


def _begin_module(recorder: Recorder, module: Module) -> ModuleDraft:
    caller = recorder.here.module
    draft = recorder.modules.draft(module, caller)
    if draft.called is None and recorder.tape.registrations:
        draft.called_at = recorder.source()
    draft.called = recorder.tape.tick()
    # One activation may serve every layer. Under its one path it would split all the others.
    if caller and is_borrowed(draft, caller) and not any(recorder.engine.module_state(module)):
        return caller
    return draft


def _end_module(
    recorder: Recorder, result: Any, first_number: int, began: int, caller: FrameType
) -> None:
    """The ops of TorchScript and of C++ extensions go unseen, but their nodes are the module's."""
    engine, numbers = recorder.engine, range(first_number, recorder.tap.next_sequence_number())
    for tensor in _tensors_in(recorder, [result]) if numbers and not recorder.tape.is_full else ():
        is_new = recorder.tensors.find(tensor) is None and engine.is_origin_settled(tensor)
        if is_new and (origin := engine.origin(tensor)) is not None:
            recorder.nodes.adopt(origin[0], recorder.birth(caller), numbers)
            recorder.nodes.place(tensor)
    _name_results(recorder, result, began, caller)


def _begin_op(recorder: Recorder, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Op:
    tap = recorder.tap
    tensors = _tensors_in(recorder, (*args, *kwargs.values()))
    if name == "checkpoint" and not any(tensor.requires_grad for tensor in tensors):
        recorder.here.dead_checkpoint = recorder.source() if tap.is_grad_enabled() else None
    versions = list(map(tap.version, tensors))
    return Op(name, args, kwargs, tensors, versions, tap.next_sequence_number())


def _end_op(recorder: Recorder, op: Op, result: Any, caller: FrameType) -> None:
    began = recorder.tape.tick()
    numbers = range(op.first_number, recorder.tap.next_sequence_number())
    results, written = _tensors_in(recorder, [result]), _written(recorder, op)
    if op.name == "checkpoint":
        recorder.here.dead_checkpoint = None
    if op.name in _HOOK_REGISTRARS:
        hooks.notice_registration(recorder, op.tensors[0])
        if recorder.tap.current_run() is None:
            functions = (*op.arguments[1:], *op.keywords.values())
            registrations.notice_tensor_hook(recorder, op.name, op.tensors[0], functions)
    elif op.name == "requires_grad_":
        constants.notice_flag(recorder, op.tensors[0])
    elif not (numbers and _draft_nodes(recorder, op, results, written, numbers, caller)):
        fresh = constants.notice_cut(recorder, op.name, op.arguments, op.tensors, results, result)
        if fresh and recorder.tap.current_run() is None and not recorder.sites.is_optimizing():
            inspect_constant(recorder, op.name, fresh, op.tensors)
    if written:
        _log_writes(recorder, op, written)
    if results:
        _name_results(recorder, result, began, caller)


def _abandon_op(recorder: Recorder, op: Op, error: Exception) -> None:
    run = recorder.tap.current_run()
    recorder.here.dead_checkpoint = None
    if run is not None and recorder.sites.is_recomputing():
        # A checkpoint breaks off its last op once that has saved its inputs, so it gets no node.
        run.hold_for_running_step(op.tensors)
    elif op.tensors:
        settled = [each for each in op.tensors if recorder.engine.is_origin_settled(each)]
        tensor = next((each for each in settled if each.requires_grad), None)
        draft = (
            recorder.tensors.draft(op.tensors[0])
            if tensor is None
            else recorder.nodes.place(tensor)
        )
        recorder.tape.raised = describe_error(error), draft


def _written(recorder: Recorder, op: Op) -> list[Tensor]:
    versions = list(map(recorder.tap.version, op.tensors))
    if versions == op.versions:
        return []
    changes = zip(op.tensors, op.versions, versions, strict=True)
    return [tensor for tensor, before, after in changes if before != after]


def _log_writes(recorder: Recorder, op: Op, written: list[Tensor]) -> None:
    engine, source, time = recorder.engine, recorder.source(), recorder.tape.tick()
    before = dict(zip(map(id, op.tensors), op.versions, strict=True))
    is_optimizing = recorder.sites.is_optimizing()
    # Backwards, since the target comes first and the other inputs may be views of it.
    for tensor in reversed(written):
        kind: WriteKind = "op" if engine.base(tensor) is tensor else "view"
        if is_optimizing or "out" in op.keywords:
            kind = "optimizer" if is_optimizing else "out"
        draft = recorder.tensors.draft(tensor)
        write = WriteDraft(kind, source, draft, draft.name, engine.layout(tensor).shape, time)
        recorder.writes.add(tensor, range(before[id(tensor)], recorder.tap.version(tensor)), write)


def _draft_nodes(
    recorder: Recorder,
    op: Op,
    results: list[Tensor],
    written: list[Tensor],
    numbers: range,
    caller: FrameType,
) -> bool:
    engine, nodes = recorder.engine, recorder.nodes
    changed = set(map(id, [*written, *results]))
    # A write through a view gives the base a new node too.
    outputs = [each for each in [*map(engine.base, written), *results] if each.requires_grad]
    if not outputs:
        return False
    for tensor in op.tensors:
        if tensor.requires_grad and id(tensor) not in changed:
            known = recorder.tensors.find(tensor)
            if (known is None or known.node is None) and engine.is_origin_settled(tensor):
                nodes.place(tensor)

    birth = recorder.birth(caller)
    born: list[NodeDraft] = []
    for origin in filter(None, map(engine.origin, outputs)):
        born += nodes.adopt(origin[0], birth, numbers)
    if born:
        constants.attach(recorder, op.name, op.arguments, op.tensors, born)
    for tensor in outputs:
        draft = nodes.place(tensor)
        if born and not birth.recomputed:
            inspect(recorder, op.name, tensor, draft, op.tensors)
    return True


def _name_results(recorder: Recorder, result: Any, began: int, caller: FrameType) -> None:
    targets, unpacks = recorder.sites.targets(caller)
    if not targets:
        return
    parts = result if unpacks and isinstance(result, tuple | list) else [result]
    if len(parts) != len(targets):
        return
    for name, part in zip(targets, parts, strict=True):
        if recorder.engine.is_tensor(part) and not name.startswith("_"):
            draft = recorder.tensors.draft(part)
            # A call that hands back its input does not rename it.
            if draft.name is None or (draft.node is not None and draft.node.born > began):
                draft.name = name


def _tensors_in(recorder: Recorder, things: Iterable[Any]) -> list[Tensor]:
    is_tensor, found = recorder.engine.is_tensor, []
    for thing in things:
        if is_tensor(thing):
            found.append(thing)
        elif isinstance(thing, tuple | list) and not _is_raw_data(thing):
            found += _tensors_in(recorder, thing)
    return found


def _is_raw_data(sequence: Sequence[Any]) -> bool:
    return len(sequence) > 8 and type(sequence[0]) in (float, int, bool, list)
