"""A Python loop that takes the rows one by one, and adds up a term for each.

These rules show that no term reads two rows. That all rows are treated alike is left to real data.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from leanstep.analysis.row_rules import Use
from leanstep.analysis.tags import NOTHING, ROWS, Mixed, Picked, Rows, Tag, Total
from leanstep.analysis.total_rules import TotalRules

_DOUBT = "a Python loop adds up the rows one by one"


class LoopRules:
    def __init__(self, rows: int, totals: TotalRules) -> None:
        self._rows, self._totals = rows, totals
        self._seen: set[int] = set()

    @property
    def has_loop(self) -> bool:
        return len(self._seen) == self._rows

    def picked(self, named: dict[str, Any], source: Tag | None, tag: Tag | None, place: int) -> Tag | None:
        """`tag`, with the row's number if `select` or `unbind` has picked one as its result at `place`."""
        if not isinstance(source, Rows) or not isinstance(tag, Mixed) or source.positions:
            return tag
        if named["self"].size(source.axis) != self._rows:
            return tag
        row = named.get("index", place) % self._rows
        return Picked(tag.reason, agrees=tag.agrees, rows=frozenset({row}))

    def apply(self, use: Use, tags: dict[Tensor, Tag], worst: Mixed) -> Tag:
        """For an operator with a mixed input, whose result would have the tag `worst`."""
        if not isinstance(worst, Picked):
            return worst
        picked = [tag for tag in tags.values() if isinstance(tag, Picked)]
        others = [tag for tag in tags.values() if not isinstance(tag, Picked)]
        rows, unknown = frozenset().union(*(tag.rows for tag in picked)), Mixed(worst.reason, False)
        adds = use.name in ("add", "sub") and len({tag.is_divided for tag in picked}) == 1
        self._seen |= rows
        total = Total(ROWS if worst.is_divided else NOTHING, doubt=_DOUBT)
        if others:  # the last row may have a second term
            return total if adds and others == [total] else unknown
        if adds:
            return total if len(rows) == self._rows else replace(worst, rows=rows)
        factor = use.named.get("other")
        if use.name in ("mul", "div") and self._totals.varies(factor):
            shrinks = (use.name == "div") == self._totals.is_row_multiple(abs(factor))  # type: ignore[arg-type]
            return replace(worst, is_divided=True) if shrinks and not worst.is_divided else unknown
        is_scaled = use.name == "mul" and use.named["self"] is not factor
        is_linear = len(picked) == 1 and (is_scaled or use.op.is_view)
        return worst if is_linear or (len(rows) == 1 and not any(t.is_divided for t in picked)) else unknown
