"""Looks at what an op computed: for inf and NaN, and for units that never fire.

A healthy result costs one reduction. Its inputs are read only once it is known to be bad, which
on a device would mean waiting, so there they are not read.
"""

import math
import re
from collections.abc import Sequence

from ..engine import Tensor
from .drafts import NodeDraft, OperandDraft, TensorDraft
from .recorder import Recorder
from .values import is_nonfinite

# These compute nothing, so their result is as finite as their input.
_COPIES = frozenset({"clone", "contiguous", "detach", "data", "reshape", "flatten"})
_UNWRITTEN = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_CHANNELS_FIRST = re.compile("Convolution|BatchNorm|GroupNorm")
_FEWEST_UNITS = _FEWEST_SAMPLES = 16
_MOST_OPERANDS = 8


def inspect(
    recorder: Recorder, name: str, tensor: Tensor, draft: TensorDraft, inputs: Sequence[Tensor]
) -> None:
    """`tensor` is a result with a node of its own, from the op called `name`."""
    node = draft.node
    if node is None or node.is_leaf:
        return
    if draft.value is None and _is_computed(recorder, name, tensor, inputs):
        draft.value = recorder.values.read_extremes(tensor, draft.layout)
    if node.op == "ReluBackward0":
        _count_firing_units(recorder, tensor, node)
    if draft.layout.device == "cpu" and is_nonfinite(draft.value):
        named = [(each, recorder.tensors.draft(each)) for each in inputs if each is not tensor]
        node.operands = operands(recorder, named, tensor)
        # `2 / x` runs as `x.reciprocal() * 2`, and it is the reciprocal that goes wrong.
        if name in ("__rdiv__", "__rtruediv__") and (reciprocal := node.inputs[0][0]) is not None:
            reciprocal.operands = node.operands


def inspect_constant(
    recorder: Recorder, name: str, results: Sequence[Tensor], inputs: Sequence[Tensor]
) -> None:
    """An op outside the graph can spoil the data that enters it later."""
    for tensor in results:
        layout = recorder.engine.layout(tensor)
        if layout.device != "cpu" or name in _UNWRITTEN:
            continue
        earlier = (each.spoiled_at for each in map(recorder.tensors.find, inputs) if each)
        spoiled_at = next(filter(None, earlier), None)
        if _is_computed(recorder, name, tensor, inputs):
            if not is_nonfinite(recorder.values.read_extremes(tensor, layout)):
                continue
            if spoiled_at is None and not any(_is_spoiled(recorder, each) for each in inputs):
                spoiled_at = recorder.source()
        if spoiled_at is not None:
            recorder.tensors.draft(tensor).spoiled_at = spoiled_at


def operands(
    recorder: Recorder, tensors: Sequence[tuple[Tensor, TensorDraft | None]], bad: Tensor
) -> list[OperandDraft]:
    """Each of `tensors` whole if it is not finite, and else at the elements where `bad` is not."""
    found = []
    for tensor, draft in tensors[:_MOST_OPERANDS]:
        if "float" in (recorder.engine.layout(tensor).dtype or ""):
            value = recorder.values.read(tensor)
            if not is_nonfinite(value):
                picked = recorder.tap.where_nonfinite(tensor, bad)
                value = value if picked is None else recorder.values.read(picked)
            found.append(OperandDraft(draft, value, None if draft is None else draft.spoiled_at))
    return found


def _is_computed(recorder: Recorder, name: str, result: Tensor, inputs: Sequence[Tensor]) -> bool:
    """A view counts if its base never left the op, as in `linear` on a batch of sequences."""
    base = recorder.engine.base
    if name in _COPIES:
        return False
    return (whole := base(result)) is result or all(base(each) is not whole for each in inputs)


def _is_spoiled(recorder: Recorder, tensor: Tensor) -> bool:
    layout = recorder.engine.layout(tensor)
    return layout.device == "cpu" and is_nonfinite(recorder.values.read_extremes(tensor, layout))


def _count_firing_units(recorder: Recorder, tensor: Tensor, node: NodeDraft) -> None:
    shape, producer = node.outputs[0].layout.shape or (), node.inputs[0][0]
    if len(shape) < 2:
        return
    is_channels_first = len(shape) > 3 or (producer and _CHANNELS_FIRST.search(producer.op))
    axis = 1 if is_channels_first else len(shape) - 1
    if shape[axis] >= _FEWEST_UNITS and math.prod(shape) >= _FEWEST_SAMPLES * shape[axis]:
        firing = recorder.tap.count_firing(tensor, axis)
        node.units = None if firing is None else (shape[axis], recorder.values.read(firing))
