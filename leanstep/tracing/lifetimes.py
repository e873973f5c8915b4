"""One traced step as arrays: when each tensor lives, what each operator costs, where each module runs.

A position is the index of an event in the step's trace.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leanstep import _torch
from leanstep.backends.backend import size_of
from leanstep.core import tracer
from leanstep.core.hardware import Hardware
from leanstep.core.resources import Resource
from leanstep.core.trace import Allocation, Note, Operator, Release, Trace
from leanstep.core.trees import tensors_in
from leanstep.runtime.blocks import Block, Forward
from leanstep.runtime.hooks import Hooks
from leanstep.tracing.cuda.caching_allocator import GRAIN
from leanstep.tracing.timing import event_seconds, fixed_seconds, last_step

Array = np.ndarray[Any, Any]
_PER_ROW = ("activations", "temporaries", "workspaces")


@dataclass(frozen=True)
class Span:
    """One call of a block: its forward pass, its backward pass, and the tensors at its edges."""

    start: int
    end: int
    backward_start: int
    backward_end: int
    inputs: list[int]
    outputs: list[int]
    nodes: int  # how many autograd had made by its end


def _tensors_in(value: Any) -> list[Tensor]:
    return [value] if type(value) is Tensor else tensors_in(value)


def mark(hooks: Hooks) -> None:
    """Have a traced step note its modules' calls and its gradients, for `Lifetimes`."""

    def run(module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if _torch.in_backward() or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        inputs = [t for value in (*args, *kwargs.values()) for t in _tensors_in(value)]
        tracer.note("tensors", (("enter", module, _torch.next_node_number()), inputs))
        result = forward(*args, **kwargs)
        tracer.note("tensors", (("leave", module, _torch.next_node_number()), _tensors_in(result)))
        return result

    @contextmanager
    def gradients() -> Iterator[None]:
        yield
        for parameter in hooks.parameters:
            if parameter.grad is not None:
                tracer.note("tensors", (("gradient", parameter, 0), [parameter.grad]))

    for name, module in hooks.model.named_modules():
        hooks.wrap(Block(name, module), lambda forward, module=module: partial(run, module, forward))  # type: ignore[misc]
    hooks.around_step.append(gradients)


class Lifetimes:
    """Of a marked trace's last step, with its optimizer state there from the start."""

    def __init__(self, trace: Trace, hooks: Hooks, hardware: Hardware) -> None:
        self.hardware, self.trace, self.parameters = hardware, trace, hooks.parameters
        self.is_compiled = Resource.OPERATORS in hooks.claims
        self.slice_bytes = hooks.update.slice_bytes
        self.weights_kept, self.added_in_place = hooks.placement.weights_kept, hooks.added_in_place
        first = last_step(trace.events)
        events = trace.events[first:]
        self.end = self.backward = self.update = len(events)
        self.host, self.work, self.syncs = map(np.array, event_seconds(events, hardware))
        self.is_product = np.array([type(event) is Operator and event.flops > 0 for event in events])
        self.is_attention = np.array([type(e) is Operator and "scaled_dot_product" in e.name for e in events])
        self._index = self._read_allocations(trace, first)
        self._spans: dict[Block, list[Span]] = {}
        self._touched: dict[tuple[int, int], Array] = {}
        self._calls: dict[nn.Module, list[Span]] = defaultdict(list)
        self.gradients: dict[Tensor, int] = {}  # the index of each parameter's
        self._read_notes(events)
        # By the place of each parameter among those with a gradient.
        self.places = {id(parameter): place for place, parameter in enumerate(self.gradients)}
        self.gradient_tensors = np.array(list(self.gradients.values()), dtype=np.int64)
        self.weight_sizes = np.array(list(map(size_of, self.gradients)), dtype=np.float64)
        completions = np.array(list(self._completions(hooks.model).values()), dtype=np.int64)
        self.completed = np.minimum(completions, self.update)
        self.dropped: dict[Any, Any] = {}  # what estimates have worked out for each recomputed block
        self.per_row = self._per_row()
        self.tiles = self._tiles(events)
        self.fixed = self._fixed_work(events)
        self.first_gradient = int(self.completed.min(initial=self.update))
        self.last_gradient = int(self.completed.max()) if self.gradients else self.update
        self._by_birth = np.argsort(self.born, kind="stable")
        self._births = self.born[self._by_birth]
        self._operators = np.array([i for i, event in enumerate(events) if type(event) is Operator])

    def _read_allocations(self, trace: Trace, first: int) -> dict[Allocation, int]:
        lives: dict[Allocation, list[int]] = {}
        for position, event in enumerate(trace.events, -first):
            if type(event) is Allocation and event.bytes and not event.on_host:
                lives[event] = [max(position, 0), self.end]
            elif type(event) is Release and event.allocation in lives:
                lives[event.allocation][1] = position
        lives = {allocation: life for allocation, life in lives.items() if life[1] > 0}
        for allocation, life in lives.items():
            if life[1] == self.end and allocation.category in ("optimizer_state", "workspaces"):
                life[0] = 0
        self.allocations, grain = list(lives), GRAIN if self.hardware.is_cuda else 1
        self.sizes = np.array([-(-a.bytes // grain) * grain for a in lives], dtype=np.float64)
        self.born, self.freed = np.array(list(lives.values()), dtype=np.int64).reshape(-1, 2).T
        self.last_read = np.array([allocation.last_read for allocation in lives], dtype=np.int64)
        self.is_optional = np.array([allocation.optional for allocation in lives], dtype=bool)
        self.is_input = np.array([allocation.category == "inputs" for allocation in lives], dtype=bool)
        return {allocation: index for index, allocation in enumerate(lives)}

    def _read_notes(self, events: list[Any]) -> None:
        entered: list[tuple[int, int, list[int]]] = []
        calls, positions, numbers = [], [], []
        for position, event in enumerate(events):
            if type(event) is not Note:
                continue
            if event.kind == "node":
                positions.append(position)
                numbers.append(event.value)
            elif event.kind == "phase" and event.value == "backward":
                self.backward = position
            elif event.kind == "phase" and event.value == "optimizer":
                self.update = position
            elif event.kind == "tensors":
                (what, owner, node), allocations = event.value
                found = [self._index[a] for a in allocations if a in self._index]
                if what == "enter":
                    entered.append((position, node, found))
                elif what == "leave":
                    calls.append((owner, *entered.pop(), position, node, found))
                elif found:
                    self.gradients[owner] = found[0]
        self.backward = min(self.backward, self.update)
        late = [(p, min(n, 2**62)) for p, n in zip(positions, numbers, strict=True) if p > self.backward]
        # Autograd runs the latest node first, so backward passes through a call when it is among its nodes.
        lowest = -np.minimum.accumulate(np.array([number for _, number in late], dtype=np.int64))
        reached = [*(position for position, _ in late), self.update]
        for module, start, first_node, inputs, end, last_node, outputs in calls:
            here, past = np.searchsorted(lowest, [-last_node, -first_node], side="right")
            self._calls[module].append(
                Span(start, end, reached[here], reached[past], inputs, outputs, last_node)
            )

    def _completions(self, model: nn.Module) -> dict[Tensor, int]:
        """Where each gradient is complete, which for a tied weight is long after it appears."""
        completed = {parameter: int(self.born[index]) for parameter, index in self.gradients.items()}
        for module in model.modules():
            for parameter in _torch.own_parameters(module).values():
                if parameter in completed and (calls := self._calls.get(module)):
                    completed[parameter] = max(completed[parameter], calls[0].backward_end - 1)
        return completed

    def _per_row(self) -> Array:
        """Which tensors grow with the batch. Those in backward with a weight's shape are its gradient."""
        shapes = {shape for p in self.parameters for shape in (tuple(p.shape), tuple(p.shape)[::-1])}
        return np.array(
            [
                allocation.category in _PER_ROW
                and 0 < born < self.update
                and not (allocation.shape in shapes and (born > self.backward or allocation.op == "_to_copy"))
                for allocation, born in zip(self.allocations, self.born, strict=True)
            ],
            dtype=bool,
        )

    def _tiles(self, events: list[Any]) -> Array:
        """For each tensor, how many like it a loop makes in turn. Fewer rows make fewer, not smaller ones."""
        counts: dict[tuple[str, int], int] = {}
        loops: list[tuple[int, int]] = []
        for position, event in enumerate(events):
            if type(event) is Note and event.kind == "loop":
                loops.append((position, event.value))
            elif type(event) is Note and event.kind == "end loop":
                start, times = loops.pop()
                for index in np.flatnonzero((self.born > start) & (self.freed < position)):
                    counts[self.allocations[index].op, self.allocations[index].bytes] = times + tracer.UNLIKE
        return np.array([counts.get((a.op, a.bytes), 1) for a in self.allocations])

    def _fixed_work(self, events: list[Any]) -> Array:
        """The seconds that fewer rows do not save: launches, and work on weights alone, such as a cast."""
        kernels = np.array([type(event) is Operator and event.kernels for event in events])
        fixed = np.array([fixed_seconds(e, self.hardware) if type(e) is Operator else 0.0 for e in events])
        for born in self.born[
            ~self.per_row & ~self.is_optional & (self.born > 0) & (self.born < self.update)
        ]:
            if born + 1 < self.end and kernels[born + 1] and not self.is_product[born + 1]:
                fixed[born + 1] = self.work[born + 1]
        return fixed

    def made_in(self, span: Span) -> Array:
        return self._by_birth[slice(*np.searchsorted(self._births, [span.start, span.end]))]

    def touched_in(self, span: Span) -> Array:
        """The tensors that the call makes or takes."""
        if (key := (span.start, span.end)) not in self._touched:
            self._touched[key] = np.union1d(self.made_in(span), np.array(span.inputs, dtype=np.int64))
        return self._touched[key]

    def results_in(self, span: Span, is_wanted: Array) -> Array:
        """The results of some of the call's operators."""
        made = self.made_in(span)
        makers = self._operators[np.searchsorted(self._operators, self.born[made])]
        return made[is_wanted[makers] & (self.freed[made] > makers)]

    def spans(self, block: Block) -> list[Span]:
        if block.span is None:
            return self._calls.get(block.module, [])
        if block not in self._spans:
            children: Any = block.module
            firsts, lasts = (self._calls.get(children[i], []) for i in (block.span[0], block.span[1] - 1))
            self._spans[block] = [
                Span(a.start, b.end, b.backward_start, a.backward_end, a.inputs, b.outputs, b.nodes)
                for a, b in zip(firsts, lasts, strict=False)
            ]
        return self._spans[block]
