"""Join what loss_fn returned for each micro-batch into what it would have returned for the whole batch."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy
import torch
from torch import Tensor

from leanstep.core import trees

Rules = Mapping[trees.Path, Any]  # an axis to join along, or a divisor to weight by


def parts_of(outputs: Any, rules: Rules) -> dict[trees.Path, Any]:
    """The leaves, with a list that has a rule counted as one."""
    return trees.leaves(outputs, stop=lambda path, _: path in rules)


def unjoinable(first: Any, other: Any, rules: Rules) -> trees.Path | None:
    """A plain value that has no rule, and yet differs between two micro-batches."""
    mine, theirs = parts_of(first, rules), parts_of(other, rules)
    for path in mine.keys() ^ theirs.keys():
        return path
    plain = (
        path for path, value in mine.items() if isinstance(value, int | float | str) and path not in rules
    )
    return next((path for path in plain if mine[path] != theirs[path]), None)


def joined(micro_batches: Sequence[Any], rules: Rules, shares: Callable[[Any], Sequence[float]]) -> Any:
    """An object that holds tensors, such as a cache, cannot be joined and becomes None."""
    parts = [parts_of(outputs, rules) for outputs in micro_batches]

    def join(path: trees.Path, first: Any) -> Any:
        values, rule = [part.get(path) for part in parts], rules.get(path)
        if rule is None or any(value is None for value in values):
            return None if not isinstance(first, Tensor) and trees.tensors_in(first) else first
        return _concatenated(values, rule) if isinstance(rule, int) else weighted(values, shares(rule))

    return trees.map_leaves(join, micro_batches[0], stop=lambda path, _: path in rules)


def weighted(values: Sequence[Any], shares: Sequence[float]) -> Any:
    """A value with no share is left out, since it may be 0/0."""
    terms = [
        value if share == 1 else value * share for value, share in zip(values, shares, strict=True) if share
    ]
    return sum(terms[1:], terms[0]) if terms else torch.zeros_like(torch.as_tensor(values[0]))


def _concatenated(values: list[Any], axis: int) -> Any:
    if isinstance(values[0], list | tuple):
        return type(values[0])(chain.from_iterable(values))
    if len({value.shape[:axis] + value.shape[axis + 1 :] for value in values}) > 1:
        return values  # a custom splitter padded each micro-batch to its own length
    return (
        numpy.concatenate(values, axis) if isinstance(values[0], numpy.ndarray) else torch.cat(values, axis)
    )
