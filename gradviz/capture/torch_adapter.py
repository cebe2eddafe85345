"""torch, as capture sees an engine."""

import contextlib
from collections.abc import Iterator

import torch

from ..graph import Hook
from .attributes import geometry_of, spell_arguments, spell_attributes
from .engine import CTX_STASH_NOTE, Engine, Layout, LiveNode, Origin, Slot
from .source import describe_hook
from .torch_private.hooks import hook_tables, node_hooks
from .torch_private.nodes import (
    built_in_slots,
    custom_slots,
    is_custom,
    output_layouts,
    saved_arguments,
    sequence_number,
)
from .torch_private.tensors import (
    base_of,
    is_flagged_as_parameter,
    layout_of,
    storages_of,
    tensors_in,
    user_code_disabled,
    was_written,
)
from .torch_reader import TorchReader
from .torch_storage import flat_storage_of

_INPUTS_KEY = "gradviz.next_functions"


class TorchEngine:
    base = staticmethod(base_of)
    flat_storage = staticmethod(flat_storage_of)
    is_custom = staticmethod(is_custom)
    layout = staticmethod(layout_of)
    sequence_number = staticmethod(sequence_number)
    storages = staticmethod(storages_of)

    def is_tensor(self, thing: object) -> bool:
        # Not isinstance(), which would wake lazy proxies among a notebook's variables.
        return issubclass(type(thing), torch.Tensor)

    def is_module(self, thing: object) -> bool:
        return issubclass(type(thing), torch.nn.Module)

    def module_state(self, module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        state = [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]
        return (entry for entry in state if not torch.nn.parameter.is_lazy(entry[1]))

    def is_stateless(self, module: torch.nn.Module) -> bool:
        return next(module.children(), None) is None and next(module.parameters(), None) is None

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        whole = base_of(tensor)  # isinstance() says the same, but runs Python in a metaclass
        return issubclass(type(whole), torch.nn.Parameter) or is_flagged_as_parameter(whole)

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        with user_code_disabled(), torch.no_grad():
            yield

    def reader(self) -> TorchReader:
        return TorchReader()

    def origin(self, tensor: torch.Tensor) -> Origin | None:
        node = tensor.grad_fn
        return None if node is None else (node, tensor.output_nr)

    def is_origin_settled(self, tensor: torch.Tensor) -> bool:
        return base_of(tensor) is tensor or not was_written(tensor)

    def makes_view(self, node: LiveNode, view: torch.Tensor) -> bool:
        is_rebuilt = node.name() == "AsStridedBackward0"
        return is_rebuilt and geometry_of(view).items() <= self.attributes(node).items()

    def grad(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return tensor.grad if tensor.retains_grad or tensor.is_leaf else None

    def tensor_hooks(self, tensor: torch.Tensor, output: int) -> list[Hook]:
        hooks = [
            describe_hook(kind, function, output)
            for kind, table in hook_tables(tensor)
            for function in list(table.values())
        ]
        if tensor.retains_grad:
            hooks.append(Hook("retain_grad", "retain_grad", output=output))
        return hooks

    def why_no_graph(self, tensor: torch.Tensor) -> str | None:
        if tensor.is_inference():
            return (
                "it was made in inference mode. Run the forward pass outside torch.inference_mode()"
            )
        return None

    def op(self, node: LiveNode) -> str:
        return str(node.name()).removeprefix("torch::autograd::")

    def leaf(self, node: LiveNode) -> torch.Tensor | None:
        return node.variable if type(node).__name__ == "AccumulateGrad" else None

    def outputs(self, node: LiveNode) -> list[Layout]:
        layouts = output_layouts(node)
        if len(layouts) > 1 and is_custom(node):
            # An output that takes no gradient is reported as this, whatever it really is.
            return [Layout() if each == ((), "float32", "cpu") else each for each in layouts]
        return layouts

    def attributes(self, node: LiveNode) -> dict[str, str]:
        if is_custom(node):
            return spell_attributes(item for item in vars(node).items() if item[0][0] != "_")
        return spell_arguments(*saved_arguments(node))

    def saved(self, node: LiveNode) -> list[Slot]:
        if is_custom(node):
            return custom_slots(node) + _stashed_on_ctx(node)
        return built_in_slots(node)

    def node_hooks(self, node: LiveNode) -> list[Hook]:
        return [describe_hook(site.kind, site.function) for site in node_hooks(node)]

    def make_safe_to_free(self, node: LiveNode) -> None:
        """Once nodes have Python wrappers, torch frees a chain by recursion, and can segfault.

        Python takes nested containers apart iteratively, so each node is given its inputs in one.
        """
        if inputs := node.next_functions:
            node.metadata[_INPUTS_KEY] = inputs


def _stashed_on_ctx(node: LiveNode) -> list[Slot]:
    slots = []
    for name, value in vars(node).items():
        if isinstance(value, torch.Tensor):
            slots.append(Slot(f"ctx.{name}", "live", value, note=CTX_STASH_NOTE))
        elif isinstance(value, list | tuple | dict) and (tensors := tensors_in(value)):
            slots.append(Slot(f"ctx.{name}", "live", payload=tensors, note=CTX_STASH_NOTE))
    return slots


ENGINE: Engine = TorchEngine()
