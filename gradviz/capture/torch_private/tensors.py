"""What a tensor consists of, and how to look at one with no side effect."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ...graph import Shape
from ..engine import Layout
from ..summary import MOST_VALUES

T = TypeVar("T")
UNREADABLE = (AttributeError, RuntimeError, TypeError)
_BARE_TYPES = (torch.Tensor, torch.nn.Parameter)
_MOST_ELEMENTS = 1 << 16  # beyond this, torch's threads are worth their start
_FLOAT32 = np.dtype(np.float32)
_Memory = ctypes.c_float * _MOST_ELEMENTS
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


@contextlib.contextmanager
def user_code_disabled() -> Iterator[None]:
    """Keep tensor subclasses and modes from seeing the ops that gradviz runs."""
    with contextlib.ExitStack() as stack:
        for guard in ("DisableTorchFunction", "_DisableTorchDispatch", "_DisableFuncTorch"):
            stack.enter_context(getattr(torch._C, guard, contextlib.nullcontext)())
        yield


def quietly(action: Callable[..., T], *arguments: Any) -> T:
    with torch._C.DisableTorchFunction():
        if not torch._C._len_torch_dispatch_stack():
            return action(*arguments)
        with torch._C._DisableTorchDispatch():
            return action(*arguments)


def wait_for_all_streams(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def elements_of(tensor: torch.Tensor) -> NDArray[np.float32] | None:
    """The memory of a usual tensor as a flat array, to be dropped before the tensor is.

    NumPy reduces a modest array in half of torch's time, but `Tensor.numpy()` would make the
    storage unresizable for good. The order is row-major where a summary lists the values.
    """
    if type(tensor) not in _BARE_TYPES or tensor.dtype is not torch.float32 or not tensor.is_cpu:
        return None
    try:
        count, address, storage = tensor.numel(), tensor.data_ptr(), tensor.untyped_storage()
        if not (address and 0 < count <= _MOST_ELEMENTS) or tensor.is_neg() or tensor.is_nested:
            return None
        is_one_stretch = tensor.is_contiguous() or _extent(tensor.shape, tensor.stride()) == count
        if is_one_stretch and 4 * (tensor.storage_offset() + count) <= storage.nbytes():
            memory: Any = _Memory.from_address(address)
            return np.frombuffer(memory, _FLOAT32, count)
    except UNREADABLE:  # sparse, batched or of symbolic size
        pass
    return None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether `tensor` holds its own data, rather than standing for other tensors."""
    if type(tensor) in _BARE_TYPES and torch._C._has_storage(tensor):
        return True
    return not (
        torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def is_released(tensor: torch.Tensor) -> bool:
    """FSDP shrinks a storage to nothing under its tensors, and reading one then is a segfault."""
    has_storage = tensor.layout is torch.strided and torch._C._has_storage(tensor)
    return has_storage and not tensor.untyped_storage().nbytes() and tensor.numel() > 0


def shape_of(thing: Any) -> Shape | None:
    """The shape of a tensor or of a node's input metadata, with -1 for a ragged size."""
    try:
        return _plain_sizes(thing.shape)
    except UNREADABLE:
        return None


def layout_of(thing: Any) -> Layout:
    try:
        return _layout(tuple(thing.shape), thing.dtype, thing.device)
    except UNREADABLE:  # the shape is ragged or symbolic
        return Layout(shape_of(thing), _spelled(thing.dtype), _spelled(thing.device))


@functools.lru_cache(maxsize=1024)
def _layout(shape: Shape, dtype: torch.dtype, device: torch.device) -> Layout:
    return Layout(_plain_sizes(shape), _spelled(dtype), _spelled(device))


def _plain_sizes(shape: Sequence[Any]) -> Shape:
    return tuple([size if type(size) is int else -1 for size in shape])


def _spelled(setting: torch.dtype | torch.device) -> str:
    return str(setting).removeprefix("torch.")


def parts_of(tensor: Any) -> list[torch.Tensor]:
    """The dense tensors that a sparse tensor or a wrapper subclass consists of."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for each in inner if torch.is_tensor(each) for part in parts_of(each)]
    if tensor.layout in _SPARSE_PARTS:
        return [getattr(tensor.detach(), name)() for name in _SPARSE_PARTS[tensor.layout]]
    return [tensor]


def storages_of(tensor: torch.Tensor) -> dict[Hashable, int]:
    try:
        if type(tensor) in _BARE_TYPES and tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            return {storage._cdata: storage.nbytes()}
        storages = [part.untyped_storage() for part in parts_of(tensor)]
        return {storage._cdata: int(storage.nbytes()) for storage in storages}
    except UNREADABLE:
        return {}


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (base := tensor._base) is None else base


def is_flagged_as_parameter(tensor: torch.Tensor) -> bool:
    """A subclass of Tensor that is made a Parameter keeps its class."""
    return bool(getattr(tensor, "_is_param", False))


def version_of(tensor: torch.Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # it was made in inference mode
        return 0


def footprint_of(tensor: torch.Tensor) -> Hashable | None:
    """Equal for two live tensors only if they have the same elements."""
    if type(tensor) is not torch.Tensor or (dtype := tensor.dtype).is_complex:  # conj() is a flag
        return None
    try:
        count = tensor.numel()
        is_one_stretch = count > MOST_VALUES and tensor.is_contiguous()
        extent = count if is_one_stretch else _extent(tensor.shape, tensor.stride())
        return tensor.data_ptr(), extent, dtype, tensor._version
    except UNREADABLE:  # sparse, nested, batched or of symbolic size
        return None


@functools.lru_cache(maxsize=1024)
def _extent(shape: Shape, strides: Shape) -> Hashable:
    """A large tensor that covers one stretch of memory, each element once, goes by its length."""
    count = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != count:
            return shape, strides
        count *= size
    return count if count > MOST_VALUES else (shape, strides)


def was_written(tensor: torch.Tensor) -> bool:
    return version_of(tensor) > 0


def tensors_in(payload: object, depth: int = 4) -> list[torch.Tensor]:
    """The tensors in whatever a pack hook returned, or a custom Function put on its ctx."""
    if isinstance(payload, torch.Tensor):
        return [payload]
    if depth == 0 or callable(payload):
        return []
    if not isinstance(payload, list | tuple | dict):
        payload = getattr(payload, "__dict__", {})
    entries = payload.values() if isinstance(payload, dict) else payload
    return [tensor for entry in entries for tensor in tensors_in(entry, depth - 1)]
