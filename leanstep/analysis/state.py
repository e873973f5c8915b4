"""Whether micro-batches leave Python's state as one pass over the whole batch would.

A pass may fill a cache. It may not keep anything that comes from the rows, and a second pass must find
nothing left to change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Size, Tensor

from leanstep.analysis.row_trace import RowTrace
from leanstep.analysis.tags import Total
from leanstep.core import trees
from leanstep.runtime.python_state import Change, PythonState
from leanstep.runtime.reach import Reach


@dataclass(frozen=True)
class StateChanges:
    obstacle: str = ""
    rebinds: frozenset[str] = frozenset()  # set on each pass, to a tensor that is made the same way
    logs: str = ""  # a list or a loss that each pass leaves behind, and that no pass reads


class StateWatch:
    """Made before a pass, and asked after it."""

    def __init__(self, find: Callable[[], Reach]) -> None:
        self._find = find
        self._state = PythonState(find(), trial=True)
        self._logs = ""

    def _changes(self) -> list[Change]:
        changes, reach = self._state.changes(), self._state.reach
        logs = [change for change in changes if reach.is_log(change.home)]
        self._logs = self._logs or next((change.name for change in logs), "")
        return [change for change in changes if not reach.is_log(change.home)]

    def judge(self, first: RowTrace, again: Callable[[], RowTrace]) -> StateChanges:
        """`first` followed the pass that has run. `again` runs another, if there is a need."""
        if not (changes := self._changes()):
            return StateChanges(logs=self._logs)
        for change in changes:
            if _is_total(change.after, first):  # the latest loss, kept to be looked at
                self._logs = self._logs or change.name
            elif _comes_from_rows(change.after, first):
                return StateChanges(f"{change.name} would keep what the last micro-batch gave it")
        self._state = PythonState(self._find(), trial=True)
        second, rebinds = again(), set()
        for change in self._changes():
            if not _is_made_anew(change, second):
                return StateChanges(changes_each_pass(change.name))
            rebinds.add(change.name)
        for tensor, name in self._state.reach.tensors.items():
            if second.has_written(tensor):
                return StateChanges(changes_each_pass(name))
        passes = [[o for o in trace.readings.operations if o.has_rows] for trace in (first, second)]
        if passes[0] != passes[1]:
            return StateChanges(f"{changes[0].name} makes the first pass differ from the next")
        return StateChanges(rebinds=frozenset(rebinds), logs=self._logs)


def changes_each_pass(name: str) -> str:
    return f"{name} changes in each forward pass, so micro-batches would change it several times"


def _is_made_anew(change: Change, trace: RowTrace) -> bool:
    tensors = isinstance(change.before, Tensor) and isinstance(change.after, Tensor)
    return (
        tensors
        and not trace.has_read(change.before)
        and (trace.tag_of(change.after) is None or _is_total(change.after, trace))
    )


def _is_total(value: Any, trace: RowTrace) -> bool:
    return isinstance(trace.tag_of(value), Total) and not value.dim()


def _comes_from_rows(value: Any, trace: RowTrace) -> bool:
    if any(trace.tag_of(tensor) is not None for tensor in trees.tensors_in(value)):
        return True
    leaves = value if isinstance(value, Size) else trees.leaves(value).values()
    numbers = [leaf for leaf in leaves if type(leaf) in (int, float) and leaf]
    return any(number in trace.readings.tags or number % trace.rules.rows == 0 for number in numbers)
