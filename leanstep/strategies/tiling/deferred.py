"""A tensor that is not computed until something needs its values.

It has an autograd graph like any other, which normally never runs: what is computed from it hangs
on the graph of its value. Only code that we cannot intercept, such as a custom autograd function,
sends a gradient that way. That is exact too, and saves nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core.faults import PlanViolation
from leanstep.strategies.tiling.graph import NAME, Graph, Node, has_strides
from leanstep.strategies.tiling.operations import Operation


class Owner(Protocol):
    graph: Graph

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any: ...


class View(NamedTuple):
    operation: Operation
    keeps_gradient: bool

    def of(self, node: Node) -> Node:
        with torch.set_grad_enabled(self.keeps_gradient):
            return Node.of(self.operation, 0, [node], node.device)


@dataclass
class Memory:
    """What a deferred tensor shares with its views. A write gives it a new root."""

    root: Node
    writes: int = 0  # as torch counts them
    value: Tensor | None = None  # of the root, once anyone has been given it
    version: int = 0  # of the value at that time
    is_borrowed: bool = False  # the root is a view of an ordinary tensor
    # Tensors that should share this memory and do not, with their versions: that ordinary tensor,
    # and small views that were computed in tiles.
    copies: dict[Tensor, int] = field(default_factory=dict)


class Deferred(Tensor):
    owner: Owner
    memory: Memory
    views: tuple[View, ...]  # from the root to this
    _root: Node  # the one that `_node` comes from
    _node: Node
    _value: Tensor | None

    @classmethod
    def make(cls, owner: Owner, node: Node, memory: Memory, views: tuple[View, ...] = ()) -> "Deferred":
        tensor = _torch.tensor_without_storage(cls, *node.layout, node.device)
        tensor.owner, tensor.memory, tensor.views = owner, memory, views
        tensor._root, tensor._node, tensor._value = memory.root, node, None
        return tensor

    def node(self) -> Node:
        memory = self.memory
        for copy, version in memory.copies.items():
            is_own = copy is self._value and self._root is memory.root
            if not is_own and _torch.version(copy) != version:
                raise PlanViolation(NAME, "a large tensor is used after a view of it was changed in place")
        if self._root is not memory.root:
            self._root = self._node = memory.root
            self._value = None
            for view in self.views:
                self._node = view.of(self._node)
        return self._node

    def value(self) -> Tensor | None:
        """The ordinary tensor that this stands for, if that takes no computing."""
        with _torch.no_function_modes():
            memory, graph = self.memory, self.owner.graph
            if _torch.version(self) > memory.writes:
                raise PlanViolation(NAME, "a custom function changes a large tensor in place")
            if memory.value is None and memory.root.value is not None:
                memory.value = _laid_out(memory, graph)
                memory.version = _torch.version(memory.value)
            if memory.value is not None:
                memory.root = graph.leaf(memory.value)
                if self._value is not None and _shares_storage(self._value, memory.value):
                    return self._value
                graph.compute([self.node()])
            if (node := self.node()).value is not None and self._value is None:
                self._value = node.current()
                if memory.value is None or not _shares_storage(self._value, memory.value):
                    memory.copies[self._value] = _torch.version(self._value)
            return self._value

    def value_for_own_graph(self) -> Tensor:
        """For code that will send its gradient through this tensor's graph, and not through the value's."""
        value, memory = computed([self])[0], self.memory
        with _torch.no_function_modes():
            is_observed = _torch.has_gradient_hooks(value) or value.retains_grad
            first = memory.copies.get(value, memory.version)
            if value.requires_grad and (
                is_observed or not self.requires_grad or _torch.version(value) != first
            ):
                raise PlanViolation(NAME, "a custom function takes a large tensor that was changed or hooked")
        return value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (found := deferred_in(args, kwargs)):
            with _torch.plain_tensor_functions():
                return func(*args, **kwargs)
        return found[0].owner.call(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from TorchScript and from C++, which do not ask `__torch_function__`."""
        kwargs = kwargs or {}
        if deferred_in(_torch.written_arguments(op, args, kwargs)):
            raise PlanViolation(NAME, "compiled code changes a large tensor in place")
        return op(*replaced(cls.value_for_own_graph, args), **replaced(cls.value_for_own_graph, kwargs))


def _laid_out(memory: Memory, graph: Graph) -> Tensor:
    root = memory.root
    if memory.is_borrowed or has_strides(root.current(), root.layout):
        return root.current()
    with graph.running():
        return root.layout.empty(root.device).copy_(root.current())


def _shares_storage(first: Tensor, second: Tensor) -> bool:
    return _torch.storage_id(first) == _torch.storage_id(second)


def computed(tensors: list[Deferred]) -> list[Tensor]:
    """Their values. What they have in common is computed once."""
    waiting = [tensor for tensor in tensors if tensor.value() is None]
    for graph in dict.fromkeys(tensor.owner.graph for tensor in waiting):
        graph.compute([tensor.node() for tensor in waiting if tensor.owner.graph is graph])
    values = [tensor.value() for tensor in tensors]
    return [value for value in values if value is not None]


def deferred_in(*values: Any) -> list[Deferred]:
    found = []
    for value in values:
        if type(value) is Deferred:
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += deferred_in(*(value.values() if isinstance(value, dict) else value))
    return found


def replaced(function: Callable[[Deferred], Any], value: Any) -> Any:
    if type(value) is Deferred:
        return function(value)
    if isinstance(value, dict):
        return {key: replaced(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and deferred_in(value):
        items = [replaced(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def with_values(value: Any) -> Any:
    """With ordinary tensors in place of deferred ones."""
    computed(deferred_in(value))
    return replaced(Deferred.value, value)
