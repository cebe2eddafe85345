"""Makes torch report to a recorder."""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..engine import HookSite, LiveNode, Origin
from ..patching import patched
from ..torch_adapter import ENGINE
from ..torch_private.calls import (
    hide_from_compiler,
    innermost_mode,
    is_being_traced,
    is_being_transformed,
    next_sequence_number,
    swap_mode,
    wrap_backward,
    wrap_custom_functions,
    wrap_module_calls,
)
from ..torch_private.hooks import hook_tables, hooks_before, module_hooks
from ..torch_private.parallel import is_replica
from ..torch_private.tensors import footprint_of, is_plain, quietly, version_of
from . import torch_values
from .backward import Request, Run, run_recorded_backward
from .forward import run_lookup, run_module, run_op
from .recorder import Recorder
from .registrations import module_registrars
from .tap import Tap

# Calls that build no node and take no value out of the graph.
_NOT_OPS = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "stride", "dtype", "device", "layout", "__len__"}
    | {"requires_grad", "grad_fn", "is_leaf", "is_nested", "is_sparse", "is_cuda", "__set__"}
    | {"is_floating_point", "is_complex", "is_contiguous", "_set_grad_enabled"}
)
_FUSING_MODULES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_TRANSFORM_NOTE = (
    "Ops under a torch.func transform were not recorded. Any nodes that they left have no source."
)


class _OpMode(TorchFunctionMode):
    """Sees the ops of one thread. torch carries it, and so `run`, to the threads of a pass."""

    def __init__(self, recorder: Recorder, run: Run | None = None) -> None:
        self.recorder, self.run = recorder, run

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if not self.recorder.tape.is_open:
            _leave_this_thread_soon()
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        elif name == "__set__" and getattr(function.__self__, "__name__", "") == "requires_grad":
            name = "requires_grad_"
        if name in _NOT_OPS or not _is_recordable(self.recorder):
            return function(*args, **kwargs)
        if name == "grad" and function.__name__ == "__get__":  # and not autograd.grad
            return run_lookup(self.recorder, function, args)
        # torch takes a mode off the stack while it runs, so it cannot be found there.
        outer, _handling.run = _handling.run, self.run
        try:
            return run_op(self.recorder, name, function, args, kwargs)
        finally:
            _handling.run = outer


def _leave_this_thread_soon() -> None:
    """A thread that outlives the block still has the mode, which only that thread can remove.

    Not from inside the mode, which torch then puts back: so at the first call or return after.
    """

    def leave(*_: object) -> None:
        if swap_mode(_OpMode, None) is not None:
            sys.setprofile(None)

    if sys.getprofile() is None:
        sys.setprofile(leave)


class _Handling(threading.local):
    run: Run | None = None


_handling = _Handling()


def _is_recordable(recorder: Recorder) -> bool:
    if not recorder.tape.is_open or is_being_traced():
        return False
    if is_being_transformed():
        recorder.tape.note(_TRANSFORM_NOTE)
        return False
    return True


class _ModeSwapped:
    """A context in which this thread has `mode` in place of whichever `_OpMode` it had."""

    def __init__(self, mode: _OpMode | None) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        self._previous = swap_mode(_OpMode, self._mode)

    def __exit__(self, *_: object) -> None:
        swap_mode(_OpMode, self._previous)


class _FusedPathsOpen:
    """In eval mode, attention asks whether any mode is active, and if so gives up its fused kernel.

    That would change its results in the last bits, so while it runs the answer leaves ours out.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                ask = functools.partial(self._ask, torch.overrides.has_torch_function)
                self._undo.enter_context(patched(torch.overrides, "has_torch_function", ask))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    @staticmethod
    def _ask(original: Callable[[Any], bool], arguments: Any) -> bool:
        with _ModeSwapped(None):
            return original(arguments)


_fused_paths_open = _FusedPathsOpen()


def _call_module(
    recorder: Recorder,
    call: Callable[..., Any],
    module: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    __tracebackhide__ = True
    if is_being_traced() or not recorder.tape.is_open:
        return call(*args, **kwargs)
    if innermost_mode(_OpMode) is None:
        with _ModeSwapped(_OpMode(recorder, _handling.run)):  # a thread that was not followed
            return _call_module(recorder, call, module, args, kwargs)
    if isinstance(module, _FUSING_MODULES) and not module.training:
        with _fused_paths_open:
            return run_module(recorder, module, call, args, kwargs)
    return run_module(recorder, module, call, args, kwargs)


def _apply_function(
    recorder: Recorder, apply: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    __tracebackhide__ = True
    if torch.compiler.is_compiling() or not _is_recordable(recorder):
        return apply(*args, **kwargs)
    is_checkpoint = "Checkpoint" in getattr(apply, "__self__", type).__name__
    return run_op(recorder, "checkpoint" if is_checkpoint else "apply", apply, args, kwargs)


def _noticed_parameters(recorder: Recorder) -> Any:
    """`Parameter(tensor)` drops the tensor's history, and no mode sees it."""
    make = nn.Parameter.__new__

    @functools.wraps(make)
    def new(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_compiling() or not _is_recordable(recorder):
            return make(*args, **kwargs)
        return run_op(recorder, "Parameter", make, args, kwargs)

    hide_from_compiler(new)
    return staticmethod(new)


def _run_backward(
    recorder: Recorder, original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any
) -> Any:
    __tracebackhide__ = True
    if torch.compiler.is_compiling() or not _is_recordable(recorder):
        return original(roots, *args, **kwargs)

    def engine_call(run: Run | None) -> Any:
        __tracebackhide__ = True
        with _ModeSwapped(_OpMode(recorder, run)):
            return original(roots, *args, **kwargs)

    names = ("grad_tensors", "keep_graph", "create_graph", "inputs", "unused", "accumulate_grad")
    given = dict(zip(names, args, strict=False)) | kwargs
    flags = bool(given.get("keep_graph")), bool(given.get("create_graph"))
    request = Request("backward" if given.get("accumulate_grad") else "grad", roots, *flags)
    return run_recorded_backward(recorder, request, engine_call)


class TorchTap:
    engine = ENGINE
    quietly = staticmethod(quietly)
    next_sequence_number = staticmethod(next_sequence_number)
    is_grad_enabled = staticmethod(torch.is_grad_enabled)
    footprint = staticmethod(footprint_of)
    version = staticmethod(version_of)
    metadata = operator.attrgetter("metadata")
    is_on_host = operator.attrgetter("is_cpu")
    is_replica = staticmethod(is_replica)
    hook_tables = staticmethod(hook_tables)
    module_hooks = staticmethod(module_hooks)
    extremes = staticmethod(torch_values.extremes)
    where_nonfinite = staticmethod(torch_values.where_nonfinite)
    count_firing = staticmethod(torch_values.count_firing)

    @contextlib.contextmanager
    def installed(self, recorder: Recorder) -> Iterator[None]:
        with (
            wrap_backward(functools.partial(_run_backward, recorder)),
            wrap_module_calls(functools.partial(_call_module, recorder)),
            wrap_custom_functions(functools.partial(_apply_function, recorder)),
            patched(nn.Parameter, "__new__", _noticed_parameters(recorder)),
            self.following(recorder),
            contextlib.ExitStack() as undo,
        ):
            for registrar in module_registrars(recorder, nn.Module):
                undo.enter_context(patched(*registrar))
            yield

    def following(self, recorder: Recorder) -> _ModeSwapped:
        return _ModeSwapped(_OpMode(recorder))

    def current_run(self) -> Run | None:
        mode = innermost_mode(_OpMode)
        return _handling.run if mode is None else mode.run

    def retains_grad(self, tensor: torch.Tensor) -> bool:
        return tensor.retains_grad

    def edge(self, root: Any) -> Origin | None:
        if isinstance(root, torch.Tensor):
            if not root.requires_grad:
                return None
            if root.grad_fn is not None:
                return root.grad_fn, root.output_nr
            root = torch.autograd.graph.get_gradient_edge(root)
        return root.node, root.output_nr

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone() if is_plain(tensor) else tensor

    def differs(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor | None:
        if all(
            is_plain(t) and t.layout is torch.strided and not t.is_nested for t in (first, second)
        ):
            return ((first != second) & ~(first.isnan() & second.isnan())).any()
        return None

    def probe(
        self, node: LiveNode, before: Callable[..., None], after: Callable[..., None]
    ) -> tuple[Iterable[Any], Iterable[HookSite]]:
        pre, post = node.register_prehook(before), node.register_hook(after)
        return (pre, post), hooks_before(pre, post)


for _relay in (
    _OpMode.__torch_function__,
    _call_module,
    _apply_function,
    run_op,
    run_lookup,
    run_module,
):
    hide_from_compiler(_relay)
for _observer in (
    Recorder.safely,
    _is_recordable,
    _run_backward,
    innermost_mode,
    is_being_traced,
    _ModeSwapped.__enter__,
    _ModeSwapped.__exit__,
    _FusedPathsOpen.__enter__,
    _FusedPathsOpen.__exit__,
):
    hide_from_compiler(_observer, with_callees=True)

TAP: Tap = TorchTap()
