"""Reads the gradients of a pass, each just once.

Most arrive as they were sent, and many nodes only reshape one or pass it on.
"""

from collections.abc import Hashable, Sequence

from ...graph import Shape
from ..engine import Tensor
from .drafts import Gradients, NodeDraft, StepDraft
from .tap import Tap
from .values import Reading, Values

_Sighting = tuple[Hashable, Shape | None, Reading]  # a tensor's footprint, shape and reading
_Seen = dict[Hashable, _Sighting]  # by footprint
_Parcel = tuple[int, int, _Sighting]  # with the tensor's id and version


class GradientReader:
    def __init__(self, tap: Tap, values: Values) -> None:
        self._footprint, self._version, self._values = tap.footprint, tap.version, values
        self._in_transit: dict[tuple[NodeDraft | None, int], _Parcel | None] = {}
        self._arrived: dict[NodeDraft, _Seen] = {}

    def received(self, step: StepDraft, tensors: Sequence[Tensor | None]) -> Gradients:
        seen = self._arrived[step.node] = {}
        readings: Gradients = ()
        for slot, tensor in enumerate(tensors):
            sent = self._in_transit.pop((step.node, slot), None)
            if tensor is None:
                readings += (None,)
                continue
            # The user's code can write to a tensor and leave its version as it was.
            if sent and not step.hooks and sent[:2] == (id(tensor), self._version(tensor)):
                sighting = seen[sent[2][0]] = sent[2]
            else:
                sighting = self._read(tensor, seen)
            readings += (sighting[2],)
        return readings

    def sent(self, step: StepDraft, tensors: Sequence[Tensor | None]) -> Gradients:
        seen, edges = self._arrived.pop(step.node, {}), step.node.inputs
        if step.hooks or step.node.custom:
            seen.clear()
        readings: list[Reading | None] = [None] * len(tensors)
        for at, tensor in enumerate(tensors):
            if tensor is not None:
                footprint, _, readings[at] = sighting = self._read(tensor, seen)
                if at < len(edges) and footprint is not None:
                    is_alone = edges[at] not in self._in_transit  # or else a sum will arrive
                    parcel = id(tensor), self._version(tensor), sighting
                    self._in_transit[edges[at]] = parcel if is_alone else None
        return tuple(readings)

    def _read(self, tensor: Tensor, seen: _Seen) -> _Sighting:
        footprint = self._footprint(tensor)
        if footprint is None:
            return None, None, self._values.read(tensor)
        shape, known = tensor.shape, seen.get(footprint)
        if known is None:
            known = seen[footprint] = footprint, shape, self._values.read(tensor)
        if known[1] == shape:
            return known
        return footprint, shape, self._values.reshaped(known[2], tuple(shape))
