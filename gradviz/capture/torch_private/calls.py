"""The points at which torch's calls can be overheard, and who else is listening there.

The user's own calls pass through these functions, where no error could be contained. So importing
this module fails if torch lacks any of what they need.
"""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from ..patching import intercepted, patched

T = TypeVar("T")
NEEDED = (
    "_C._autograd._get_sequence_nr",
    "_C._current_graph_task_id",
    "_C._functorch.peek_interpreter_stack",
    "_C._get_function_stack_at",
    "_C._is_tracing",
    "_C._len_torch_function_stack",
    "_C._pop_torch_function_stack",
    "_C._push_on_torch_function_stack",
    "_guards._TLS",
    "nn.Module._call_impl",
)

for _path in NEEDED:
    try:
        operator.attrgetter(_path)(torch)
    except AttributeError:
        raise ImportError(
            f"torch {torch.__version__} has no torch.{_path}, so what it runs is unknown. Take a "
            "snapshot instead, or use a torch from 2.10 to 2.14."
        ) from None

next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def is_inside_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_being_traced() -> bool:
    """Whether ops run to be compiled, and not for their results."""
    contexts = vars(torch._guards._TLS)  # their own getters raise and catch an error each time
    compiling = contexts.get("compile_context") or contexts.get("tracing_context")
    return bool(compiling) or torch._C._is_tracing()


def is_being_transformed() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def hide_from_compiler(function: Callable[..., Any], *, with_callees: bool = False) -> None:
    """Keep `torch.compile` from taking a frame of `function` for code to be compiled."""
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(
        actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT
    )
    frames.set_code_exec_strategy(function.__code__, strategy)


# The stack of torch function modes, which is per thread and follows a pass to a device's thread


def innermost_mode(kind: type[T]) -> T | None:
    for at in reversed(range(torch._C._len_torch_function_stack())):
        if isinstance(mode := torch._C._get_function_stack_at(at), kind):
            return mode
    return None


def swap_mode(kind: type, new: TorchFunctionMode | None) -> Any:
    """Put `new` in the place of the mode of this `kind`, or on top, and return the old one."""
    count = torch._C._len_torch_function_stack()
    modes: list[Any] = [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]
    old = next((mode for mode in modes if isinstance(mode, kind)), None)
    for mode in [*modes, new] if old is None else [new if m is old else m for m in modes]:
        if mode is not None:
            torch._C._push_on_torch_function_stack(mode)
    return old


# The choke points. Each wrapper is given the original as its first argument.


def intercept_backward(around: Callable[..., Any]) -> AbstractContextManager[None]:
    return intercepted(torch.autograd, "_engine_run_backward", around)


def wrap_backward(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    original = vars(torch.autograd)["_engine_run_backward"]

    def engine_run_backward(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return wrapper(original, *args, **kwargs)

    hide_from_compiler(engine_run_backward)
    return patched(torch.autograd, "_engine_run_backward", engine_run_backward)


def wrap_module_calls(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Through the slot of `Module.compile`: global hooks would miss a KeyboardInterrupt."""

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_compiling():
            return module._call_impl(*args, **kwargs)
        return wrapper(module._call_impl, module, args, kwargs)

    hide_from_compiler(call)
    return patched(torch.nn.Module, "_compiled_call_impl", call)


def wrap_custom_functions(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """In the base class, to which even an `apply` that was looked up long ago leads.

    From torch 2.14 `Function.apply` is built in, and only later lookups can be wrapped.
    """
    built_in = vars(torch._C._FunctionBase)["apply"]
    base: type = torch.autograd.Function
    if vars(base)["apply"] is not built_in:
        base = torch.autograd.function._SingleLevelFunction

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        original = built_in.__get__(None, function)
        if function.__name__ == "_NoopSaveInputs":  # older checkpoints' storage, not an op
            return original(*args, **kwargs)
        return wrapper(original, args, kwargs)

    hide_from_compiler(apply)
    return patched(base, "apply", classmethod(apply))
