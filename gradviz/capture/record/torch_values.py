"""The reductions that the recorder runs on forward results. None waits for a device."""

import torch

from ..summary import extremes_of
from ..torch_private.tensors import elements_of, is_plain, is_released
from ..torch_reader import in_memory_order

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def extremes(tensor: torch.Tensor) -> tuple[float, float] | torch.Tensor | None:
    if (elements := elements_of(tensor)) is not None:
        return extremes_of(elements)
    if not _is_dense(tensor):
        return None
    low, high = torch.aminmax(in_memory_order(tensor.data))
    return (low.item(), high.item()) if tensor.is_cpu else torch.stack([low, high])


def where_nonfinite(tensor: torch.Tensor, bad: torch.Tensor) -> torch.Tensor | None:
    """For tensors on the host, since the size of the result depends on their values."""
    sizes = zip(reversed(tensor.shape), reversed(bad.shape), strict=False)
    fits = tensor.dim() <= bad.dim() and all(size in (1, wanted) for size, wanted in sizes)
    if not (_is_dense(tensor) and _is_dense(bad) and fits):
        return None
    return tensor.data.expand(bad.shape)[~bad.data.isfinite()]


def count_firing(tensor: torch.Tensor, axis: int) -> torch.Tensor | None:
    if not _is_dense(tensor):
        return None
    others = [each for each in range(tensor.dim()) if each != axis]
    return tensor.data.sum(others).count_nonzero()


def _is_dense(tensor: torch.Tensor) -> bool:
    return (
        tensor.dtype in _FLOATS
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and is_plain(tensor)
        and tensor.numel() > 0
        and not is_released(tensor)
    )
