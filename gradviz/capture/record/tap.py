"""What the recorder needs of an engine beyond reading it, and how the taps are found."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ..engine import Engine, HookSite, LiveNode, Module, Origin, Tensor

if TYPE_CHECKING:
    from .backward import Run
    from .recorder import Recorder

T = TypeVar("T")

# The module whose import shows that an engine is in use, and its tap.
_TAPS = {"torch": "torch_tap", "gradviz.micro": "micro_tap"}
ENGINE_MODULES = tuple(_TAPS)


class Tap(Protocol):
    engine: Engine

    def installed(self, recorder: Recorder) -> AbstractContextManager[object]:
        """A context in which the engine reports to `recorder`."""

    def following(self, recorder: Recorder) -> AbstractContextManager[object]:
        """A context in which it reports the ops of one more thread, the current one."""

    def quietly(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call `action` so that neither the tap nor the user's code sees the ops it runs."""

    def current_run(self) -> Run | None:
        """The backward call on whose behalf this thread is working."""

    def next_sequence_number(self) -> int: ...

    def is_grad_enabled(self) -> bool: ...

    def version(self, tensor: Tensor) -> int: ...

    def is_on_host(self, tensor: Tensor, /) -> bool:
        """Whether its values can be had without waiting for a device."""

    def retains_grad(self, tensor: Tensor) -> bool:
        """Answered without reading `grad_fn`, which may rebuild that of a view or raise."""

    def edge(self, root: Any) -> Origin | None:
        """Where a pass from `root` begins, be it a leaf."""

    def footprint(self, tensor: Tensor) -> Hashable | None:
        """Equal for two live tensors only if they have the same elements.

        The order may differ only where they are too many for a summary to list.
        """

    def metadata(self, node: LiveNode, /) -> dict[str, Any]:
        """A dict that lives as long as `node`."""

    def copy(self, tensor: Tensor) -> Tensor: ...

    def differs(self, first: Tensor, second: Tensor) -> Tensor | None:
        """A boolean scalar that stays on the device, if the two can be compared."""

    def extremes(self, tensor: Tensor) -> tuple[float, float] | Tensor | None:
        """The least and greatest of a float tensor. Away from the host, as a vector of two."""

    def where_nonfinite(self, tensor: Tensor, bad: Tensor) -> Tensor | None:
        """The elements of `tensor` at which `bad` is inf or NaN, if it broadcasts to `bad`."""

    def count_firing(self, tensor: Tensor, axis: int) -> Tensor | None:
        """A scalar on the device: how many slices along `axis` of a ReLU's result are not zero."""

    def module_hooks(self, module: Module) -> Iterable[tuple[str, Callable[..., Any]]]:
        """The hooks on `module`, each with its kind."""

    def is_replica(self, module: Module) -> bool:
        """Whether `module` is a copy that stands in for a child of the module calling it."""

    def hook_tables(self, tensor: Tensor) -> Iterable[tuple[str, Any]]:
        """The dicts that hold the hooks of `tensor`, by kind of hook."""

    def probe(
        self, node: LiveNode, /, before: Callable[..., None], after: Callable[..., None]
    ) -> tuple[Iterable[Any], Iterable[HookSite]]:
        """Register hooks that run around `node`, each after the user's hooks of its kind.

        Returns their handles, and the hooks that were on the node already.
        """


def engines_to_tap() -> list[str]:
    """Those imported. If there are none, the block itself must import one."""
    return engines_imported() or [name for name in _TAPS if importlib.util.find_spec(name)]


def tap_of(engine: str) -> Tap:
    tap: Tap = importlib.import_module(f".{_TAPS[engine]}", __package__).TAP
    return tap


def engines_imported() -> list[str]:
    return [name for name in _TAPS if sys.modules.get(name)]
