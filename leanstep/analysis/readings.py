"""Values of the batch that Python reads during a trace, and the operators that may depend on them.

Python's arithmetic cannot be followed. So the step is traced again with other values, and the two lists of
operators are compared: a value that changes none of them is only logged or asserted.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import torch

from leanstep import _torch
from leanstep.analysis.tags import Mixed, Tag, Total
from leanstep.analysis.total_rules import TotalRules
from leanstep.core.frames import Line, caller_line, where
from leanstep.runtime.normalisers import Count

LOW, HIGH = 0, 1  # the two ways to alter a number. A condition has only the first
_MARKED_COUNT = 1009  # times the rows: what a count reads as in Python, to know it when it comes back
_EXTREMES = {LOW: 1e-7, HIGH: 1e7}
_FILLS = {"full", "scalar_tensor", "fill", "masked_fill", "where", "rsub"}


@dataclass(frozen=True)
class Reading:
    time: int
    line: Line
    tag: Tag
    value: Any


@dataclass(frozen=True)
class Operation:
    name: str
    line: Line
    arguments: tuple[Any, ...]  # with None for each tensor
    is_arithmetic: bool  # its numbers are values, and not sizes or axes
    has_rows: bool


class Readings:
    def __init__(self, rows: int, totals: TotalRules, altered: Collection[tuple[Line, int]]) -> None:
        self._rows, self._totals, self._altered = rows, totals, dict(altered)
        self.operations: list[Operation] = []
        self.found: list[Reading] = []
        self.tags: dict[float, Tag] = {}  # of the numbers that Python was given
        self.reads_each_row = False  # a number from each, which Python may add up
        self._doubts: list[tuple[int, str]] = []

    @property
    def now(self) -> int:
        return len(self.operations)

    def note(self, op: Any, name: str, arguments: tuple[Any, ...], has_rows: bool) -> None:
        is_arithmetic = _torch.has_tag(op, "pointwise") or name in _FILLS
        self.operations.append(Operation(name, caller_line(), _plain(arguments), is_arithmetic, has_rows))

    def note_values(self, values: list[Any]) -> None:
        """The latest operator made a tensor of these Python numbers."""
        self.operations[-1] = replace(self.operations[-1], arguments=tuple(values), is_arithmetic=True)

    def doubt(self, reason: str) -> None:
        self._doubts.append((self.now, reason))

    def read(self, value: Any, tag: Tag | None) -> Any:
        """Return what Python gets to see."""
        code, _ = line = caller_line()
        if tag is None:
            return value
        way = self._altered.get(line)
        if isinstance(value, bool):
            # transformers asks whether anything is padded, and computes the same either way.
            if code is None or "transformers" in PurePath(code.co_filename).parts[:-1]:
                return value
            value = value if way is None else not value
        elif isinstance(tag, Total) and tag.count is not None and way is None:
            value = type(value)(self._rows * (_MARKED_COUNT + 4 * len(self.tags)))
            self._totals.numbers[value] = tag
        elif isinstance(tag, Total) and tag.count is not None:
            value = type(value)(1)  # with none at all, the micro-batch is left out
        elif isinstance(value, float):
            # The addition tells one reading from another among the outputs.
            value = value + (len(self.tags) + 1) * 1e-9 if way is None else _EXTREMES[way]
        elif way is not None:
            value = 2 * value + 1 if way == HIGH else value // 2 - (not value)
        if not isinstance(value, bool):
            self.tags[value] = tag
        self.found.append(Reading(self.now, line, tag, value))
        return value

    def close(self, made: int) -> str:
        """Drop what came after the loss was `made`. Returns why only real data can confirm the rest."""
        del self.operations[made:]
        self.found = [reading for reading in self.found if reading.time < made]
        picks = Counter(r.line for r in self.found if isinstance(r.tag, Mixed) and not r.tag.certain)
        for line in (line for line, times in picks.items() if times >= self._rows):
            self._doubts.append((0, f"the rows are read into Python one by one {where(line)}"))
            self.reads_each_row |= any(r.line == line and not isinstance(r.value, bool) for r in self.found)
            self.found = [reading for reading in self.found if reading.line != line]
        return next((reason for time, reason in self._doubts if time < made), "")

    def counts(self) -> frozenset[tuple[Line, Count]]:
        """Each count that comes back from Python as a denominator, and where."""
        divisions = (
            o for o in self.operations if o.name == "div" and isinstance(o.arguments[1], int | float)
        )
        totals = ((o.line, self._totals.returned(o.arguments[1])) for o in divisions)
        return frozenset((line, t.count) for line, t in totals if t and t.count and not t.scaled)

    def matches(self, other: "Readings", *, prefix: bool = False) -> bool:
        """Whether a trace with altered values ran the same operators. With `prefix`, it stopped early."""
        if len(other.operations) != len(self.operations) and not prefix:
            return False
        return all(map(self._matches, self.operations, other.operations))

    def _matches(self, mine: Operation, theirs: Operation) -> bool:
        if mine.name == theirs.name == "div" and isinstance(divisor := mine.arguments[1], int | float):
            total, altered = self._totals.returned(divisor), theirs.arguments[1]
            if (
                total
                and total.count
                and altered is not None
                and abs(total.count.denominator(1) - altered) < 1e-6
            ):
                return True
        return mine == theirs

    def numbers(self) -> dict[Line, set[Any]]:
        """The numbers that each line computes with, but for the size of the batch and its counts."""
        found: dict[Line, set[Any]] = {}
        for operation in (o for o in self.operations if o.is_arithmetic):
            numbers = [n for n in operation.arguments if isinstance(n, int | float)]
            if operation.has_rows and operation.name in (
                "mul",
                "div",
            ):  # which the rules for sums have judged
                numbers = [n for n in numbers if not (self._totals.varies(n) or self._totals.returned(n))]
            found.setdefault(operation.line, set()).update(map(repr, numbers))
        return found


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, torch.Tensor | torch.ScriptObject):
        return None
    return "nan" if value != value else value
