"""Watching torch: where its steps happen, and what a scaler or other ranks did to them."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...graph.rank import Reduction
from ..patching import intercepted
from ..torch_adapter import ENGINE
from ..torch_private.parallel import is_sharded, local_part
from ..torch_private.scaler import current_scale, overflow_flags
from ..torch_private.tensors import version_of
from .probe import Listener, Probe, Scaling, begin_update, not_an_optimizer
from .torch_meter import TorchMeter


class TorchProbe(TorchMeter):
    engine = ENGINE

    def __init__(self, model: torch.nn.Module, optimizer: Any, scaler: Any) -> None:
        super().__init__()
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise not_an_optimizer(optimizer, "torch.optim.Optimizer")
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(
                f"scaler= should be a torch.amp.GradScaler, but is a {type(scaler).__name__}. "
                "Leave it out if the loss is not scaled."
            )
        # Accelerate and Lightning hand out wrappers, whose step ends in that of the real one.
        while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            optimizer = inner
        self._model, self._optimizer = model, optimizer
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._has_stepped = False

    @contextlib.contextmanager
    def attached(self, listener: Listener) -> Iterator[None]:
        def before_step(_: Any, args: Any, kwargs: Any) -> Any:
            self._has_stepped = True
            return begin_update(listener, args, kwargs)

        def after_step(*_: Any) -> None:
            listener.update_ended()

        def scaled_step(
            original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
        ) -> Any:
            """On an overflow the scaler never calls the optimizer, so its hooks miss the step."""
            __tracebackhide__ = True
            self._has_stepped = False
            result = original(scaler, optimizer, *args, **kwargs)
            is_watched = self._optimizer in (optimizer, getattr(optimizer, "optimizer", None))
            if scaler is self._scaler and is_watched and not self._has_stepped:
                listener.update_begins()
                listener.update_ended()
            return result

        with contextlib.ExitStack() as undo:
            if self._optimizer is None:
                undo.enter_context(_backward_announced(listener))
            else:
                uncompiled: Callable[..., Any] = torch.compiler.disable
                undo.enter_context(self._optimizer.register_step_pre_hook(uncompiled(before_step)))
                undo.enter_context(self._optimizer.register_step_post_hook(uncompiled(after_step)))
                if self._scaler is not None:
                    undo.enter_context(intercepted(type(self._scaler), "step", scaled_step))
            yield

    def optimized(self) -> list[torch.Tensor]:
        return [each for group in self._optimizer.param_groups for each in group["params"]]

    def shape(self, parameter: torch.Tensor) -> tuple[int, ...] | None:
        return None if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape)

    def version(self, tensor: torch.Tensor) -> tuple[int, int]:
        return version_of(tensor), version_of(local_part(tensor))

    def scaling(self) -> Scaling:
        scale = current_scale(self._scaler) if self._scaler else None
        if self._optimizer is None:
            return Scaling() if scale is None else Scaling(scale, scale)
        # A fused optimizer unscales for itself, with what the scaler leaves in these attributes.
        factor = getattr(self._optimizer, "grad_scale", None)
        overflowed = getattr(self._optimizer, "found_inf", None)
        if overflowed is None and scale is not None:
            flags = overflow_flags(self._scaler, self._optimizer)
            overflowed = sum(local_part(flag).to(scale.device) for flag in flags)
        known = (each for each in (scale, factor, 1.0) if each is not None)
        return Scaling(1.0 if factor is None else factor, next(known), overflowed)

    def rank(self) -> tuple[int, int, Reduction] | None:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        reduction: Reduction = "unknown"
        if any(map(is_sharded, self._model.parameters())):
            reduction = "sharded"
        elif self._replicator is not None:
            # Its last forward clears this flag under no_sync(), and then backward reduces nothing.
            reduction = "after" if self._replicator.require_forward_param_sync else "before"
        return torch.distributed.get_rank(), torch.distributed.get_world_size(), reduction

    @functools.cached_property
    def _replicator(self) -> DistributedDataParallel | None:
        """Trainers hand out the bare model, and nothing leads from that to its wrapper."""
        if isinstance(self._model, DistributedDataParallel):
            return self._model
        own = set(map(id, self._model.parameters()))
        for thing in gc.get_objects():
            is_wrapper = issubclass(type(thing), DistributedDataParallel)
            if is_wrapper and "reducer" in vars(thing) and own & set(map(id, thing.parameters())):
                found: DistributedDataParallel = thing
                return found
        return None


def _backward_announced(listener: Listener) -> contextlib.AbstractContextManager[None]:
    from ..torch_private import calls  # which may fail, and an optimizer's hooks do without it

    def backward(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        if calls.is_inside_backward() or not options.get("accumulate_grad"):
            return original(*args, **options)
        token = listener.backward_begins()
        result = original(*args, **options)
        listener.backward_ended(token)
        return result

    calls.hide_from_compiler(backward, with_callees=True)
    return calls.intercept_backward(backward)


PROBE: Callable[..., Probe] = TorchProbe
