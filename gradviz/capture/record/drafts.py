"""The records of a graph while they are being written. None keeps a tensor or a node alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...graph import Hook, SavedState, Shape, Source
from ..engine import Layout, Module, Tensor
from .values import Reading

Gradients = tuple[Reading | None, ...]
PassKind = Literal["backward", "grad"]
WriteKind = Literal["op", "view", "out", "optimizer"]
_UNKNOWN = Layout()


def _gone() -> None:
    return None


@dataclass(slots=True, eq=False)
class ModuleDraft:
    """A module, called `name` within `parent`. `lines` are those on which its own ops ran.

    `called` is the time of its latest call, and `called_at` the line of its first.
    """

    module: Callable[[], Module | None]
    parent: ModuleDraft | None
    name: str
    lines: set[Source | None] = field(default_factory=set)
    path: str | None = None
    called: int | None = None
    called_at: Source | None = None


class Cut(NamedTuple):
    """How, where and from which tensor a value left the graph."""

    how: str
    tensor: TensorDraft
    source: Source | None


@dataclass(slots=True, eq=False)
class TensorDraft:
    """A tensor, up to the write that gives it another node. A constant has no `node`.

    `owner` is the module whose parameter or buffer it is, with its name there, and a tied one has
    `other_owners`. `path` is its owner and name as the user's variables spell them. `cut` is how
    its value came out of the graph, and `exits` how it was itself taken out, or frozen. A leaf may
    have been `made_at` a known line.
    """

    layout: Layout = _UNKNOWN
    node: NodeDraft | None = None
    slot: int = 0
    tensor: Callable[[], Tensor | None] = _gone
    name: str | None = None
    path: str | None = None
    owner: tuple[ModuleDraft, str] | None = None
    other_owners: tuple[tuple[ModuleDraft, str], ...] = ()
    cut: Cut | None = None
    value: Reading | None = None
    grad: Reading | None = None
    hook_tables: tuple[tuple[str, weakref.ref[Any]], ...] = ()
    exits: tuple[tuple[str, Source | None], ...] = ()
    is_frozen: bool = False
    made_at: Source | None = None
    spoiled_at: Source | None = None


class OperandDraft(NamedTuple):
    tensor: TensorDraft | None
    value: Reading
    spoiled_at: Source | None


@dataclass(slots=True, eq=False)
class WriteDraft:
    """`tensor` is what was written to, as it was afterwards, and `name` what it was called."""

    kind: WriteKind
    source: Source | None
    tensor: TensorDraft
    name: str | None
    shape: Shape | None
    time: int


class RegistrationDraft(NamedTuple):
    """A hook from before the block has no `source`, and a `time` of -1."""

    hook: Hook
    source: Source | None
    time: int
    tensor: TensorDraft | None = None
    module: ModuleDraft | None = None


@dataclass(slots=True, eq=False)
class SavedDraft:
    """`held` has the storages for which the slot stands in the memory account."""

    slot: str
    state: SavedState
    note: str | None
    nbytes: int | None = None
    charged: int = 0
    storage: int | None = None
    held: tuple[Hashable, ...] = ()
    layout: Layout = _UNKNOWN
    tensor: TensorDraft | None = None
    value: Reading | None = None


class ConstantDraft(NamedTuple):
    """`tensor` is `None` for a Python number."""

    tensor: TensorDraft | None
    layout: Layout
    value: Reading | None
    cut: Cut | None
    argument: int | None = None


class Birth(NamedTuple):
    """The circumstances in which nodes were built. A `stretch` of work is kept together."""

    stretch: object
    source: Source | None = None
    module: ModuleDraft | None = None
    built_by: PassDraft | None = None
    recomputed: bool = False


UNSEEN = Birth(stretch=None)  # before the block, or on a thread that was not followed


@dataclass(slots=True, eq=False)
class NodeDraft:
    """`depth` is the longest chain of nodes behind this one. Times are ticks of the tape.

    `writes` has those that spoiled its saved tensors, by slot. `units` is how many a ReLU has, and
    how many of them fired.
    """

    op: str
    birth: Birth
    inputs: list[tuple[NodeDraft | None, int]]
    outputs: list[TensorDraft]
    attributes: dict[str, str] = field(default_factory=dict)
    saved: list[SavedDraft] = field(default_factory=list)
    constants: Sequence[ConstantDraft] = ()
    hooks: dict[Hashable, Hook] = field(default_factory=dict)
    is_leaf: bool = False
    parameter: bool = False
    custom: bool = False
    depth: int = 0
    born: int = 0
    died: int | None = None
    was_in_pass: bool = False
    writes: tuple[tuple[str | None, WriteDraft], ...] = ()
    operands: Sequence[OperandDraft] = ()
    units: tuple[int, Reading] | None = None


class HookCallDraft(NamedTuple):
    """`differences` holds, for each gradient, whether the hook changed it."""

    hook: Hook
    before: Gradients
    after: Gradients = ()
    differences: tuple[bool | Reading | None, ...] = (None,)


@dataclass(slots=True, eq=False)
class StepDraft:
    node: NodeDraft
    received: Gradients = ()
    sent: Gradients = ()
    freed: tuple[str, ...] = ()
    grad_before: Reading | None = None
    grad_after: Reading | None = None
    hooks: tuple[HookCallDraft, ...] = ()
    loans: tuple[SavedDraft, ...] = ()
    operands: Sequence[OperandDraft] = ()


@dataclass(slots=True, eq=False)
class PassDraft:
    """`loans` stand in the memory account for recomputed tensors, until the pass ends at most."""

    kind: PassKind
    source: Source | None
    retain_graph: bool
    create_graph: bool
    began: int
    roots: list[tuple[NodeDraft, int]] = field(default_factory=list)
    steps: list[StepDraft] = field(default_factory=list)
    loans: list[SavedDraft] = field(default_factory=list)
    error: str | None = None
    failed: NodeDraft | None = None


Sample = tuple[int, int, NodeDraft | None, StepDraft | None]  # time, bytes, and after what
