"""An operator with its arguments but without data, and the words for cutting one into tiles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core.trees import flat_tensors


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    def empty(self, device: torch.device) -> Tensor:
        """Without gaps or overlaps, and with the axes in the same order in memory."""
        return torch.empty_strided(self.shape, _dense_stride(self), dtype=self.dtype, device=device)


@lru_cache(maxsize=4096)
def _dense_stride(layout: Layout) -> tuple[int, ...]:
    with _torch.unobserved():
        return torch.empty_like(layout.on_meta()).stride()


class Tile(NamedTuple):
    start: int
    rows: int  # in this tile
    total: int  # in all tiles


class Axis(NamedTuple):
    """Where the rows lie in a tensor. Its dimension `dim` has the size outer * length * inner.

    A negative `dim` stands for a dimension that an operator sums away: -1 for its first, and so on.
    """

    dim: int
    length: int
    outer: int = 1
    inner: int = 1
    offset: int = 0  # of the first row that is used

    def at(self, dim: int) -> "Axis":
        return Axis(dim, *self[1:])

    def shape_of(self, whole: Sequence[int], tile: Tile) -> list[int]:
        return [self.outer * tile.rows * self.inner if i == self.dim else n for i, n in enumerate(whole)]

    def window(self, whole: Tensor, tile: Tile) -> Tensor:
        """A view of the tile, in which the dimension is split into its three factors."""
        split = whole.unflatten(self.dim, (self.outer, self.length, self.inner))
        return split.narrow(self.dim + 1, self.offset + tile.start, tile.rows)

    def take(self, whole: Tensor, tile: Tile) -> Tensor:
        if self.outer == 1:
            return whole.narrow(self.dim, (self.offset + tile.start) * self.inner, tile.rows * self.inner)
        return self.window(whole, tile).flatten(self.dim, self.dim + 2)


@dataclass(frozen=True)
class Slicing:
    """How to compute one tile of an operator's result."""

    axes: tuple[Axis | None, ...]  # for each input; None if it is needed whole
    run: Callable[[list[Any], Tile], Tensor] | None = None  # where the call itself must change
    combine: Callable[..., Tensor] | None = None  # set if the tiles are partial results, not parts
    base: int | None = None  # an input that the tiles do not read: it is added to their sum


class Slot(NamedTuple):
    """Stands for a tensor among an operator's arguments."""

    position: int


class Operation:
    """There is one for each distinct call, so what is learned about it is learned once."""

    def __init__(self, op: Any, arguments: dict[str, Any], inputs: Sequence[Layout], positional: int) -> None:
        self.op, self.name, self.arguments, self.inputs = op, _torch.op_name(op), arguments, inputs
        self.named = _torch.named_arguments(op, (), arguments)
        self.is_view: bool = op.is_view or self.name == "_unsafe_view"
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags and (
            self.named.get("dropout_p", 1) != 0 and self.named.get("train") is not False
        )
        self._positional = list(arguments.values())[:positional]
        self._keywords = dict(list(arguments.items())[positional:])
        self._is_flat = not any(map(_has_slot, self._keywords.values())) and not any(
            type(item) is list and _has_slot(item) for item in self._positional
        )
        self.slicings: dict[tuple[int, Axis], Slicing | int | None] = {}
        on_meta = {"device": torch.device("meta")} if "device" in self.named else {}
        with _torch.unobserved(), _torch.no_autocast():
            result = self.call([layout.on_meta() for layout in inputs], **on_meta)
            self.returns_one = isinstance(result, Tensor)
            # Attention returns sizes, and tensors that it has no use for, among its results.
            self.results: list[Any] = [
                Layout.of(item) if isinstance(item, Tensor) else item
                for item in ([result] if self.returns_one else result)
            ]

    def call(self, tensors: Sequence[Tensor], **changes: Any) -> Any:
        if self._is_flat and not changes:  # twice as fast, and each tile calls every operator
            args = [tensors[item.position] if type(item) is Slot else item for item in self._positional]
            return self.op(*args, **self._keywords)
        return self.op(**{key: _filled(item, tensors) for key, item in self.arguments.items()} | changes)

    def result(self, index: int, tensors: Sequence[Tensor], **changes: Any) -> Tensor:
        result = self.call(tensors, **changes)
        return result if self.returns_one else result[index]

    def slot(self, name: str) -> int | None:
        value = self.named.get(name)
        return value.position if type(value) is Slot else None

    def shape(self, name: str) -> tuple[int, ...]:
        return self.inputs[self.named[name].position].shape

    def slicing(self, axes: dict[str, Axis | None], **more: Any) -> Slicing:
        """With the inputs' axes given by the names of the arguments."""
        by_slot = {self.slot(name): axis for name, axis in axes.items()}
        return Slicing(tuple(map(by_slot.get, range(len(self.inputs)))), **more)


def operation_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Operation, list[Tensor]]:
    tensors = flat_tensors(*args, *kwargs.values())
    described = tuple(map(signature, args)), tuple((key, signature(item)) for key, item in kwargs.items())
    return _operation(op, *described, torch.get_default_dtype()), tensors


def signature(value: Any) -> Any:
    """Hashable, and equal for two arguments that give results of the same layout."""
    if isinstance(value, Tensor):
        return Layout.of(value)
    if isinstance(value, list | tuple):
        return list, tuple(map(signature, value))
    return type(value), value  # 1, 1.0 and True promote differently


@lru_cache(maxsize=8192)
def _operation(op: Any, args: Any, kwargs: Any, default_dtype: torch.dtype) -> Operation:
    inputs: list[Layout] = []

    def argument(described: Any) -> Any:
        if type(described) is Layout:
            inputs.append(described)
            return Slot(len(inputs) - 1)
        kind, value = described
        return list(map(argument, value)) if kind is list else value

    pairs = (*zip(_torch.argument_names(op), args, strict=False), *kwargs)
    return Operation(op, {key: argument(item) for key, item in pairs}, inputs, len(args))


def _filled(argument: Any, tensors: Sequence[Tensor]) -> Any:
    if type(argument) is Slot:
        return tensors[argument.position]
    return [_filled(item, tensors) for item in argument] if type(argument) is list else argument


def _has_slot(argument: Any) -> bool:
    return type(argument) is Slot or (type(argument) is list and any(map(_has_slot, argument)))
