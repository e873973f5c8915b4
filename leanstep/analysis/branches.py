"""What the values that Python reads may do to a split."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from leanstep.analysis.readings import HIGH, LOW, Reading, Readings
from leanstep.analysis.tags import Mixed, Total
from leanstep.core.frames import Line, where
from leanstep.runtime.splitting import Split

_MOST_LINES = 8  # each costs a trace or two


@dataclass(frozen=True)
class Altered:
    """A trace in which Python read other values."""

    readings: Readings
    raised: bool = False
    split: Split | None = None  # if the batch could be split that way too


def with_branches(
    split: Split, readings: Readings, retrace: Callable[[Collection[tuple[Line, int]]], Altered]
) -> Split | str:
    """Return the split with what each step must check, or why a value that Python reads rules it out."""
    by_line: dict[Line, list[Reading]] = {}
    for reading in readings.found:
        by_line.setdefault(reading.line, []).append(reading)
    branches, untraced = set(), set()
    for index, (line, found) in enumerate(by_line.items()):
        agrees = line[0] is not None and all(isinstance(r.tag, Mixed) and r.tag.agrees for r in found)
        is_condition = isinstance(found[0].value, bool)
        is_count = isinstance(found[0].tag, Total) and found[0].tag.count is not None
        ways = () if index >= _MOST_LINES else (LOW,) if is_condition or is_count else (LOW, HIGH)
        others = [retrace([(line, way)]) for way in ways]
        # An assertion holds for the whole batch, or training ends either way.
        if others and all(readings.matches(other.readings, prefix=other.raised) for other in others):
            continue
        if not agrees:
            shared = next((r.tag.reason for r in found if isinstance(r.tag, Mixed)), "")
            return f"a value of the whole batch steers the step {where(line)}{shared and f' ({shared})'}"
        branches.add(line)
        if is_condition and not (others and _is_covered(others[0], split, by_line)):
            untraced |= {(line, way) for way in (False, True) if way not in [r.value for r in found]}
    return replace(
        split,
        branches=split.branches | branches,
        untraced=split.untraced | untraced,
        reads_values=split.reads_values or bool(by_line),
        read_counts=split.read_counts | readings.counts(),
    )


def _is_covered(other: Altered, split: Split, lines: Collection[Line]) -> bool:
    """Whether the other way of a branch takes the same weights, and raises no question of its own."""
    theirs = other.split
    if theirs is None or any(reading.line not in lines for reading in other.readings.found):
        return False
    same = (theirs.divisors, theirs.has_constant, theirs.outputs) == (
        split.divisors,
        split.has_constant,
        split.outputs,
    )
    return same and (not theirs.doubt or theirs.doubt == split.doubt)
