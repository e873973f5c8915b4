"""From one recording in tiles, the memory and the time of tiles of any other size."""

import math
from collections import defaultdict
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from leanstep.core.trace import Note
from leanstep.strategies.tiling.partition import Stage, count_of, rows_per_tile
from leanstep.tracing.estimate import Estimate
from leanstep.tracing.lifetimes import Array, Lifetimes
from leanstep.tracing.timing import last_step

_PASSES_OVER_A_SUM = 5  # a partial result is cleared, written and read, and the total is read and written


class _Loop(NamedTuple):
    start: int
    middle: int  # where a redone tile's gradient begins
    end: int
    tiles: int
    tensors: Array  # that grow with the tile
    traffic: int  # bytes that each tile moves, whatever its size


_read: WeakKeyDictionary[Lifetimes, list[tuple[Stage, list[_Loop]]]] = WeakKeyDictionary()


def resize_tiles(estimate: Estimate, tile: int, large: int) -> None:
    recorded, scale = estimate.recorded, estimate.scale
    if recorded not in _read:
        _read[recorded] = _regions(recorded)
    for stage, loops in _read[recorded]:
        count = count_of(stage, tile / scale) if stage.largest * scale > large else 1
        rows = rows_per_tile(stage.rows, count)
        for loop in loops:
            estimate.sizes[loop.tensors] = recorded.sizes[loop.tensors] * scale * rows / stage.rows_per_tile
            tiles = math.ceil(stage.rows / rows)
            more = (tiles - loop.tiles * scale) * loop.traffic / estimate.hardware.memory_bandwidth
            estimate.stretch(loop.start, loop.end, host=tiles / loop.tiles, more_work=more)
        if count <= 1 and len(loops) > 1:
            _run_plainly(estimate, loops[0], loops[1], loops[-1])


def _run_plainly(estimate: Estimate, forward: _Loop, backward: _Loop, last: _Loop) -> None:
    """A small region is not redone, and what it saves waits for backward."""
    recorded, tensors = estimate.recorded, backward.tensors
    saved = tensors[(recorded.born[tensors] < backward.middle) & (recorded.freed[tensors] > backward.middle)]
    if len(forward.tensors):
        estimate.keep(forward.tensors[-1], estimate.sizes[saved].sum(), last.start)
    estimate.stretch(backward.start, backward.middle, host=0, work=0)


def _regions(recorded: Lifetimes) -> list[tuple[Stage, list[_Loop]]]:
    events = recorded.trace.events[last_step(recorded.trace.events) :]
    found: dict[Any, list[_Loop]] = defaultdict(list)
    start = middle = 0
    for position, event in enumerate(events):
        if type(event) is not Note:
            continue
        if event.kind == "tiles":
            (region, tiles, whole, summed), start, middle = event.value, position, position
        elif event.kind == "tile redone":
            middle = position
        elif event.kind == "end tiles":
            fixed = {shape for layout in (*whole, *summed) for shape in (layout.shape, layout.shape[::-1])}
            inside = np.flatnonzero((recorded.born > start) & (recorded.born < position))
            inside = inside[recorded.freed[inside] < recorded.end]
            tensors = np.array([i for i in inside if recorded.allocations[i].shape not in fixed], dtype=int)
            traffic = sum(x.bytes for x in whole) + _PASSES_OVER_A_SUM * sum(x.bytes for x in summed)
            found[region].append(_Loop(start, middle, position, len(tiles), tensors, traffic))
    return [(region.program.stage, loops) for region, loops in found.items()]
