"""Walk the containers that batches and outputs come in, keeping their types."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

Path = tuple[Any, ...]
_DEEPEST_OBJECT = 6


def children(node: Any) -> dict[Any, Any] | None:
    """The parts of a tuple, list, mapping or dataclass; None for anything else."""
    if isinstance(node, torch.Tensor | PackedSequence):
        return None
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {f.name: getattr(node, f.name) for f in dataclasses.fields(node) if hasattr(node, f.name)}
    return None


def rebuilt(node: Any, parts: dict[Any, Any]) -> Any:
    """A container like `node` that holds `parts`."""
    if isinstance(node, list | tuple):
        values = list(parts.values())
        return node._make(values) if hasattr(node, "_make") else type(node)(values)
    if isinstance(node, dict | UserDict):
        clone = copy.copy(node)
        for key, value in parts.items():
            clone[key] = value
        return clone
    if isinstance(node, Mapping):
        return type(node)(parts)  # type: ignore[call-arg]
    clone = copy.copy(node)
    for name, value in parts.items():
        object.__setattr__(clone, name, value)  # frozen dataclasses too
    return clone


def map_leaves(
    function: Callable[[Path, Any], Any],
    node: Any,
    stop: Callable[[Path, Any], bool] | None = None,
    path: Path = (),
) -> Any:
    """Replace each leaf. A container for which `stop` is true counts as a leaf."""
    parts = None if stop is not None and stop(path, node) else children(node)
    if parts is None:
        return function(path, node)
    mapped = {key: map_leaves(function, part, stop, (*path, key)) for key, part in parts.items()}
    return rebuilt(node, mapped)


def leaves(node: Any, stop: Callable[[Path, Any], bool] | None = None, path: Path = ()) -> dict[Path, Any]:
    parts = None if stop is not None and stop(path, node) else children(node)
    if parts is None:
        return {path: node}
    return {p: leaf for key, part in parts.items() for p, leaf in leaves(part, stop, (*path, key)).items()}


def map_tensors(function: Callable[[torch.Tensor], Any], node: Any, depth: int = 0) -> Any:
    """Replace each tensor, inside other objects too (graph batches, caches), which are then copied."""
    if isinstance(node, torch.Tensor):
        return function(node)
    if isinstance(node, PackedSequence):
        data, sizes, *orders = node  # the sizes must stay on the host
        return PackedSequence(function(data), sizes, *(o if o is None else function(o) for o in orders))
    if (
        node is None
        or isinstance(node, str | int | float | nn.Module | type)
        or (callable(node) and not (hasattr(node, "to")))
    ):
        return node
    parts = children(node)
    is_object = parts is None or (isinstance(node, Mapping) and not isinstance(node, dict | UserDict))
    if is_object and depth < _DEEPEST_OBJECT and getattr(node, "__dict__", None):
        attributes = {k: map_tensors(function, v, depth + 1) for k, v in vars(node).items()}
        if all(attributes[k] is v for k, v in vars(node).items()):
            return node
        clone = copy.copy(node)
        vars(clone).update(attributes)
        return clone
    if parts is None:
        return node
    mapped = {key: map_tensors(function, part, depth) for key, part in parts.items()}
    return node if all(mapped[key] is part for key, part in parts.items()) else rebuilt(node, mapped)


def tensors_in(node: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, node)
    return found


def describe(path: Path, root: str = "batch") -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def flat_tensors(*values: Any) -> list[torch.Tensor]:
    """Operators take tensors and flat lists of them."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += flat_tensors(*value)
    return found


def elements(node: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(node))
