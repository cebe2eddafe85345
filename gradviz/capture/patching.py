"""Changes to the running program that are undone however their block ends."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

_RECORDS_PER_COLLECTION = 20_000

# Wrappers whose context has ended, but which a later wrapper still calls.
_retired: dict[Callable[..., Any], contextlib.ExitStack] = {}


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Set an attribute of a class or module for a while, be it inherited until now."""
    missing = object()
    original = vars(owner).get(name, missing)
    try:
        setattr(owner, name, replacement)
        yield
    finally:
        if original is not missing:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)


@contextlib.contextmanager
def intercepted(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Send calls through `around(original, ...)`. Such contexts may end in any order."""
    original = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_over:
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    is_over, undo = False, contextlib.ExitStack()
    undo.enter_context(patched(owner, name, wrapper))
    try:
        yield
    finally:
        is_over, _retired[wrapper] = True, undo
        while (outermost := getattr(owner, name)) in _retired:
            _retired.pop(outermost).close()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Building many records that form no cycles would set off full collections for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def collector_slowed() -> Iterator[None]:
    """Records pile up, and would set off far more collections than the program has by itself."""
    before = gc.get_threshold()
    slowed = (before[0] and max(before[0], _RECORDS_PER_COLLECTION), *before[1:])
    gc.set_threshold(*slowed)
    try:
        yield
    finally:
        if gc.get_threshold() == slowed:  # or else the program has chosen its own
            gc.set_threshold(*before)
