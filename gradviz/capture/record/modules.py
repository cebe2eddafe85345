"""Learns the modules as they are called, and where each sits in the others."""

import collections
from collections.abc import Iterator

from ..engine import Module
from ..names import joined
from ..source import describe_hook, is_library_function
from .drafts import ModuleDraft, RegistrationDraft, TensorDraft
from .tap import Tap
from .tape import Tape
from .tensors import Tensors

_COMPILED = "_orig_mod"


class Modules:
    def __init__(self, tap: Tap, tape: Tape, tensors: Tensors) -> None:
        self._tap, self._tape, self._tensors = tap, tape, tensors
        self._drafts: dict[int, ModuleDraft] = {}

    def __iter__(self) -> Iterator[ModuleDraft]:
        return iter(list(self._drafts.values()))

    def draft(self, module: Module, caller: ModuleDraft | None = None) -> ModuleDraft:
        return self.find(module) or self._learn(module, caller)

    def find(self, module: Module) -> ModuleDraft | None:
        draft = self._drafts.get(id(module))
        return draft if draft is not None and draft.module() is module else None

    def _learn(self, root: Module, caller: ModuleDraft | None) -> ModuleDraft:
        drafts = {"": self._add(root, caller, self._name_within(caller, root))}
        for path, module in root.named_modules():
            if path:
                outer, _, name = path.rpartition(".")
                drafts[path] = self._add(module, drafts[outer], name)
        for path, tensor in self._tap.engine.module_state(root):
            outer, _, name = path.rpartition(".")
            draft = self._tensors.draft(tensor)
            if draft.node is not None and not draft.node.is_leaf:
                continue  # `functional_call` has put a computed tensor in a parameter's place
            self._tape.account.exempt(self._tap.engine, tensor)
            if outer not in drafts:
                continue
            owner = drafts[outer], name
            if draft.owner is None:
                draft.owner = owner
                if self._tap.engine.is_parameter(tensor):
                    draft.is_frozen |= not tensor.requires_grad
                    self._tape.bystanders[draft] = None
            elif owner not in (draft.owner, *draft.other_owners):
                draft.other_owners += (owner,)
        return drafts[""]

    def _add(self, module: Module, parent: ModuleDraft | None, name: str) -> ModuleDraft:
        draft = self.find(module)
        if draft is None:
            draft = ModuleDraft(self._tape.on_death(module, self._forget, id(module)), parent, name)
            self._drafts[id(module)] = draft
            for kind, function in self._tap.module_hooks(module):
                if not is_library_function(function):
                    hook = describe_hook(kind, function)
                    self._tape.registrations.append(RegistrationDraft(hook, None, -1, module=draft))
        elif draft.parent is None and draft not in lineage(parent):
            draft.parent, draft.name = parent, name  # it was called alone before its owner was
        return draft

    def _forget(self, identity: int) -> None:
        if identity in self._drafts and self._drafts[identity].module() is None:
            del self._drafts[identity]

    def _name_within(self, caller: ModuleDraft | None, module: Module) -> str:
        outer = None if caller is None else caller.module()
        if outer is not None and self._tap.is_replica(module):
            for path, inner in outer.named_modules():
                if path and type(inner) is type(module):
                    return str(path)
        return type(module).__name__


class Paths:
    """Spells the paths of modules for which no variable gave one."""

    def __init__(self) -> None:
        self._strangers: collections.Counter[str] = collections.Counter()

    def of(self, draft: ModuleDraft) -> str:
        if draft.path is not None:
            return draft.path
        if draft.parent is not None:
            draft.path = joined(self.of(draft.parent), draft.name)
        else:
            self._strangers[draft.name] += 1
            count = self._strangers[draft.name]
            draft.path = draft.name if count == 1 else f"{draft.name}_{count}"
        return draft.path

    def of_parameter(self, tensor: TensorDraft) -> str | None:
        if tensor.path is not None or tensor.owner is None:
            return tensor.path and unwrapped(tensor.path)
        return self._of_member(*tensor.owner)

    def all_of_parameter(self, tensor: TensorDraft) -> list[str]:
        """A tied weight has several."""
        others = (self._of_member(*owner) for owner in tensor.other_owners)
        return list(filter(None, [self.of_parameter(tensor), *others]))

    def name(self, tensor: TensorDraft | None) -> str | None:
        return None if tensor is None else self.of_parameter(tensor) or tensor.name

    def _of_member(self, module: ModuleDraft, name: str) -> str:
        return unwrapped(joined(self.of(module), name))


def unwrapped(path: str) -> str:
    """`path` without the level that `torch.compile` adds, which the user never wrote."""
    return (
        ".".join(part for part in path.split(".") if part != _COMPILED)
        if _COMPILED in path
        else path
    )


def enclosing_module_of_line(inner: ModuleDraft | None, line: object) -> ModuleDraft | None:
    """The nearest of `inner` and the modules around it that has run ops on `line` itself."""
    return next((draft for draft in lineage(inner) if line in draft.lines), None)


def is_borrowed(draft: ModuleDraft, caller: ModuleDraft) -> bool:
    """Whether the module's path lies in some branch of the model other than its caller's."""
    if draft.parent is None or caller in lineage(draft):
        return False
    return draft.parent not in lineage(caller)


def lineage(draft: ModuleDraft | None) -> Iterator[ModuleDraft]:
    while draft is not None:
        yield draft
        draft = draft.parent
