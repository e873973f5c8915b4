"""The autograd engine, its graph, and the transforms of torch.func."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from leanstep._torch.dispatch import _C

backward_id: Callable[[], int] = _C._current_graph_task_id  # -1 outside a backward pass
running_node: Callable[[], Any] = _C._current_autograd_node
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
in_transform: Callable[[], bool] = _C._are_functorch_transforms_active  # `torch.vmap` and the like
RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
BACKWARD_ENTRY = (torch.autograd, "_engine_run_backward")  # to patch; `backward` and `grad` both call it


def in_backward() -> bool:
    return backward_id() != -1


def node_number(node: Any) -> int:
    return node._sequence_nr()


def scalar_tail(loss: torch.Tensor) -> tuple[str, ...]:
    """The names of the autograd nodes from the loss down to its reductions."""
    names, seen, stack = [], set(), [loss.grad_fn]
    while stack:
        node: Any = stack.pop()
        if node is not None and node not in seen and all(not m.shape for m in node._input_metadata):
            seen.add(node)
            names.append(node.name())
            stack.extend(child for child, _ in node.next_functions)
    return tuple(names)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def saved_tensor_hooks() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]] | None:
    """The innermost pair of pack and unpack hooks."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


def refuses_saved_tensor_hooks(error: Exception) -> bool:
    """Whether this is how `torch.func.grad`, `vjp`, `jacrev` and `hessian` refuse them."""
    return isinstance(error, RuntimeError) and "support saved tensor hooks" in str(error)


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside a transform's wrappers, which have no storage of their own."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def _nodes_behind(outputs: Iterable[torch.Tensor]) -> list[Any]:
    nodes = [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def graph_leaves(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors whose gradients a backward pass from `outputs` adds to."""
    return [leaf for node in _nodes_behind(outputs) if (leaf := getattr(node, "variable", None)) is not None]


def custom_nodes(loss: torch.Tensor) -> list[tuple[Any, type]]:
    """Each node of the graph that belongs to a `torch.autograd.Function`, with that class."""
    return [(node, node._forward_cls) for node in _nodes_behind([loss]) if hasattr(node, "_forward_cls")]


def gradients_for(node: Any, device: torch.device) -> list[torch.Tensor]:
    """Tensors like those that the node gets in the backward pass."""
    return [torch.ones(m.shape, dtype=m.dtype, device=device) for m in node._input_metadata]
