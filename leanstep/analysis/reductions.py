"""Guess what a loss divides by from its calls alone, where no batch axis can be followed."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from leanstep.analysis.row_trace import EXPORTS
from leanstep.core.frames import where
from leanstep.core.trees import flat_tensors
from leanstep.runtime.normalisers import SUMS, Count, NormaliserCapture, Site
from leanstep.runtime.splitting import Divisor

_FLOORS = ("clamp", "clamp_", "clamp_min", "clamp_min_", "clip")
_OFFSETS = ("add", "add_", "__add__", "__radd__", "__iadd__")
_DIVISIONS = ("div", "div_", "__truediv__", "__itruediv__")


class Reductions(NormaliserCapture):
    def __init__(self) -> None:
        super().__init__(None)
        self.objection = ""
        self._means: list[Count] = []
        self._tallies: list[Count] = []  # sums without a gradient
        self._denominators: list[Count] = []  # those of them that meet a tensor with one
        self._counts = WeakIdKeyDictionary()
        self._has_exported = False

    def divisors(self) -> tuple[Divisor, ...]:
        return tuple(dict.fromkeys(self._means + self._denominators or self._tallies[-1:])) or ("nothing",)

    def keep(self, site: Site, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        if func in SUMS and not result.requires_grad:
            self._tallies.append(Count(site))
            self._counts[result] = Count(site)
        elif func not in SUMS and result.requires_grad and kwargs.get("reduction") != "sum":
            self._means.append(Count(site))

    def _watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        counts = [self._counts[tensor] for tensor in flat_tensors(*args) if tensor in self._counts]
        result, name = super()._watch(func, args, kwargs), getattr(func, "__name__", "")
        self._has_exported |= func in EXPORTS
        if not isinstance(result, Tensor):
            return result
        second = args[1] if len(args) > 1 else (kwargs or {}).get("min")
        number = second if isinstance(second, int | float) else None
        if result.requires_grad:
            self._denominators += counts
            if self._has_exported and name in _DIVISIONS and number is not None and not result.dim():
                self.objection = f"the loss may divide by a count that is taken in Python {where()}"
        elif counts and not result.dim() and func not in SUMS:
            self._counts[result] = _shifted(counts[0], name, number)
        return result


def _shifted(count: Count, name: str, number: float | None) -> Count:
    if number is not None and name in _FLOORS:
        return replace(count, floor=number - count.offset)
    return replace(count, offset=count.offset + number) if number is not None and name in _OFFSETS else count
