"""The user's view options, and which groups are open at first."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from .page import ROOT, Box, Scene
from .place import place

MOST_BOXES = 40
_SCREEN = (1150, 880)  # what still fits a notebook's output in legible type
_TOO_FEW_BOXES = 4
_MOST_OPENED_BOXES = 3000

_CHOICES = {"theme": ("auto", "light", "dark"), "color": ("kind", "memory", "gradient")}


@dataclass(frozen=True)
class View:
    """The keyword options of `show` and `Graph.save`."""

    open: str | Sequence[str] = ()
    theme: str = "auto"
    color: str = "kind"
    height: int | None = None

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "View":
        known = [field.name for field in fields(cls)]
        for name in options.keys() - known:
            raise TypeError(f"{name}= is not a view option. The options are {', '.join(known)}.")
        return cls(**options)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} should be one of {', '.join(choices)}, not {value!r}.")
        if self.height is not None and (type(self.height) is not int or self.height < 200):
            raise ValueError(f"height should be 200 pixels or more, not {self.height!r}.")
        if not isinstance(self.open, Sequence) or not all(isinstance(n, str) for n in self.open):
            raise TypeError(
                f"open should be a module path, a list of them or 'all', not {self.open!r}."
            )


def opened_groups(scene: Scene, view: View) -> list[str]:
    """The keys of the groups to show open."""
    if view.open == "all":
        if len(scene.flow.ops) > _MOST_OPENED_BOXES:
            raise ValueError(
                f"open='all' would draw {len(scene.flow.ops):,} cards, and the limit is "
                f"{_MOST_OPENED_BOXES:,}. Name the modules to open instead."
            )
        return list(scene.every_key())[1:]
    if not view.open:
        return _first_screen(scene)
    wanted = [view.open] if isinstance(view.open, str) else view.open
    return list(dict.fromkeys(key for name in wanted for key in _way_to(scene, name)))


def _first_screen(scene: Scene) -> list[str]:
    """Open the largest groups for as long as the whole picture stays small enough to read."""
    opened: list[str] = []
    visible = list(scene.page(ROOT).boxes)
    candidates = [box for box in visible if box.key]
    has_opened_a_repeat = False
    forward_nodes = sum(not node.recomputed for node in scene.graph.nodes)
    while candidates:
        # Groups of one size are usually twins, and open all together or not at all.
        size = max(map(_size, candidates))
        twins = [box for box in candidates if _size(box) == size]
        candidates = [box for box in candidates if box not in twins]
        keys = [box.key for box in twins if box.key]
        is_repeat = twins[0].times > 1 and len(scene.flow.ops) > MOST_BOXES
        if is_repeat and (len(visible) >= _TOO_FEW_BOXES or has_opened_a_repeat):
            break
        children = [child for key in keys for child in scene.page(key).boxes]
        if len(visible) + len(children) - len(twins) > MOST_BOXES:
            break
        # The model itself opens whatever its size, but a long list of layers need not.
        is_list = any(
            (child.module or "")[-1:].isdigit() and "." in child.title for child in children
        )
        is_the_model = 4 * size > 3 * forward_nodes and not is_repeat
        is_the_model &= not is_list or len(visible) < _TOO_FEW_BOXES
        trial = place(scene.page, [*opened, *keys])
        if not is_the_model and (trial.width > _SCREEN[0] or trial.height > _SCREEN[1]):
            break
        opened += keys
        has_opened_a_repeat |= twins[0].times > 1
        visible = [box for box in visible if box not in twins] + children
        candidates += [box for box in children if box.key]
    return opened


def _size(box: Box) -> int:
    return box.nodes[1] - box.nodes[0]


def _way_to(scene: Scene, name: str) -> Iterable[str]:
    """The groups around the first call of a module, given its path or the end of its path."""
    paths = [f".{'.'.join(path)}." for path in scene.flow.paths]
    at = next((at for at, path in enumerate(paths) if f".{name}." in path), None)
    if at is None:
        close = difflib.get_close_matches(name, sorted({path.strip(".") for path in paths}), 3, 0.3)
        hint = f"Did you mean {', '.join(close)}?" if close else "Pass model= to name the modules."
        raise ValueError(f"This graph has no module {name!r} to open. {hint}")
    module = paths[at][1 : paths[at].index(f".{name}.") + len(name) + 1]
    node, key = scene.flow.ops[at].id, ROOT
    while True:
        box = next(box for box in scene.page(key).boxes if box.nodes[0] <= node < box.nodes[1])
        if box.key is None or (f"{box.module}.".startswith(f"{module}.") and box.module != module):
            return
        yield (key := box.key)
        if box.module == module:
            return
