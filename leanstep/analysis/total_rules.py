"""Which operators keep a sum over rows a sum over rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from leanstep.analysis.tags import NOTHING, ROWS, Mixed, Tag, Total
from leanstep.runtime.normalisers import Count, Site

_KEEP_COUNT = {
    "_to_copy",
    "clone",
    "detach",
    "alias",
    "view",
    "_unsafe_view",
    "squeeze",
    "unsqueeze",
    "lift_fresh",
}
_LINEAR = {"neg", "sum", "mean", "select", "slice", "expand", "t", "transpose", "permute", "unbind", "split"}
_FLOORS = {"clamp": "min", "clamp_min": "min", "maximum": "other", "max": "other"}
_TINY = 1e-4  # a constant this small only guards against dividing by zero


class TotalRules:
    def __init__(self, rows: int, tag_of: Callable[[Any], Tag | None]) -> None:
        self._rows, self._tag_of = rows, tag_of
        self.saw_size = False
        self.numbers: dict[float, Total] = {}  # counts that left the trace through .item()

    def apply(self, name: str, named: dict[str, Any], inputs: list[Tensor], site: Site | None) -> Tag | None:
        """The tag of the result, or None if it is not linear. `site` is given for a sum to a scalar."""
        left, right = named.get("self"), named.get("other")
        first, second = self.tag(left), self.tag(right)
        if name == "copy":
            return self.tag(named["src"])
        if first is not None and second is None:
            if name in _KEEP_COUNT:
                return first
            if site is not None and first.divisors == NOTHING and not first.constant:
                return replace(first, count=Count(site), scaled=False)
            if name in _LINEAR:
                return replace(first, count=None)
            if name in _FLOORS and first.count and not first.scaled and named.get("max") is None:
                floor = _number(named.get(_FLOORS[name]))
                if floor is not None and not first.count.offset:
                    return replace(first, count=replace(first.count, floor=floor), divisors=frozenset())
        if name in ("add", "sub", "rsub"):
            if first and second:
                return _joined([first, second])
            return self._shifted(first or second, right if first else left, name)
        if name in ("stack", "cat"):
            totals = [tag for tensor in inputs if (tag := self.tag(tensor))]
            return _joined(totals, constant=len(totals) < len(inputs))
        if name == "mul" and not (first and second):
            return self._scaled(first or second, right if first else left, dividing=False)
        if name == "div" and first and not named.get("rounding_mode"):
            if second is None:
                return self._scaled(first, right, dividing=True)
            if not _needs_grad(right):
                return divided(first, second)
        return None

    def tag(self, value: Any) -> Total | None:
        tag = self.returned(value) if isinstance(value, int | float) else self._tag_of(value)
        return tag if isinstance(tag, Total) else None

    def returned(self, number: float) -> Total | None:
        """The count that this number is, back from Python with at most an offset."""
        for marked, total in self.numbers.items():
            if number == marked:
                return total
            if 0 < number - marked <= 1 and total.count and not (total.scaled or total.count.offset):
                return replace(total, count=replace(total.count, offset=float(f"{number - marked:.4g}")))
        return None

    def _shifted(self, total: Total | None, other: Any, name: str) -> Tag:
        assert total is not None
        number, count = _number(other), total.count
        if number == 0:
            return total
        if number is None or name != "add" or count is None or (total.scaled and abs(number) > _TINY):
            return replace(total, count=None, constant=True)
        return replace(
            total,
            count=count if total.scaled else replace(count, offset=count.offset + number),
            constant=True,
        )

    def _scaled(self, total: Total | None, factor: Any, *, dividing: bool) -> Tag:
        assert total is not None
        number = abs(_number(factor) or 0)
        if self.varies(number):
            self.saw_size = True
            shrinks = dividing == self.is_row_multiple(number)
            if total.ragged or total.constant or total.divisors != (NOTHING if shrinks else ROWS):
                return Mixed("the loss is scaled by a size that may depend on the batch")
            return Total(ROWS if shrinks else NOTHING, doubt=total.doubt)
        return replace(total, scaled=True, count=None if _needs_grad(factor) else total.count)

    def varies(self, factor: Any) -> bool:
        """Whether it is a Python number that grows or shrinks with the batch."""
        if not isinstance(factor, int | float) or not factor:
            return False
        return self.is_row_multiple(abs(factor)) or self.is_row_multiple(1 / abs(factor))

    def is_row_multiple(self, number: float) -> bool:
        times = number / self._rows
        return 0.5 < times < 1e9 and abs(times - round(times)) < 1e-6


def divided(total: Total, by: Total) -> Total | None:
    """A sum over a count, or a mean over a mean."""
    if by.count is None or total.constant or total.divisors != (by.divisors or NOTHING):
        return None
    return Total(frozenset({by.count}), doubt=total.doubt or by.doubt)


def _joined(totals: list[Total], constant: bool = False) -> Tag:
    if not all(total.divisors for total in totals):
        return Mixed("a clamped count is added to the loss")
    return Total(
        frozenset().union(*(total.divisors for total in totals)),
        constant=constant or any(total.constant for total in totals),
        ragged=any(total.ragged for total in totals),
        doubt=next((total.doubt for total in totals if total.doubt), ""),
    )


def _needs_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad:
        value = value.item()
    return float(value) if isinstance(value, int | float) else None
