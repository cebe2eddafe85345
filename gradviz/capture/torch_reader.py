"""Summaries of torch tensors, computed where the tensor lives."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from ..graph import Shape, Summary
from .summary import CHUNK, MOST_VALUES, extremes_of, summarize_statistics, summarize_values
from .torch_private.tensors import (
    elements_of,
    is_plain,
    is_released,
    parts_of,
    shape_of,
    wait_for_all_streams,
)

# Outside this range the squares in a float32 norm overflow or vanish.
_SAFE_MAGNITUDES = (1e-15, 1e15)
_FULL_FLOATS = (torch.float32, torch.float64)

Interpret = Callable[[list[float]], Summary]


class Transfers:
    """Numbers that wait on their devices, to be fetched together when the first is asked for."""

    def __init__(self) -> None:
        self._queued: list[tuple[torch.Tensor, list[float]]] = []

    @property
    def is_waiting(self) -> bool:
        return bool(self._queued)

    def queue(self, numbers: torch.Tensor) -> Callable[[], list[float]]:
        """The result gives the elements of a vector, or none for one on the meta device."""
        fetched: list[float] = []
        if not numbers.is_meta:
            self._queued.append((numbers, fetched))

        def elements() -> list[float]:
            if not fetched:
                self._fetch()
            return fetched

        return elements

    def _fetch(self) -> None:
        queued, self._queued = self._queued, []
        for device in {numbers.device for numbers, _ in queued}:
            batch = [entry for entry in queued if entry[0].device == device]
            wait_for_all_streams(device)
            joined = iter(torch.cat([numbers for numbers, _ in batch]).tolist())
            for numbers, fetched in batch:
                fetched += [next(joined) for _ in range(len(numbers))]


class TorchReader:
    """Reads CPU tensors at once. Other devices queue their results for a single transfer."""

    def __init__(self) -> None:
        self._transfers = Transfers()

    def read(self, tensor: torch.Tensor) -> Callable[[], Summary]:
        try:
            if _is_on_host(tensor) and (summary := _read_usual(tensor)):
                return summary
            shape = shape_of(tensor)
            if is_released(tensor):
                return functools.partial(Summary, shape)
            numbers, interpret = _measure(
                tensor.detach() if tensor.requires_grad else tensor, shape
            )
        except (RuntimeError, TypeError):  # a kind of tensor that has no such kernels
            return functools.partial(Summary, shape_of(tensor))
        if isinstance(numbers, list):
            return functools.partial(interpret, numbers)
        if numbers.is_meta:
            return functools.partial(Summary, shape)
        fetched = self._transfers.queue(numbers)
        return lambda: interpret(fetched())


def _is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _read_usual(tensor: torch.Tensor) -> Callable[[], Summary] | None:
    """Most tensors need none of the special cases."""
    if (elements := elements_of(tensor)) is None:
        return None
    shape = tuple(tensor.shape)
    if len(elements) <= MOST_VALUES:
        return functools.partial(summarize_values, shape, elements.tolist())
    low, high = extremes_of(elements)
    if _needs_scaling(low, high):
        return None
    norm = math.sqrt(np.vdot(elements, elements))  # `dot` would heed the user's `np.seterr`
    return functools.partial(summarize_statistics, shape, low, high, norm)


def _needs_scaling(low: float, high: float) -> bool:
    largest = max(-low, high)
    return 0 < largest < _SAFE_MAGNITUDES[0] or _SAFE_MAGNITUDES[1] < largest < math.inf


def _measure(
    tensor: torch.Tensor, shape: Shape | None
) -> tuple[list[float] | torch.Tensor, Interpret]:
    """Numbers about `tensor`, on the host or still on its device, and the way to read them."""
    if tensor.is_nested:
        return _measure_large(_dense(tensor.values()), shape)
    if tensor.layout is not torch.strided:
        return _measure_sparse(tensor, shape)
    if shape is None or _dense(tensor).numel() > MOST_VALUES:
        return _measure_large(tensor, shape)

    flat = tensor.reshape(-1)
    if _is_on_host(flat):
        return flat.tolist(), functools.partial(summarize_values, shape)
    if flat.is_complex():
        parts = torch.cat([flat.real, flat.imag])
        return widened(parts), functools.partial(_from_real_and_imag, shape)
    return widened(flat).clone(), functools.partial(summarize_values, shape)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if not is_plain(tensor):
        raise TypeError("reading this tensor would run its subclass's code, collectives included")
    return tensor


def _measure_sparse(
    tensor: torch.Tensor, shape: Shape | None
) -> tuple[list[float] | torch.Tensor, Interpret]:
    if tensor.is_sparse and not tensor.is_coalesced():
        if not _is_on_host(tensor) or parts_of(tensor)[-1].numel() > CHUNK:
            raise TypeError("summing the duplicate entries would copy much, or wait for the device")
        tensor = tensor.coalesce()
    if tensor.numel() <= MOST_VALUES and _is_on_host(tensor):
        return _measure(tensor.to_dense(), shape)
    stored = tensor.values()
    return _measure_large(stored, shape, has_zeros=stored.numel() < tensor.numel())


def _measure_large(
    tensor: torch.Tensor, shape: Shape | None, has_zeros: bool = False
) -> tuple[list[float] | torch.Tensor, Interpret]:
    interpret = functools.partial(_from_chunks, shape, has_zeros or not tensor.numel())
    if not tensor.numel():
        return [], interpret
    tensor = in_memory_order(tensor)
    if _is_on_host(tensor) and tensor.dtype in _FULL_FLOATS and tensor.is_contiguous():
        numbers = [number for chunk in chunks(tensor) for number in _quick_statistics(chunk)]
        return numbers, interpret
    queued = torch.cat([_scaled_statistics(chunk) for chunk in chunks(tensor)])
    return (queued.tolist() if _is_on_host(queued) else queued), interpret


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Statistics ignore order, and undoing a transpose spares the kernels a copy."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that cover `tensor`, each small enough to copy."""
    most = CHUNK if _is_on_host(tensor) else 8 * CHUNK
    if tensor.numel() <= most:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(most)
    elif rows := most // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from chunks(row)


def _quick_statistics(chunk: torch.Tensor) -> list[float]:
    """Low, high, scale and norm over scale, for the usual case of floats on the CPU."""
    lowest, highest = torch.aminmax(chunk)
    low, high = lowest.item(), highest.item()
    if _needs_scaling(low, high):
        return _scaled_statistics(chunk).tolist()
    return [low, high, 1.0, torch.linalg.vector_norm(chunk).item()]


def _scaled_statistics(chunk: torch.Tensor) -> torch.Tensor:
    """The same four numbers for any dtype, with no look at a value."""
    chunk = widened(chunk.abs() if chunk.is_complex() else chunk)
    low, high = torch.aminmax(chunk)
    scale = torch.maximum(-low, high).clamp_min(torch.finfo(chunk.dtype).tiny)
    return torch.stack([low, high, scale, torch.linalg.vector_norm(chunk / scale)])


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype in _FULL_FLOATS else tensor.float()


def _from_chunks(shape: Shape | None, has_zeros: bool, numbers: Sequence[float]) -> Summary:
    extremes = [*numbers[0::4], *numbers[1::4], *([0.0] if has_zeros else [])]
    if any(map(math.isnan, extremes)):
        extremes = [math.nan]
    norm = math.hypot(*map(math.prod, zip(numbers[2::4], numbers[3::4], strict=True)))
    return summarize_statistics(shape, min(extremes), max(extremes), norm)


def _from_real_and_imag(shape: Shape, numbers: Sequence[float]) -> Summary:
    half = len(numbers) // 2
    return summarize_values(shape, list(map(complex, numbers[:half], numbers[half:])))
