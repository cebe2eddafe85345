"""The inputs that take no gradient, and the cuts by which some of them left the graph."""

import re
from collections.abc import Sequence
from typing import Any

from ..engine import Layout, Tensor
from ..summary import summarize_values
from .drafts import ConstantDraft, Cut, NodeDraft, TensorDraft
from .recorder import Recorder

# Elsewhere a Python number is a setting, such as a dimension, and shows among the attributes.
_ARITHMETIC = re.compile(
    r"_*[ri]?(add|sub|subtract|mul|multiply|div|divide|truediv|true_divide|pow|mod|remainder|fmod"
    r"|where|lerp|masked_fill|xlogy)_*$"
)
# These take a tensor's shape or its belongings, and none of its values.
_UNRELATED = re.compile(r"new(_(?!tensor)|$)|\w+_like$|grad$|_base$")
# These take the values of their first tensor alone.
_FITTED = re.compile(r"\w+_as$|to$")
# Each of their results comes from the input in the same place.
_PAIRED = re.compile(r"broadcast_tensors$|meshgrid$|atleast_")
_TO_NUMBER = {"item": "item", "__float__": "float", "__int__": "int", "tolist": "tolist"}
_DELIBERATE = ("detach", "detach_", "data", "tensor", "Parameter")
_MOST_NUMBERS = 64
_MOST_EXITS = 8


def attach(
    recorder: Recorder,
    name: str,
    arguments: Sequence[Any],
    tensors: Sequence[Tensor],
    born: Sequence[NodeDraft],
) -> None:
    """Give the op's constants to the node that consumed them, of the several it may have built."""
    operands = [each for each in tensors if not each.requires_grad]
    if _ARITHMETIC.match(name):
        position = {id(each): at for at, each in enumerate(arguments)}
        operands += [each for each in arguments if isinstance(each, int | float | complex)]
        operands.sort(key=lambda each: position.get(id(each), len(position)))
    if not operands:
        return
    node = next((each for each in born if _open_arguments(each)), born[-1])
    slots: Sequence[int | None] = _open_arguments(node)
    if len(slots) != len(operands):
        slots = [None] * len(operands)
    node.constants = [_constant(recorder, *pair) for pair in zip(operands, slots, strict=True)]


def _open_arguments(node: NodeDraft) -> list[int]:
    return [at for at, (producer, _) in enumerate(node.inputs) if producer is None]


def _constant(recorder: Recorder, operand: Any, argument: int | None) -> ConstantDraft:
    cut = _cut_behind(recorder, operand)
    if not recorder.engine.is_tensor(operand):
        return ConstantDraft(None, Layout(()), summarize_values((), [operand]), cut, argument)
    layout = recorder.engine.layout(operand)
    value = recorder.values.read_if_small(operand, layout)
    return ConstantDraft(recorder.tensors.draft(operand), layout, value, cut, argument)


def notice_cut(
    recorder: Recorder,
    name: str,
    arguments: Sequence[Any],
    tensors: Sequence[Tensor],
    results: Sequence[Tensor],
    result: Any,
) -> list[Tensor]:
    """An op built no node. If it was fed from the graph, its results remember where from.

    Returns those of the results that are new.
    """
    given = set(map(id, tensors))
    fresh = [tensor for tensor in results if id(tensor) not in given]
    for leaf in fresh:
        if leaf.requires_grad and recorder.engine.base(leaf) is leaf:
            recorder.tensors.draft(leaf).made_at = recorder.source()
    if not (fresh or name in _TO_NUMBER) or _UNRELATED.match(name):
        return []
    if _PAIRED.match(name) and len(results) == len(tensors):
        for tensor, source in zip(results, tensors, strict=True):
            if id(tensor) not in given:
                recorder.tensors.draft(tensor).cut = _cut_of(recorder, name, [source], ())
        return fresh
    if _FITTED.match(name):
        tensors, arguments = tensors[:1], ()
    if (cut := _cut_of(recorder, name, tensors, arguments)) is None:
        return fresh
    for tensor in fresh:
        recorder.tensors.draft(tensor).cut = cut
    if type(result) is float:
        numbers = recorder.numbers_taken_out
        numbers[id(result)] = result, cut  # holding the number keeps its id unique
        if len(numbers) > _MOST_NUMBERS:
            del numbers[next(iter(numbers))]
    return fresh


def notice_flag(recorder: Recorder, tensor: Tensor) -> None:
    """`requires_grad` was set, which begins a leaf or freezes one."""
    draft = recorder.tensors.draft(tensor)
    if tensor.requires_grad:
        draft.made_at = draft.made_at or recorder.source()
    else:
        draft.is_frozen = True
        draft.exits = (("frozen", recorder.source()), *draft.exits[:_MOST_EXITS])


def _cut_of(
    recorder: Recorder, name: str, tensors: Sequence[Tensor], arguments: Sequence[Any]
) -> Cut | None:
    """This op if it took from the graph, or else the cut behind one of its inputs."""
    if attached := [tensor for tensor in tensors if tensor.requires_grad]:
        return _new_cut(recorder, name, attached)
    cuts = (_cut_behind(recorder, each) for each in (*tensors, *arguments))
    return next(filter(None, cuts), None)


def _new_cut(recorder: Recorder, name: str, tensors: Sequence[Tensor]) -> Cut:
    source = recorder.here.dead_checkpoint or recorder.source()
    if recorder.here.dead_checkpoint:
        how = "checkpoint"
    elif name in _TO_NUMBER or name in _DELIBERATE or recorder.tap.is_grad_enabled():
        how = _TO_NUMBER.get(name, name.strip("_"))
    else:
        how = "no_grad"
    drafts = [_attached_draft(recorder, tensor) for tensor in tensors]
    for draft in drafts:
        if (how, source) not in draft.exits:
            draft.exits = (*draft.exits[-_MOST_EXITS:], (how, source))
    return Cut(how, drafts[0], source)


def _attached_draft(recorder: Recorder, tensor: Tensor) -> TensorDraft:
    draft = recorder.tensors.draft(tensor)
    if draft.node is None and recorder.engine.is_origin_settled(tensor):
        draft = recorder.nodes.place(tensor)
        is_own_leaf = draft.node is None and recorder.engine.base(tensor) is tensor
        if is_own_leaf and recorder.tap.current_run() is None:
            recorder.tape.bystanders[draft] = None
    return draft


def _cut_behind(recorder: Recorder, operand: Any) -> Cut | None:
    if type(operand) is float:
        return recorder.numbers_taken_out.get(id(operand), (None, None))[1]
    draft = recorder.tensors.find(operand)
    return None if draft is None else draft.cut
