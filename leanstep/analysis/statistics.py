"""Find the statistics of a batch that depend on its inputs alone, and hide them from the trace."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.analysis.row_trace import RowTrace
from leanstep.analysis.tags import Rows
from leanstep.core.frames import where
from leanstep.core.trees import flat_tensors
from leanstep.runtime.normalisers import DECISIONS
from leanstep.runtime.statistics import Call, Recipe, Recipes, Statistics, Visit, mapped

_NAMES = "mean std var std_mean var_mean sum max min amax amin median quantile norm logsumexp nanmean nansum"
_REDUCTIONS = {getattr(home, name, None) for name in _NAMES.split() for home in (torch, Tensor)}
_LARGE = 997


class StatisticsFinder:
    """Without `hides`, it only tells whether there are any."""

    def __init__(self, trace: RowTrace, inputs: Mapping[Tensor, Tensor], *, hides: bool) -> None:
        self._trace, self._recipes, self._hides = trace, Recipes(inputs), hides
        self._visits: set[Visit] = set()
        self._feeding: set[Call] = set()

    def found(self) -> Statistics:
        return Statistics(frozenset(self._visits), frozenset(self._feeding))

    def enter(self) -> None:
        self._hooks = _torch.saved_tensor_hooks()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        trace = self._trace
        if self._hides and self._visits and func in DECISIONS and trace.tag_of(args[0]) is None:
            trace.readings.doubt(f"Python may decide on a statistic of the batch {where()}")
        call, _ = visit = self._recipes.visit(func)
        recipe = self._recipes.of_call(call, args, kwargs)
        if recipe is None or not self._suits_any_size(recipe, (*args, *kwargs.values())):
            return func(*args, **kwargs)
        drew, trace.draws_random = trace.draws_random, False
        result = func(*args, **kwargs)
        is_random, trace.draws_random = trace.draws_random, trace.draws_random or drew
        tensors = [] if is_random else flat_tensors(result)
        if tensors and all(isinstance(trace.tag_of(tensor), Rows) for tensor in tensors):
            self._recipes.note(recipe, result)
        elif tensors and func in _REDUCTIONS and _torch.saved_tensor_hooks() == self._hooks:
            return result if any(map(trace.rules.axes, tensors)) else self._statistic(visit, recipe, result)
        return result

    def _statistic(self, visit: Visit, recipe: Recipe, result: Any) -> Any:
        self._visits.add(visit)
        self._feeding |= recipe.calls()
        if not self._hides:
            return result
        self._trace.paused = True
        try:
            return mapped(partial(self._unlike_a_size, is_sum="sum" in visit[0][0].__name__), result)
        finally:
            self._trace.paused = False

    def _unlike_a_size(self, value: Tensor, *, is_sum: bool) -> Tensor:
        """The trace would take a multiple of its rows, such as a full mask's sum, for the batch's size."""
        rows = self._trace.rules.rows
        if value.is_floating_point():
            return value * 1.0137 + 0.0731
        if is_sum:
            return torch.full_like(value, _LARGE * rows + rows // 2)
        return value.clone() if value.dtype == torch.bool else torch.where(value == rows, rows // 2, value)

    def _suits_any_size(self, recipe: Recipe, values: Any) -> bool:
        """Whether the call's other arguments would be the same for the whole batch."""
        if any(self._trace.tag_of(tensor) is not None for tensor, _ in recipe.versions):
            return False
        return not any(map(self._varies, values))

    def _varies(self, value: Any) -> bool:
        if isinstance(value, slice):
            return self._varies((value.start, value.stop))
        if isinstance(value, list | tuple):
            return any(map(self._varies, value))
        return isinstance(value, int | float) and self._trace.looks_like_a_size(value)
