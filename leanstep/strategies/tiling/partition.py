"""Divide recorded operators into regions that run in tiles, and operators that run whole.

It works from the results back to the inputs. A tensor stays inside a region if all that read it
want the same rows of it. Any other is computed in full, perhaps by a region of its own.
"""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from leanstep.strategies.tiling import rules
from leanstep.strategies.tiling.operations import Axis, Layout, Operation, Slicing

Part = tuple[int, Axis]  # some rows of the entry with that number
_MOST_TILES = 4096
_LARGEST_TENSOR = 3 * 2**29  # bytes in one tile, well below what kernels with 32-bit indices can reach
_ALIGNMENT = 64  # of a tile's rows, for matrix products
_MOST_AXES_TRIED = 16
_STRIDED = 1.5  # the cost of tiles along a tensor's last dimension, whose rows lie far apart


class Drawn(NamedTuple):
    """How a random operator was run. Only the same tiles give the same draws again."""

    axis: Axis | None  # None: whole
    rows_per_tile: int = 0


class Entry(NamedTuple):
    """One tensor of the graph. Its inputs come before it."""

    layout: Layout
    operation: Operation | None = None  # None if it is computed already
    output: int = 0
    inputs: tuple[int, ...] = ()
    gradients: tuple[bool, ...] = ()  # which inputs get one
    source_bytes: int = 0  # of the smallest set of tensors that it can be made from
    drawn: Drawn | None = None
    is_repeated: bool = False  # earlier regions have computed it and let it go, more than once


class Sizes(NamedTuple):
    tile: int  # bytes that one tile's operators may make
    large: int  # bytes of a tensor that starts a region
    whole: int  # bytes that a region may make, and still run as ordinary operators
    tiles: int | None = None  # in each region, whatever their size


@dataclass(eq=False)
class Stage:
    """A region, or with no `parts` one entry that is computed whole."""

    outputs: list[tuple[int, Axis | None]]
    rows: int = 0
    rows_per_tile: int = 0
    parts: dict[Part, Slicing] = field(default_factory=dict)
    readers: set["Stage"] = field(default_factory=set)
    merged_into: "Stage | None" = None
    made: float = 0  # bytes that its operators make, but for its outputs
    largest: float = 0  # bytes of one of those tensors
    program: Any = None  # made when it first runs

    def find(self) -> "Stage":
        return self if self.merged_into is None else self.merged_into.find()

    def reaches(self, other: "Stage") -> bool:
        seen: set[Stage] = set()
        waiting = [self]
        while waiting:
            readers = {reader.find() for reader in waiting.pop().readers} - seen
            seen |= readers
            waiting += readers
        return other in seen


@lru_cache(maxsize=64)
def partition(entries: tuple[Entry, ...], targets: frozenset[int], sizes: Sizes) -> list[Stage]:
    """In the order to run them. Like layers and like steps give the same entries, hence the cache."""
    return _Partitioner(entries, sizes).run(targets)


class _Partitioner:
    def __init__(self, entries: tuple[Entry, ...], sizes: Sizes) -> None:
        self._entries, self._sizes = entries, sizes
        # Who wants which rows of each entry. None stands for all of them at once.
        self._wanted: dict[int, list[tuple[Stage, Axis | None]]] = defaultdict(list)
        self._whole: set[int] = set()

    def run(self, targets: frozenset[int]) -> list[Stage]:
        self._whole |= targets
        stages = []
        for number in reversed(range(len(self._entries))):
            is_open = self._entries[number].operation and (number in self._wanted or number in targets)
            if is_open and (number in self._whole or not self._absorbed(number)):
                stages.append(self._new_stage(number))
        return [piece for stage in _in_order(stages) for piece in self._finished(stage)]

    def _slicing(self, number: int, axis: Axis, rows: int) -> Slicing | int | None:
        entry = self._entries[number]
        assert entry.operation is not None
        if entry.operation.is_random and (axis.length != rows or (entry.drawn and entry.drawn.axis != axis)):
            return None
        found = rules.slicing(entry.operation, entry.output, axis)
        # Equal maxima in two tiles would both get the gradient.
        splits_ties = isinstance(found, Slicing) and found.combine not in (None, torch.add)
        return None if splits_ties and any(entry.gradients) else found

    def _made(self, number: int) -> int:
        entry = self._entries[number]
        return entry.layout.bytes if entry.operation and not entry.operation.is_view else 0

    def _storage(self, number: int) -> int:
        """What holding the entry whole would add to memory."""
        entry = self._entries[number]
        if number in self._whole or not entry.operation or not entry.source_bytes:
            return 0
        return self._storage(entry.inputs[0]) if entry.operation.is_view else entry.layout.bytes

    def _is_worth_repeating(self, number: int) -> bool:
        entry = self._entries[number]
        assert entry.operation is not None
        is_wide = entry.layout.bytes >= 2 * entry.source_bytes
        return entry.operation.is_view or (is_wide and not entry.operation.is_random)

    def _absorbed(self, number: int) -> bool:
        """Put the entry inside the regions that read it, if it can be."""
        entry, wanted = self._entries[number], self._wanted[number]
        if not all(isinstance(self._slicing(number, a, s.rows), Slicing) for s, a in wanted if a):
            return False
        if entry.is_repeated and not self._is_worth_repeating(number):
            return False
        for place, (stage, axis) in enumerate(wanted if self._made(number) else ()):
            for other, other_axis in wanted[:place]:
                if axis == other_axis:
                    self._merge(other.find(), stage.find())
        uses = list(dict.fromkeys((stage.find(), axis) for stage, axis in wanted))
        if len(uses) > 1 and not self._is_worth_repeating(number):
            return False
        if entry.drawn and uses[0][0].rows_per_tile not in (0, entry.drawn.rows_per_tile):
            return False
        for stage, axis in uses:
            assert axis is not None
            self._add(stage, number, axis)
        return True

    @staticmethod
    def _merge(first: Stage, second: Stage) -> None:
        alike = first.rows == second.rows and first.rows_per_tile == second.rows_per_tile
        if first is not second and alike and not first.reaches(second) and not second.reaches(first):
            first.outputs += second.outputs
            first.parts |= second.parts
            first.readers |= second.readers
            second.merged_into = first

    def _add(self, stage: Stage, number: int, axis: Axis) -> None:
        entry, slicing = self._entries[number], self._slicing(number, axis, stage.rows)
        assert isinstance(slicing, Slicing)
        stage.parts[number, axis] = slicing
        if entry.drawn:
            stage.rows_per_tile = entry.drawn.rows_per_tile
        for source, source_axis in zip(entry.inputs, slicing.axes, strict=True):
            self._want(stage, source, source_axis)

    def _want(self, stage: Stage, number: int, axis: Axis | None) -> None:
        self._wanted[number].append((stage, axis))
        if axis is None:
            self._whole.add(number)

    def _new_stage(self, number: int) -> Stage:
        self._whole.add(number)
        axis = self._best_axis(number)
        stage = Stage([(number, axis)], readers={reader for reader, _ in self._wanted[number]})
        if axis is not None:
            stage.rows = axis.length
            self._add(stage, number, axis)
        for source in self._entries[number].inputs if axis is None else ():
            self._want(stage, source, None)
        return stage

    def _best_axis(self, number: int) -> Axis | None:
        entry = self._entries[number]
        assert entry.operation is not None
        if entry.drawn:
            axis = entry.drawn.axis
            return axis if axis and isinstance(self._slicing(number, axis, axis.length), Slicing) else None
        if entry.operation.is_view and 2 * entry.layout.bytes > self._storage(entry.inputs[0]):
            return None
        axes, costs = rules.axes_of(entry.operation, entry.output), {}
        for axis in axes:  # which grows
            if not isinstance(self._slicing(number, axis, axis.length), Slicing | int):
                continue
            cost, factors = self._try(number, axis)
            is_last = axis.dim == len(entry.layout.shape) - 1 > 0
            if cost is not None:
                costs[axis] = cost * (_STRIDED if is_last else 1)
            for factor in sorted(factors):
                rest = axis.length // factor
                outer = axis._replace(length=factor, inner=axis.inner * rest)
                inner = axis._replace(length=rest, outer=axis.outer * factor)
                axes += [a for a in (outer, inner) if a not in axes and len(axes) < _MOST_AXES_TRIED]
        return min(costs, key=costs.__getitem__, default=None)

    def _try(self, root: int, axis: Axis) -> tuple[float | None, set[int]]:
        """The memory that a region along the axis would take, and factors that would let it grow further."""
        rows, made, factors = axis.length, 0.0, set()
        axes: dict[int, set[Axis]] = defaultdict(set)
        whole, waiting = set(), [(root, axis)]
        while waiting:
            number, axis = waiting.pop()
            slicing = self._slicing(number, axis, rows)
            if not isinstance(slicing, Slicing):
                whole.add(number)
                factors |= {slicing} if slicing and axis.length == rows else set()
                continue
            made += self._made(number) / axis.length if number != root else 0
            for source, part in zip(self._entries[number].inputs, slicing.axes, strict=True):
                if source in self._whole or not self._entries[source].operation or part in axes[source]:
                    continue
                if part is None or (axes[source] and not self._is_worth_repeating(source)):
                    whole.add(source)
                else:
                    axes[source].add(part)
                    waiting.append((source, part))
        cost = sum(map(self._storage, whole)) + max(self._sizes.tile, made)
        return None if root in whole else cost, factors

    def _finished(self, stage: Stage) -> list[Stage]:
        """With its tiles sized. A small region runs as ordinary operators."""
        stage.parts = dict(sorted(stage.parts.items(), key=lambda item: item[0][0]))
        stage.readers = set()
        if not stage.parts or stage.rows_per_tile:
            return [stage]
        inside = [part for part in stage.parts if part not in stage.outputs]
        sizes = [self._made(number) * stage.rows / axis.length for number, axis in inside]
        made, stage.made, stage.largest = sum(sizes), sum(sizes), max(sizes, default=0)
        count = self._sizes.tiles if self._sizes.tiles and made else count_of(stage, self._sizes.tile)
        if (
            count <= 1
            and made <= self._sizes.whole
            and all(2 * stage.rows > axis.length for _, axis in inside)
        ):
            return [Stage([(number, None)]) for number in dict.fromkeys(n for n, _ in stage.parts)]
        stage.rows_per_tile = rows_per_tile(stage.rows, count)
        return [stage]


def count_of(stage: Stage, tile: float) -> int:
    return min(math.ceil(max(stage.made / tile, stage.largest / _LARGEST_TENSOR)), _MOST_TILES)


def rows_per_tile(rows: int, count: int) -> int:
    size = math.ceil(rows / max(count, 1))
    return size if size < 4 * _ALIGNMENT else math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _in_order(stages: list[Stage]) -> list[Stage]:
    """As they were recorded, except that none comes before one that it reads."""
    stages = [stage for stage in stages if stage.merged_into is None]
    readers = {stage: {reader.find() for reader in stage.readers} for stage in stages}
    waits = dict.fromkeys(stages, 0)
    for reader in (reader for group in readers.values() for reader in group):
        waits[reader] += 1
    last = {stage: max(number for number, _ in stage.outputs) for stage in stages}
    ready, order = sorted((last[stage], stage) for stage in stages if not waits[stage]), []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for reader in readers[order[-1]]:
            waits[reader] -= 1
            if not waits[reader]:
                heapq.heappush(ready, (last[reader], reader))
    return order
