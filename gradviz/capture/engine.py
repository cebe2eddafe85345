"""What capture needs to know of an autograd engine, and how the right one is found."""

import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..graph import Hook, SavedState, Shape, Summary

# An engine's own objects. Only its adapter looks inside them.
LiveNode = Any
Tensor = Any
Module = Any

Origin = tuple[LiveNode, int]


class Layout(NamedTuple):
    shape: Shape | None = None
    dtype: str | None = None
    device: str | None = None


@dataclass(slots=True)
class Slot:
    """A saved slot as found on a live node.

    `tensor` is the saved tensor, where it can be read with no side effect. `payload` is whatever
    else the slot keeps alive. `output` is set when the tensor is one of the node's own results.
    A stale slot has the `version` at which it was saved.
    """

    name: str
    state: SavedState
    tensor: Tensor | None = None
    payload: Sequence[Tensor] = ()
    output: int | None = None
    note: str | None = None
    version: int | None = None


class HookSite(NamedTuple):
    """`table[key]` is where the engine finds the user's `function`.

    The gradients that the hook may replace are its argument number `position`. A tensor's hook
    has that tensor's slot as its `output`.
    """

    kind: str
    table: Any
    key: Hashable
    function: Callable[..., Any]
    position: int = 0
    output: int | None = None


class FlatStorage(NamedTuple):
    """The memory behind a tensor, as `length` elements of its dtype.

    `read` gives the numbers at some positions, or `None` for each where `note` says why not.
    """

    length: int
    read: Callable[[list[int]], Sequence[complex | None]]
    note: str | None = None


CTX_STASH_NOTE = "kept as an attribute of ctx, so backward does not free it and writes go unnoticed"


def stale_note(saved_version: object, version: object) -> str:
    return f"saved at version {saved_version}, since written in place and now at {version}"


class Reader(Protocol):
    """Summarises tensors without holding them or waiting for their device."""

    def read(self, tensor: Tensor) -> Callable[[], Summary]:
        """Start on `tensor` as it is now. Calling the result may wait for the device.

        The first such call fetches everything read so far, in one transfer per device.
        """


class Engine(Protocol):
    """A thin, read-only view of one engine. Each adapter module implements it."""

    def is_tensor(self, thing: object) -> bool: ...

    def is_module(self, thing: object) -> bool: ...

    def module_state(self, module: Module) -> Iterable[tuple[str, Tensor]]:
        """The parameters and buffers inside `module`, a tied one under each of its names."""

    def is_stateless(self, module: Module) -> bool:
        """Whether `module` has neither parameters nor inner modules."""

    def is_parameter(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a module parameter, frozen or not, or a view of one."""

    def looking(self) -> AbstractContextManager[object]:
        """A context in which reading tensors records nothing and runs none of the user's code."""

    def reader(self) -> Reader: ...

    def layout(self, tensor: Tensor) -> Layout: ...

    def storages(self, tensor: Tensor) -> dict[Hashable, int]:
        """The bytes of each storage behind `tensor`, by an identity that its views share."""

    def flat_storage(self, tensor: Tensor) -> FlatStorage:
        """Copies nothing. Raises `TypeError` if strides do not describe `tensor`."""

    def origin(self, tensor: Tensor) -> Origin | None:
        """The node and output slot that produced `tensor`; `None` for a leaf or a constant."""

    def is_origin_settled(self, tensor: Tensor) -> bool:
        """False for a view whose `grad_fn` might be rebuilt by the very act of reading it."""

    def base(self, tensor: Tensor) -> Tensor:
        """The tensor that `tensor` is a view of, or else itself."""

    def makes_view(self, node: LiveNode, view: Tensor) -> bool:
        """Whether `node`, whose input is the base of `view`, is that view's rebuilt `grad_fn`."""

    def grad(self, tensor: Tensor) -> Tensor | None:
        """`.grad`, or `None` with no warning where it is not kept."""

    def tensor_hooks(self, tensor: Tensor, output: int) -> list[Hook]: ...

    def why_no_graph(self, tensor: Tensor) -> str | None:
        """A cause that only this engine has, for a tensor that does not require grad."""

    def op(self, node: LiveNode) -> str: ...

    def is_custom(self, node: LiveNode) -> bool: ...

    def sequence_number(self, node: LiveNode) -> int: ...

    def leaf(self, node: LiveNode) -> Tensor | None:
        """The leaf that `node` accumulates into, if it is such a node."""

    def outputs(self, node: LiveNode) -> list[Layout]: ...

    def attributes(self, node: LiveNode) -> dict[str, str]: ...

    def saved(self, node: LiveNode) -> list[Slot]: ...

    def node_hooks(self, node: LiveNode) -> list[Hook]: ...

    def make_safe_to_free(self, node: LiveNode) -> None:
        """Undo any harm that having visited `node` does to the freeing of a deep graph."""


# The module whose import shows that an engine is in use, and its adapter.
_ADAPTERS = {"torch": "torch_adapter", "gradviz.micro": "micro_adapter"}


def engines_in_use() -> list[Engine]:
    """The adapters of the engines that the user has imported. This never imports an engine."""
    return [_adapter(name) for module, name in _ADAPTERS.items() if sys.modules.get(module)]


def engine_of(thing: object) -> Engine | None:
    """The engine that `thing` is a tensor of."""
    return next((engine for engine in engines_in_use() if engine.is_tensor(thing)), None)


@functools.cache
def _adapter(name: str) -> Engine:
    engine: Engine = importlib.import_module(f".{name}", __package__).ENGINE
    return engine
