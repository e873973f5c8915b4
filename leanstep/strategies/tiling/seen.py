"""What one setting of tiling was seen to do, for the report."""

from typing import NamedTuple

from leanstep.core.frames import Line, where
from leanstep.strategies.base import counted
from leanstep.strategies.tiling.graph import Node
from leanstep.strategies.tiling.partition import Stage
from leanstep.units import format_size

_MOST_STAGES = 64


class _Region(NamedTuple):
    largest_bytes: int
    tiles: int
    rows: int


class Seen:
    """Filled in by a trace or by a real step."""

    def __init__(self) -> None:
        self._regions: dict[Line, _Region] = {}
        self._stages: set[Stage] = set()
        self._whole = 0, ""  # the bytes of the largest tensor that a call needed whole, and the call

    def note_region(self, stage: Stage, nodes: list[Node]) -> None:
        if stage not in self._stages and len(self._stages) < _MOST_STAGES:
            self._stages.add(stage)
            made = (nodes[number] for number, _ in stage.parts)
            largest = max(made, key=lambda n: n.layout.bytes * bool(n.operation and not n.operation.is_view))
            tiles = -(-stage.rows // stage.rows_per_tile)
            self._regions.setdefault(largest.line, _Region(largest.layout.bytes, tiles, stage.rows))

    def note_whole(self, name: str, size: int) -> None:
        if size > self._whole[0]:
            self._whole = size, f"{name} {where()}"

    def describe(self) -> str:
        size, call = self._whole
        whole = f" A {format_size(size)} tensor stays whole for {call}." if size else ""
        if not self._regions:
            return f"No part of the step is both large and independent along an axis.{whole}"
        line, most = max(self._regions.items(), key=lambda item: item[1].largest_bytes)
        others = f", and {counted(count, 'other region')}" if (count := len(self._regions) - 1) else ""
        return (
            f"Tiles the {format_size(most.largest_bytes)} tensor made {where(line)}, in "
            f"{counted(most.tiles, 'tile')} of its {most.rows:,} rows{others}.{whole}"
        )
