"""Where torch keeps the hooks of tensors, nodes and modules."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..engine import HookSite, LiveNode

_TENSOR_HOOK_TABLES = [
    ("tensor", "_backward_hooks"),
    ("post_accumulate", "_post_accumulate_grad_hooks"),
]
_MODULE_HOOK_TABLES = [
    (f"module_{kind}", f"_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


def hook_tables(tensor: torch.Tensor) -> Iterator[tuple[str, Any]]:
    for kind, attribute in _TENSOR_HOOK_TABLES:
        if (table := getattr(tensor, attribute, None)) is not None:
            yield kind, table


def module_hooks(module: torch.nn.Module) -> Iterator[tuple[str, Callable[..., Any]]]:
    for kind, table in _MODULE_HOOK_TABLES:
        if hooks := vars(module).get(table):
            yield from ((kind, getattr(hook, "hook", hook)) for hook in list(hooks.values()))


def node_hooks(node: LiveNode) -> list[HookSite]:
    """torch lists no node's hooks, but the handle of one more hook leads to its neighbours."""
    with node.register_prehook(_do_nothing) as pre, node.register_hook(_do_nothing) as post:
        return hooks_before(pre, post)


def hooks_before(pre: Any, post: Any) -> list[HookSite]:
    """The other hooks of the node that has just given out these two handles."""
    try:
        early, late = pre.hooks_dict_ref(), post.hooks_dict_ref()
    except AttributeError:
        return []
    if len(early) == len(late) == 1:
        return []
    return [*_node_hooks("node_pre", early), *_node_hooks("node_post", late)]


def _node_hooks(kind: str, table: Any) -> Iterator[HookSite]:
    for key, function in list(table.items())[:-1]:
        owner = closure_of(function).get("self")
        if isinstance(owner, torch.utils.hooks.BackwardHook):
            yield from _module_hooks(owner, is_at_input="_set_user_hook" in function.__qualname__)
        elif type(function).__name__ == "_WrappedHook":  # from the older register_backward_hook
            yield HookSite("module_backward", table, key, function.hook)
        else:
            yield HookSite(kind, table, key, function)


def _module_hooks(owner: Any, is_at_input: bool) -> Iterator[HookSite]:
    tables = [] if is_at_input else [("module_backward_pre", owner.user_pre_hooks)]
    # With no input that needs a gradient, torch calls the hooks from the module's output.
    if is_at_input or owner.input_tensors_index is None:
        tables.append(("module_backward", owner.user_hooks))
    for kind, table in tables:
        for at, hook in enumerate(table):
            yield HookSite(kind, table, at, getattr(hook, "hook", hook), position=1)


def closure_of(function: Any) -> dict[str, Any]:
    try:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return {name: cell.cell_contents for name, cell in cells}
    except (AttributeError, ValueError):
        return {}


def _do_nothing(*_: object) -> None:
    return None
