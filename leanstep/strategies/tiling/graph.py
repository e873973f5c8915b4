"""Operators that were recorded and not yet run, and running them when a result is needed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from leanstep import _torch
from leanstep.core.faults import PlanViolation
from leanstep.core.frames import Line
from leanstep.strategies.tiling import rules
from leanstep.strategies.tiling.operations import Layout, Operation
from leanstep.strategies.tiling.partition import Drawn, Entry, Sizes, Stage, partition
from leanstep.strategies.tiling.regions import Program, seeded, with_gradients

NAME = "tiling"
_numbers = count()
_MOST_REPEATS = 2


@dataclass
class Draw:
    """Shared by the results of one random operator."""

    seed: int = 0
    drawn: Drawn | None = None


class Node:
    """A tensor: its value, or else the operation that will give it."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device, self.number = layout, device, next(_numbers)
        self.operation: Operation | None = None
        self.output = 0
        self.inputs: Sequence[Node] = ()
        self.gradients: tuple[bool, ...] = ()
        self.draw: Draw | None = None
        self.line: Line = (None, 0)
        self.value: Tensor | None = None
        self.state: Any = None  # of the value, when it was set
        self.requires_grad = False
        self.source_bytes = 0
        self.is_large = False  # it, or something on the way to it that has not been computed
        self.passes = 0  # regions that have computed it and let it go

    @classmethod
    def of(cls, operation: Operation, output: int, inputs: Sequence["Node"], device: torch.device) -> "Node":
        node = cls(operation.results[output], device)
        node.operation, node.output, node.inputs = operation, output, inputs
        dtype = node.layout.dtype
        flows = torch.is_grad_enabled() and operation.name != "detach"
        flows &= dtype.is_floating_point or dtype.is_complex
        node.gradients = tuple(flows and source.requires_grad for source in inputs)
        node.requires_grad = any(node.gradients)
        node.source_bytes = sum(min(source.layout.bytes, source.source_bytes) for source in inputs)
        if "attention" in operation.name:
            node.source_bytes = node.layout.bytes  # too dear to repeat for the sake of a second reader
        node.is_large = any(source.is_large for source in inputs)
        return node

    def current(self) -> Tensor:
        assert self.value is not None
        if _state(self.value) != self.state:
            raise PlanViolation(
                NAME, "a tensor was changed between a large operator and the use of its result"
            )
        return self.value


OnRegion = Callable[[Stage, list[Node]], None]


def _state(tensor: Tensor) -> Any:
    storage = tensor.untyped_storage()
    return _torch.version(tensor), _torch.storage_id(tensor), storage.nbytes(), tensor.requires_grad


class Graph:
    """The operators that one scope has put off."""

    def __init__(self, sizes: Sizes, on_region: OnRegion | None = None) -> None:
        self.sizes, self._on_region = sizes, on_region
        self.hooks = _torch.saved_tensor_hooks()
        self._holders: WeakKeyDictionary[Any, WeakSet[Node]] = WeakKeyDictionary()  # by storage
        self._saved: WeakSet[Any] = WeakSet()  # storages that a region will read again in backward

    def leaf(self, tensor: Tensor) -> Node:
        for node in self._holders.get(tensor.untyped_storage(), ()):
            if node.value is tensor and node.state == _state(tensor):
                return node
        node = Node(Layout.of(tensor), tensor.device)
        node.requires_grad = tensor.requires_grad
        node.source_bytes = 0 if isinstance(_torch.base_of(tensor), nn.Parameter) else node.layout.bytes
        self._hold(node, tensor)
        return node

    def _hold(self, node: Node, value: Tensor) -> None:
        node.value, node.state, node.inputs, node.is_large = value, _state(value), (), False
        self._holders.setdefault(value.untyped_storage(), WeakSet()).add(node)

    def before_write(self, tensor: Tensor) -> None:
        """Operators that wait to read the tensor get a copy of it as it is now."""
        storage = tensor.untyped_storage()
        if storage in self._saved:
            raise PlanViolation(NAME, "an input of the tiles is changed in place before backward")
        with self.running():
            for node in list(self._holders.pop(storage, ())):
                self._hold(node, node.current().clone())

    def before_update(self, weights: Sequence[Tensor]) -> None:
        """Backward is over, and what is still put off must not see the new weights."""
        self._saved.clear()
        for weight in weights:
            self.before_write(weight)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Casts and the gradient mode were recorded. A checkpoint that began since must not see our saves."""
        hooks: AbstractContextManager[Any] = nullcontext()
        if _torch.saved_tensor_hooks() != self.hooks:
            hooks = saved_tensors_hooks(*(self.hooks or (kept, fetched)))
        with _torch.no_function_modes(), _torch.no_autocast(), _torch.above_autograd(), hooks:
            yield

    def compute(self, targets: Sequence[Node]) -> None:
        if all(target.value is not None for target in targets):
            return
        nodes, entries = _described(targets)
        stages = partition(entries, frozenset(map(nodes.index, targets)), self.sizes)
        last_use = {
            source: place
            for place, stage in enumerate(stages)
            for number, _ in stage.parts or stage.outputs
            for source in (number, *entries[number].inputs)
        }
        finished: list[list[int]] = [[] for _ in stages]
        for number, place in last_use.items():
            finished[place].append(number)
        with self.running():
            for stage, numbers in zip(stages, finished, strict=True):
                if stage.parts:
                    self._run_region(stage, nodes, entries)
                elif nodes[stage.outputs[0][0]].value is None:
                    self._run_whole(nodes[stage.outputs[0][0]])
                for number in numbers:
                    nodes[number] = targets[0]  # its memory goes with the last reference

    def _run_whole(self, node: Node) -> None:
        operation, draw = node.operation, node.draw
        assert operation is not None
        if draw is not None:
            if draw.drawn and draw.drawn.axis:
                raise PlanViolation(NAME, f"what {operation.name} drew in tiles is needed whole")
            draw.drawn = Drawn(None)
        tensors = with_gradients((source.current() for source in node.inputs), node.gradients)
        if operation.name in rules.RESHAPES:
            self._hold(node, tensors[0].reshape(node.layout.shape))
            return
        with seeded(draw.seed if draw else None, node.device):
            value = operation.result(node.output, tensors)
        if not operation.is_view and value.shape == node.layout.shape and not has_strides(value, node.layout):
            value = node.layout.empty(node.device).copy_(value)  # views of it were recorded for these
        self._hold(node, value)

    def _run_region(self, stage: Stage, nodes: list[Node], entries: Sequence[Entry]) -> None:
        seeds = {}
        for number, axis in stage.parts:
            nodes[number].passes += 1
            if (draw := nodes[number].draw) is not None:
                seeds[number], draw.drawn = draw.seed, Drawn(axis, stage.rows_per_tile)
        if self._on_region is not None:
            self._on_region(stage, nodes)
        program = _program(stage, entries)
        inputs = [nodes[number].current() for number, _ in program.ports]
        results = program.loop(seeds, nodes[stage.outputs[0][0]].device).run(inputs)
        for output, result in zip(program.outputs, results, strict=True):
            assert result is not None
            node, base = nodes[output.result[0]], output.slicing.base
            if result.requires_grad:
                self._saved.update(tensor.untyped_storage() for tensor in inputs)
            if base is not None:
                start = node.inputs[base].current()
                result = result.add_(start if node.gradients[base] else start.detach())
            self._hold(node, result)


def _program(stage: Stage, entries: Sequence[Entry]) -> Program:
    if stage.program is None:
        stage.program = Program(stage, entries)
    return stage.program


def has_strides(tensor: Tensor, layout: Layout) -> bool:
    return all(n < 2 or a == b for n, a, b in zip(layout.shape, tensor.stride(), layout.stride, strict=True))


def _described(targets: Sequence[Node]) -> tuple[list[Node], tuple[Entry, ...]]:
    found, waiting = set(targets), list(targets)
    while waiting:
        new = set(waiting.pop().inputs) - found
        found |= new
        waiting += new
    nodes = sorted(found, key=lambda node: node.number)
    numbers = {node: number for number, node in enumerate(nodes)}
    # Where a run of often repeated operators ends, its result is kept. Or each use would start from the top.
    fresh: set[Node] = set()
    for node in reversed(nodes):
        if node.passes < _MOST_REPEATS or (node in fresh and node.operation and node.operation.is_view):
            fresh.update(node.inputs)
    return nodes, tuple(
        Entry(node.layout)
        if node.value is not None
        else Entry(
            node.layout,
            node.operation,
            node.output,
            tuple(map(numbers.__getitem__, node.inputs)),
            node.gradients,
            node.source_bytes,
            node.draw.drawn if node.draw else None,
            node.passes >= _MOST_REPEATS and node in fresh,
        )
        for node in nodes
    )


def kept(tensor: Tensor) -> Callable[[], Tensor]:
    """A hook for saved tensors that does what torch does without one."""
    return partial(_unchanged, tensor.detach(), _torch.version(tensor))


def fetched(fetch: Callable[[], Tensor]) -> Tensor:
    return fetch()


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    if _torch.version(tensor) != version:
        raise PlanViolation(NAME, "a saved tensor was changed in place before backward")
    return tensor
