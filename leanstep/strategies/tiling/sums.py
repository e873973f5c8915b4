"""Operators that sum over an axis. Each tile gives a partial result, and those are added up."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from leanstep.strategies.tiling.operations import Axis, Operation, Slicing, Tile

_COMBINED_BY: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("sum", "nansum", "mean"), torch.add),
    **dict.fromkeys(("max", "amax", "any"), torch.maximum),
    **dict.fromkeys(("min", "amin", "all"), torch.minimum),
}


def summed_sizes(operation: Operation) -> list[int]:
    return [operation.inputs[slot].shape[dim] for slot, dim in _summed(operation)]


def _summed(operation: Operation) -> list[tuple[int, int]]:
    """Each dimension that is summed away, and the input that has it."""
    name, named, inputs = operation.name, operation.named, operation.inputs
    if not operation.returns_one or not inputs or not (rank := len(inputs[0].shape)):
        return []
    if name in _COMBINED_BY and len(inputs) == 1:
        dims = named.get("dim")
        return [(0, dim % rank) for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]
    if name in ("mm", "bmm"):
        return [(0, rank - 1)]
    adds = name == "scatter_reduce" and named["reduce"] == "sum" and named["include_self"]
    if name == "scatter_add" or adds:
        return [(2, named["dim"] % rank)] if inputs[1].shape == inputs[2].shape else []
    if name == "index_add":
        return [(2, named["dim"] % rank)] if len(inputs[1].shape) == 1 else []
    if name == "index_put" and named["accumulate"] and len(named["indices"]) == 1:
        return [(2, 0)] if inputs[2].shape == (*inputs[1].shape, *inputs[0].shape[1:]) else []
    if name == "index" and None not in named["indices"]:
        return [(0, dim) for dim in range(len(named["indices"]))]
    return []


def partial_result(operation: Operation, index: int, axis: Axis) -> Slicing:
    name = operation.name
    axis = axis.at(_summed(operation)[~axis.dim][1])
    if name in _COMBINED_BY:
        return Slicing((axis,), partial(_reduced, operation), _COMBINED_BY[name])
    if name in ("mm", "bmm"):
        return Slicing((axis, axis.at(axis.dim - 1)), combine=torch.add)
    if name == "index":
        indices = [None] * (len(operation.inputs) - 1)
        return Slicing((axis, *indices), partial(_picked, operation, axis), torch.add)
    indices_axis = axis if name.startswith("scatter") else axis.at(0)
    return Slicing((None, indices_axis, axis), partial(_scattered, operation), torch.add, base=0)


def _reduced(operation: Operation, tensors: list[Tensor], tile: Tile) -> Tensor:
    dtype = operation.results[0].dtype
    # In half precision, the partial sums would each be rounded.
    wide = "dtype" in operation.named and dtype.is_floating_point and dtype.itemsize < 4
    result = operation.call(tensors, **({"dtype": torch.float32} if wide else {}))
    return result * (tile.rows / tile.total) if operation.name == "mean" else result


def _scattered(operation: Operation, tensors: list[Tensor], _: Tile) -> Tensor:
    zeros = tensors[2].new_zeros(()).expand(operation.inputs[0].shape)
    return operation.call([zeros, *tensors[1:]])


def _picked(operation: Operation, axis: Axis, tensors: list[Tensor], tile: Tile) -> Tensor:
    """The elements that lie in this tile, and zeros for the others."""
    source, *indices = tensors
    index, period = indices[axis.dim], axis.length * axis.inner
    index = torch.where(index < 0, index + axis.outer * period, index)
    row = index % period // axis.inner - tile.start
    inside = ((row >= 0) & (row < tile.rows)).to(source.device)
    indices[axis.dim] = (
        index // period * tile.rows + row * inside.to(row.device)
    ) * axis.inner + index % axis.inner
    trailing = source.dim() - len(indices)
    return torch.where(inside.view(*inside.shape, *[1] * trailing), operation.call([source, *indices]), 0).to(
        source.dtype
    )
