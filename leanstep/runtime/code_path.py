"""The calls into torch that a pass makes, in a form that changes when the proof of a split might.

A call is known by its line, by the calls that made its tensors, and by its other arguments. Sizes and
the values of weights are left out, so that a longer sequence or a schedule is no new path.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core import trees
from leanstep.core.faults import PlanViolation
from leanstep.core.frames import Line, caller_line, where
from leanstep.core.resources import Resource
from leanstep.runtime.bytecode import is_users_code


def _functions(names: str) -> frozenset[Any]:
    found: Any = (
        getattr(home, name, None) for name in names.split() for home in (torch, Tensor, torch.nn.functional)
    )
    return frozenset(f if callable(f) else f.__get__ for f in found if callable(f) or hasattr(f, "__get__"))


SIZES = _functions("size shape numel nelement __len__")
NODES = _functions("grad_fn")
_FACTS = _functions(
    "dim ndim ndimension dtype device layout stride is_cuda is_cpu is_meta is_sparse is_nested is_contiguous "
    "is_floating_point is_complex requires_grad is_leaf element_size _version __hash__ is_inference "
    "untyped_storage data_ptr storage_offset nbytes"
)
LOOKS = SIZES | NODES | _FACTS
_SHIFTS = _functions("add add_ __add__ __radd__ __iadd__ clamp clamp_ clamp_min clamp_min_ clip")
# Their whole numbers are values or sizes. Anywhere else a small one may be an axis.
_ARITHMETIC = _SHIFTS | _functions(
    "sub sub_ __sub__ __rsub__ __isub__ mul mul_ __mul__ __rmul__ __imul__ div div_ __truediv__ __rtruediv__ "
    "__rdiv__ __itruediv__ pow __pow__ __rpow__ lt le gt ge eq ne __lt__ __le__ __gt__ __ge__ __eq__ __ne__ "
    "where masked_fill masked_fill_ fill_ full_like tensor as_tensor new_tensor"
)
_SIZED = _functions(
    "view reshape expand repeat zeros ones empty full rand randn randint arange new_zeros new_ones new_empty "
    "new_full pad interpolate"
)
_LARGEST_AXIS, _LONGEST_TUPLE = 4, 8


class KnownPaths:
    """The calls that one proof of a split covers."""

    def __init__(self) -> None:
        self.calls: set[Any] = set()
        self.sites: dict[Any, int] = {}


class CodePath:
    """Follows one pass. Unless it `learns`, it stops the pass before a call that is not known."""

    def __init__(self, known: KnownPaths, batch: Any, rows: int, *, learns: bool, probed: bool) -> None:
        """If the split was only `probed`, the evidence is about weights of the size that they had then."""
        self._known, self._rows, self._learns, self._probed = known, rows, learns, probed
        self._makers: dict[int, tuple[Any, int]] = {}
        self.violation: PlanViolation | None = None
        self.is_settled = False  # nothing within reach has changed since a pass that was followed
        self.numbers: list[tuple[Line, float]] = []  # that a tensor with a gradient met
        for index, tensor in enumerate(trees.tensors_in(batch)):
            self._made(tensor, -1 - index)

    def run(self, call: Callable[[], Any], func: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
        if func in LOOKS:
            # The user's code may branch on a size, or hook a node.
            if (func in SIZES or func in NODES) and is_users_code((line := caller_line())[0]):
                self.require((func, id(line[0]), line[1]), line)
            return call()
        line, sites = caller_line(), self._known.sites
        first = args[0] if args and isinstance(args[0], Tensor) else None
        values = (*args, *kwargs.values()) if kwargs else args
        with _torch.no_function_modes():  # a look at a stand-in must not make it compute its values
            outlines = [self._outline(value, func, first) for value in values]
        # Two calls on one line may differ only in an axis. Makers, which are numbers, are left out.
        settings = [o if type(o) is str else _texts(o) for o in outlines if type(o) in (str, tuple)]
        site = sites.setdefault((func, id(line[0]), line[1], *settings), len(sites))
        self.require((site, *(kwargs or ()), *outlines), line)
        result = call()
        if isinstance(result, Tensor):
            self._made(result, site)
            if func in _ARITHMETIC and result.requires_grad:
                self.numbers += [(line, value) for value in values if isinstance(value, float)]
        elif isinstance(result, tuple | list):
            for tensor in trees.flat_tensors(result):
                self._made(tensor, site)
        elif result is None and first is not None:  # an assignment to part of it
            self._made(first, site)
        return result

    def run_block(self, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """To the rest of the pass a block is one call, whether or not the calls inside it are followed."""

        def inside() -> Any:
            makers, self._makers = self._makers, dict(self._makers)
            try:
                return call()
            finally:
                self._makers = makers

        return self.run(inside, "a block", args, kwargs)

    def end(self, loss: Tensor) -> None:
        if self.violation is not None:  # the user's code has caught it
            raise self.violation
        self.require(("the loss", self._outline(loss, None, None)), (None, 0))

    def require(self, call: Any, line: Line) -> None:
        if call not in self._known.calls:
            if not self._learns:
                reason = f"the step does something {where(line)} that has not been traced"
                self.violation = PlanViolation(Resource.BATCH, reason)
                raise PlanViolation(Resource.BATCH, reason)
            self._known.calls.add(call)

    def _made(self, tensor: Tensor, site: int) -> None:
        self._makers[id(tensor)] = weakref.ref(tensor), site

    def _maker(self, tensor: Tensor) -> int | None:
        found = self._makers.get(id(tensor))
        return found[1] if found is not None and found[0]() is tensor else None

    def _outline(self, value: Any, func: Any, first: Tensor | None) -> Any:
        if value is None or type(value) in (bool, str):
            return str(value)
        if isinstance(value, Tensor):
            maker = self._maker(value)
            is_weight = self._probed and (maker is None or maker < 0) and not value.dim()
            if is_weight and value.is_floating_point() and not value.requires_grad:
                return maker, _magnitude(value.item())
            return maker
        if isinstance(value, int | float):
            return self._number(value, func, first)
        if isinstance(value, tuple | list):
            return self._several(value, func, first)
        if isinstance(value, slice):
            return self._several((value,), func, first)
        return value if isinstance(value, torch.dtype | str) else type(value)

    def _several(self, values: Any, func: Any, first: Tensor | None) -> Any:
        if len(values) > _LONGEST_TUPLE or func in _ARITHMETIC or (values and isinstance(values[0], Tensor)):
            return frozenset(map(self._maker, trees.flat_tensors(values)))
        sizes = () if first is None or first.is_nested else first.shape
        return tuple(
            _part(value, sizes[axis] if axis < len(sizes) else 0)
            if isinstance(value, slice)
            else self._outline(value, func, first)
            for axis, value in enumerate(values)
        )

    def _number(self, number: float, func: Any, first: Tensor | None) -> Any:
        if isinstance(number, int) and func not in _ARITHMETIC:
            is_axis = func not in _SIZED and abs(number) <= _LARGEST_AXIS
            return f"{number}" if is_axis or number == -1 else "size"
        if number == 0 or not math.isfinite(number):
            return f"{float(number)}"
        if first is not None and not first.dim():
            if func in _SHIFTS and not first.requires_grad and self._maker(first) is not None:
                return f"{number}"  # it may be a count's floor or offset
            if number == self._rows and isinstance(number, int):
                return "rows"
        if self._probed and isinstance(number, float):
            return _magnitude(number)
        return "1" if number == 1 and isinstance(number, float) else "number"


def _texts(outline: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple([part for part in outline if type(part) is str])


def _magnitude(number: float) -> str:
    return f"2**{math.frexp(number)[1]}" if number else "0"


def _part(part: slice, size: int) -> tuple[bool, bool, bool]:
    """Whether a slice leaves out the start, the end, and anything in between."""
    start, stop, step = (v if isinstance(v, int) else None for v in (part.start, part.stop, part.step))
    return bool(start), stop is not None and stop < size, step not in (None, 1)
