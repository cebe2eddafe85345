"""Observes a backward pass, through hooks that are on its nodes just while it runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...graph import Hook
from ...graph.words import describe_error
from ..engine import HookSite, LiveNode, Slot, Tensor
from ..patching import collector_paused
from .drafts import Birth, HookCallDraft, NodeDraft, PassDraft, PassKind, SavedDraft, StepDraft
from .gradients import GradientReader
from .hooks import Spy, list_hook, tensor_sites
from .ranks import notice_pass
from .recorder import Recorder
from .results import operands
from .values import is_nonfinite


class Request(NamedTuple):
    """What the engine was asked to do."""

    kind: PassKind
    roots: Sequence[Any]
    retain_graph: bool
    create_graph: bool


def run_recorded_backward(
    recorder: Recorder, request: Request, engine_call: Callable[[Run | None], Any]
) -> Any:
    """`engine_call` runs the pass, in such a way that the tap's `current_run` is its argument."""
    __tracebackhide__ = True
    run, here = Run(recorder, request), recorder.here
    module, here.module = here.module, None  # as on a device's thread
    try:
        result = enter_engine(engine_call, run if recorder.safely(run.begin) else None)
        recorder.safely(run.succeed, result)
        return result
    except BaseException as error:
        recorder.safely(run.fail, error)
        raise
    finally:
        here.module = module
        here.begin_stretch()
        run.withdraw()
        recorder.safely(run.end)


def enter_engine(engine_call: Callable[[Run | None], Any], run: Run | None) -> Any:
    """Marks the stack, so that looking up it ends here, as it does on a device's thread."""
    __tracebackhide__ = True
    return engine_call(run)


class Run:
    """One call of the engine. One made from inside another adds its steps to the outer pass."""

    draft: PassDraft

    def __init__(self, recorder: Recorder, request: Request) -> None:
        self._recorder, self._request = recorder, request
        self._outer = recorder.tap.current_run()
        self._has_begun = False
        self._is_on_host = True  # or else asking about a gradient would wait for its device
        self._nodes: dict[NodeDraft, LiveNode] = {}
        self._planted: list[Any] = []
        self._unfinished: dict[NodeDraft, StepDraft] = {}
        self._running: dict[int, StepDraft] = {}  # by thread
        self._gradients = GradientReader(recorder.tap, recorder.values)

    def begin(self) -> bool:
        recorder, request, tape = self._recorder, self._request, self._recorder.tape
        if tape.is_full:
            return False
        edges = list(filter(None, map(recorder.tap.edge, request.roots)))
        for node, _ in edges:
            recorder.nodes.adopt(node)
        if not tape.make_room():
            return False
        for root in filter(recorder.engine.is_tensor, request.roots):
            recorder.nodes.place(root)
        if self._outer is not None:
            self.draft = self._outer.draft
        else:
            flags = request.retain_graph, request.create_graph
            self.draft = PassDraft(request.kind, recorder.source(), *flags, tape.tick())
            self.draft.roots = [(each, at) for n, at in edges if (each := recorder.nodes.find(n))]
            tape.passes.append(self.draft)
        self._has_begun = True
        tape.passes_running += 1
        with collector_paused():
            self._nodes = recorder.nodes.behind(node for node, _ in edges)
            for draft, node in self._nodes.items():
                self._watch(node, draft)
        return True

    def succeed(self, result: Any) -> None:
        if self._has_begun and self._request.create_graph and isinstance(result, tuple):
            self._adopt(result, None)

    def fail(self, error: BaseException) -> None:
        if not self._has_begun:
            return
        if self._outer is None:
            self.draft.error = describe_error(error)
        # The innermost call comes here first, and knows best.
        if self.draft.failed is None and self._running:
            self.draft.failed = next(reversed(self._running.values())).node
        elif self.draft.failed is None and self.draft.steps:
            # Anomaly mode checks what a node sent only after its hooks, but names it.
            last = self.draft.steps[-1].node
            self.draft.failed = (
                last if f"{last.op}' returned nan" in describe_error(error) else None
            )
        for draft, node in self._nodes.items():
            self._recorder.nodes.reread_saved(node, draft)
        if (failed := self.draft.failed) is not None and not failed.writes:
            write = self._recorder.writes.described_in(describe_error(error), failed.born)
            failed.writes = () if write is None else ((None, write),)

    def withdraw(self) -> None:
        """Remove every hook and spy, whatever has become of the recording."""
        with self._recorder.tape.lock:
            while self._planted:
                self._planted.pop().remove()
            self._nodes.clear()

    def end(self) -> None:
        if not self._has_begun:
            return
        tape = self._recorder.tape
        tape.passes_running -= 1
        if self._outer is None:
            before = tape.account.total
            while self.draft.loans:
                tape.free(self.draft.loans.pop())
            if tape.account.total != before:
                tape.sample()
            if self.draft.error is None:
                self.draft.failed = None  # an inner call's error was caught
            self._recorder.values.fetch_if_many()
            notice_pass(self._recorder, self.draft)

    def is_current(self) -> bool:
        """A withdrawn probe can still fire, in a pass that had already listed the node's hooks."""
        is_alone = self._recorder.tape.passes_running == 1 and bool(self._nodes)
        return is_alone or self._recorder.tap.current_run() is self

    def running_node(self) -> NodeDraft | None:
        step = self._running.get(threading.get_ident())
        return None if step is None else step.node

    def step_of(self, node: NodeDraft) -> StepDraft:
        """A step begins with the first of the node's hooks to fire, the user's or ours."""
        step = self._unfinished.get(node)
        if step is None:
            step = self._unfinished[node] = StepDraft(node)
            self.draft.steps.append(step)
            self._recorder.tape.steps += 1
        self._running[threading.get_ident()] = step
        return step

    def hold_for_running_step(self, tensors: Sequence[Tensor]) -> None:
        if (step := self._running.get(threading.get_ident())) is not None:
            loan = SavedDraft("inputs", "live", None)
            slot = Slot(loan.slot, loan.state, payload=tensors)
            self._recorder.tape.account.hold(self._recorder.engine, slot, loan)
            self._recorder.tape.sample()
            step.loans += (loan,)
            self.draft.loans.append(loan)

    def spy_on(self, site: HookSite, hook: Hook, node: NodeDraft) -> None:
        self._planted.append(Spy.planted(self._recorder, site, hook, node))

    def _watch(self, node: LiveNode, draft: NodeDraft) -> None:
        draft.was_in_pass = True
        self._is_on_host &= draft.outputs[0].layout.device in ("cpu", None)
        probe = _Probe(self._recorder, self, draft)
        handles, neighbours = self._recorder.tap.probe(node, probe.before, probe.after)
        self._planted += handles
        for site in neighbours:
            if not isinstance(getattr(site.function, "__self__", None), _Probe):
                self.spy_on(site, list_hook(draft, site), draft)
        for output in draft.outputs:
            if output.tensor() is None and not output.hook_tables:
                continue
            for site in tensor_sites(self._recorder, output):
                self.spy_on(site, list_hook(draft, site), draft)

    def before_node(self, node: NodeDraft, received: Sequence[Tensor | None]) -> None:
        step = self.step_of(node)
        if self._request.create_graph:
            self._adopt(received, node)
        step.received = self._gradients.received(step, received)
        if node.is_leaf:
            grad = self._grad(node)
            step.grad_before = None if grad is None else self._recorder.values.read(grad)
        elif node.hooks:
            self._list_retained_grads(step)

    def after_node(self, node: NodeDraft, sent: Sequence[Tensor | None]) -> None:
        step, tape = self._unfinished.pop(node), self._recorder.tape
        if node.is_leaf:
            grad = self._grad(node)
            if not any(call.hook.kind == "post_accumulate" for call in step.hooks):
                step.grad_after = self._gradients.sent(step, [grad])[0]
            node.outputs[0].grad, sent = step.grad_after, [grad]
        else:
            step.sent = self._gradients.sent(step, sent)
            if node.saved and self._is_on_host:
                self._read_operands_if_to_blame(step, sent)
        if self._request.create_graph:
            self._adopt(sent, node)
        if not self._request.retain_graph:
            for saved in node.saved:
                if saved.state in ("live", "packed") and not saved.slot.startswith("ctx."):
                    step.freed += (saved.slot,)
                    tape.free(saved)
        for loan in step.loans:
            tape.free(loan)
        tape.sample(node, step)
        del self._running[threading.get_ident()]

    def _read_operands_if_to_blame(self, step: StepDraft, sent: Sequence[Tensor | None]) -> None:
        """This is the last moment at which the node has its saved tensors."""
        engine = self._recorder.engine
        for gradient, reading in zip(sent, step.sent, strict=True):
            if is_nonfinite(reading):
                if not any(map(is_nonfinite, step.received)):
                    slots = zip(engine.saved(self._nodes[step.node]), step.node.saved, strict=False)
                    live = [
                        (slot.tensor, saved.tensor)
                        for slot, saved in slots
                        if saved.layout.dtype and slot.state == "live"
                    ]
                    step.operands = operands(self._recorder, live, gradient)
                return

    def _grad(self, leaf: NodeDraft) -> Tensor | None:
        tensor = leaf.outputs[0].tensor()
        return None if tensor is None else self._recorder.engine.grad(tensor)

    def _list_retained_grads(self, step: StepDraft) -> None:
        for output, gradient in zip(step.node.outputs, step.received, strict=False):
            hook = step.node.hooks.get(("retain_grad", output.slot))
            if hook is None or gradient is None or output.tensor() is None:
                continue
            # It fires after the tensor's other hooks, and before those of the node.
            early = [call for call in step.hooks if call.hook.kind == "tensor"]
            late = [call for call in step.hooks if call.hook.kind != "tensor"]
            first = next((call for call in late if call.hook.kind == "node_pre"), None)
            kept = (gradient if first is None else first.before[output.slot],)
            step.hooks = (*early, HookCallDraft(hook, kept, kept, (False,)), *late)

    def _adopt(self, gradients: Sequence[Tensor | None], cause: NodeDraft | None) -> None:
        """Under `create_graph=True` the gradients have a graph of their own."""
        engine, nodes = self._recorder.engine, self._recorder.nodes
        module = None if cause is None else cause.birth.module
        birth = Birth(self.draft, self.draft.source, module, self.draft)
        for gradient in gradients:
            if gradient is not None and (origin := engine.origin(gradient)) is not None:
                nodes.adopt(origin[0], birth)
                nodes.place(gradient)


@dataclass(slots=True, eq=False)
class _Probe:
    """Passes on other threads may share the node, so each answers only to its own."""

    recorder: Recorder
    run: Run
    node: NodeDraft

    def before(self, received: Sequence[Tensor | None]) -> None:
        if self.run.is_current():
            self.recorder.safely(self.run.before_node, self.node, received)

    def after(self, sent: Sequence[Tensor | None], _: object) -> None:
        if self.run.is_current():
            self.recorder.safely(self.run.after_node, self.node, sent)
