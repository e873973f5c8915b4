"""Give each micro-batch the whole batch's statistics, where those depend on its inputs alone.

`(rewards - rewards.mean()) / rewards.std()` is the usual case. The calls that lead from the inputs to such
a statistic are noted as the first micro-batch makes them, and made again on the whole batch.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from leanstep import _torch
from leanstep.core import trees
from leanstep.core.faults import PlanViolation
from leanstep.core.frames import Line, caller_line, where
from leanstep.core.resources import Resource

Call = tuple[Any, Line]  # a function of torch's, and the line that calls it
Visit = tuple[Call, int]


@dataclass(frozen=True)
class Statistics:
    """What the trace found."""

    visits: frozenset[Visit] = frozenset()  # that give a statistic
    feeding: frozenset[Call] = frozenset()  # that lie between the inputs and those

    def lines(self) -> list[Line]:
        return sorted({line for (_, line), _ in self.visits}, key=where)


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to make a tensor for the whole batch. An input's has no call, and that input for its argument."""

    call: Call | None
    arguments: Any  # with a recipe for each tensor that has rows
    versions: list[tuple[Tensor, int]]  # of the other tensors
    index: int | None = None  # among several results

    def value(self, made: dict["Recipe", Any]) -> Any:
        if self not in made:
            if any(_torch.version(tensor) != version for tensor, version in self.versions):
                raise _violation("what a statistic of the batch reads is changed in place")
            found = _replaced(self.arguments, Recipe, lambda recipe: recipe.value(made))
            if self.call is not None:
                found = self.call[0](*found[0], **found[1])
            made[self] = found if self.index is None else found[self.index]
        return made[self]

    def calls(self) -> set[Call]:
        """Of those before it."""
        seen: set[Recipe] = set()
        waiting = [self]
        while waiting:
            new = set(_found(waiting.pop().arguments, Recipe)) - seen
            seen |= new
            waiting += new
        return {recipe.call for recipe in seen if recipe.call is not None}


class Recipes:
    """Of the tensors in one pass that come from the inputs alone."""

    def __init__(self, inputs: Mapping[Tensor, Tensor]) -> None:
        """`inputs` has the whole batch's tensor for each of the pass's."""
        self._known = WeakIdKeyDictionary()
        self._visits: Counter[Call] = Counter()
        for part, whole in inputs.items():
            self._known[part] = Recipe(None, whole, [(whole, _torch.version(whole))]), _torch.version(part)

    def visit(self, func: Any) -> Visit:
        self._visits[call := (func, caller_line())] += 1
        return call, self._visits[call]

    def of_call(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Recipe | None:
        with _torch.no_function_modes():
            if not any(tensor in self._known for tensor in _found((args, kwargs), Tensor)):
                return None
            arguments = _replaced((args, kwargs), Tensor, self._of_tensor)
            others = list(_found(arguments, Tensor))
            if "out" in kwargs or any(type(t) is not Tensor or t.requires_grad for t in others):
                return None
            recipe = Recipe(call, arguments, [(tensor, _torch.version(tensor)) for tensor in others])
        return recipe if any(_found(arguments, Recipe)) else None

    def _of_tensor(self, tensor: Tensor) -> Recipe | Tensor:
        recipe, version = self._known.get(tensor, (None, None))
        return recipe if recipe and not tensor.requires_grad and _torch.version(tensor) == version else tensor

    def note(self, recipe: Recipe, result: Any) -> None:
        with _torch.no_function_modes():
            for index, item in enumerate(result) if isinstance(result, tuple | list) else [(None, result)]:
                # One that is known already has been changed in place, or returned as it was.
                if isinstance(item, Tensor) and item not in self._known:
                    own = Recipe(recipe.call, recipe.arguments, recipe.versions, index)
                    self._known[item] = own, _torch.version(item)


class WholeBatchValues:
    """The statistics of one batch."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._functions = {func for func, _ in (*statistics.feeding, *(c for c, _ in statistics.visits))}
        self._values: dict[Visit, Any] = {}
        self._recipes, self._given = Recipes({}), 0
        self._hooks: Any = None

    def begin(self, inputs: Mapping[Tensor, Tensor]) -> None:
        self._recipes, self._given = Recipes(inputs), 0

    def enter(self) -> None:
        self._hooks = _torch.saved_tensor_hooks()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func not in self._functions:
            return func(*args, **kwargs)
        call, _ = visit = self._recipes.visit(func)
        if visit in self._statistics.visits:
            return self._value(visit, args, kwargs)
        recipe = self._recipes.of_call(call, args, kwargs) if call in self._statistics.feeding else None
        result = func(*args, **kwargs)
        if recipe is not None:
            self._recipes.note(recipe, result)
        return result

    def _value(self, visit: Visit, args: Any, kwargs: dict[str, Any]) -> Any:
        if _torch.saved_tensor_hooks() != self._hooks:
            raise _violation(f"the statistic {where()} is in a block that may be recomputed without it")
        if visit not in self._values:
            if (recipe := self._recipes.of_call(visit[0], args, kwargs)) is None:
                raise _violation(f"the statistic {where()} no longer depends on the inputs alone")
            self._values[visit] = recipe.value({})
        self._given += 1
        return mapped(Tensor.clone, self._values[visit])

    def end(self) -> None:
        if self._given != len(self._statistics.visits):
            raise _violation("a micro-batch has not taken the statistics that were traced")
        self.begin({})


def mapped(function: Callable[[Tensor], Tensor], result: Any) -> Any:
    return function(result) if isinstance(result, Tensor) else type(result)(list(map(function, result)))


def inputs_of(micro_batch: Any, batch: Any, paths: Mapping[trees.Path, int]) -> dict[Tensor, Tensor]:
    parts, whole = trees.leaves(micro_batch), trees.leaves(batch)
    return {parts[path]: whole[path] for path in paths if isinstance(whole.get(path), Tensor)}


def _replaced(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {key: _replaced(item, kind, function) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, kind, function) for item in value)
    return value


def _found(value: Any, kind: type) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _found(item, kind)


def _violation(reason: str) -> PlanViolation:
    return PlanViolation(Resource.BATCH, reason)
