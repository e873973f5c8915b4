"""Logits that are not computed unless something asks for more of them than one number a row."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core import trees
from leanstep.core.faults import PlanViolation
from leanstep.core.frames import Line, caller_line
from leanstep.runtime.normalisers import LABEL_LOSSES, loss_arguments
from leanstep.strategies.recomputation.blocks import without_autocast_cache
from leanstep.strategies.sliced_loss import results
from leanstep.strategies.sliced_loss.kernel import Curve
from leanstep.strategies.sliced_loss.results import Head, Logits

_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
_SWAPS = {"transpose", "permute", "t", "movedim", "swapaxes"}
_CASTS = {"float", "to", "contiguous", "type_as", "clone"}
_PRODUCTS, _QUOTIENTS = {"mul", "__mul__", "__rmul__"}, {"div", "true_divide", "__truediv__"}
_METADATA = {
    "size",
    "dim",
    "numel",
    "__len__",
    "is_floating_point",
    "is_complex",
    "ndimension",
    "element_size",
}
_ATTRIBUTES = {
    "shape",
    "dtype",
    "device",
    "ndim",
    "requires_grad",
    "is_cuda",
    "is_cpu",
    "layout",
    "is_sparse",
}


@dataclass(eq=False)
class HeadCall:
    """What the logits of one call of the head share with all that is made from them."""

    head: Head
    versions: list[tuple[Tensor, int]]  # of what the head reads
    recording: bool = field(default_factory=torch.is_grad_enabled)
    computed_for: str = ""  # the first use that needed the logits themselves
    line: Line = (None, 0)  # of that use
    members: list[Callable[[], "LazyLogits | None"]] = field(default_factory=list)
    _old: dict[Tensor, Tensor] = field(default_factory=dict)  # the weights' values, once they are updated

    def is_held(self) -> bool:
        return not self.computed_for and any(member() is not None for member in self.members)

    def trained(self) -> list[Tensor]:
        """The head's weights that an update would change, unless they have been changed already."""
        own = [(x, version) for x, version in self.versions if x is self.head.weight or x is self.head.bias]
        return [x for x, version in own if x.requires_grad and _torch.version(x) == version]

    def keep(self, old: dict[Tensor, Tensor]) -> None:
        self._old, self.versions = old, [pair for pair in self.versions if pair[0] not in old]

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        """Inside, the head has the weights that it was called with."""
        old, self._old = self._old, {}
        with ExitStack() as undo:
            undo.callback(setattr, self, "_old", old)
            for weight, values in old.items():
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = values.to(weight.device)
            if old:
                undo.enter_context(without_autocast_cache())
            yield

    def check_unchanged(self) -> None:
        if any(_torch.version(tensor) != version for tensor, version in self.versions):
            raise PlanViolation("sliced_loss", "what the head reads is changed in place before the loss")


class _Guard(torch.autograd.Function):
    """Ties the stand-in to the graph: a custom autograd function takes it without asking."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
        return hidden.new_empty((), dtype=dtype).expand(shape)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise PlanViolation("sliced_loss", "a custom autograd function uses the logits")


class LazyLogits(Tensor):
    """Views and slices of the logits are applied to the head's input instead."""

    call: HeadCall
    logits: Logits
    compute: Callable[[], Tensor]
    computed: Tensor | None

    @classmethod
    def make(cls, call: HeadCall, logits: Logits, compute: Callable[[], Tensor]) -> "LazyLogits":
        lazy = _Guard.apply(logits.hidden, call.head.weight, logits.shape, logits.dtype).as_subclass(cls)
        lazy.call, lazy.logits, lazy.compute, lazy.computed = call, logits, compute, None
        call.members.append(ref(lazy))
        return lazy

    def computed_because(self, purpose: str) -> Tensor:
        """All that was made from the logits is computed with them, since they may be changed next."""
        call = self.call
        if not call.computed_for:
            call.check_unchanged()
            call.computed_for, call.line = purpose, caller_line()
            for member in [member for reference in call.members if (member := reference()) is not None]:
                # A metric may ask first, and the loss later.
                with torch.set_grad_enabled(call.recording), call.as_it_was():
                    member.computed = member.compute()
        assert self.computed is not None
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _METADATA or (name == "__get__" and func.__self__.__name__ in _ATTRIBUTES):
            with _torch.plain_tensor_functions():
                return func(*args, **kwargs)
        found = [leaf for leaf in trees.leaves((args, kwargs)).values() if isinstance(leaf, cls)]
        if len(found) == 1 and not found[0].call.computed_for:
            with found[0].call.as_it_was():
                result = _without_logits(found[0], func, name, args, kwargs)
            if result is not None:
                return result
        args, kwargs = trees.map_leaves(
            lambda _, x: x.computed_because(name) if isinstance(x, cls) else x, (args, kwargs)
        )
        return func(*args, **kwargs)


def _without_logits(lazy: LazyLogits, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call's result, or None if it takes the logits themselves."""
    if name in _PRODUCTS and len(args) == 2 and args[1] is lazy:
        args = args[::-1]
    if (args[0] if args else kwargs.get("input")) is not lazy:
        return None
    if torch.is_grad_enabled() != lazy.call.recording and name != "argmax":
        return None
    if func in LABEL_LOSSES:
        lazy.call.check_unchanged()
        return results.label_loss(lazy.logits, func, loss_arguments(args, kwargs))
    if not args or "out" in kwargs:
        return None
    if name in results.PER_ROW:
        lazy.call.check_unchanged()
        return results.per_row(lazy.logits, func, name, args[1:], kwargs)
    if (logits := _followed(lazy.logits, func, name, args[1:], kwargs)) is None:
        return None
    scope, rest = autocast_now(logits.hidden.device.type), args[1:]

    def compute() -> Tensor:
        with scope():
            return func(lazy.computed_because(name), *rest, **kwargs)

    return LazyLogits.make(lazy.call, logits, compute)


def _followed(logits: Logits, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Logits | None:
    hidden, axis, curve = logits.hidden, logits.axis, logits.curve
    last = axis == hidden.dim() - 1
    if name in _CASTS or (name == "log_softmax" and not logits.is_log_probability):
        dim = args[0] if args else kwargs.get("dim")
        if name == "log_softmax" and (not isinstance(dim, int) or dim % hidden.dim() != axis):
            return None
        outline = func(logits.one_element(), *args, **kwargs)
        widths = logits.dtype.itemsize, outline.element_size(), logits.head.slices.wide.itemsize
        if (
            not outline.is_floating_point()
            or outline.device != hidden.device
            or list(widths) != sorted(widths)
        ):
            return None
        logged = logits.is_log_probability or name == "log_softmax"
        return replace(logits, dtype=outline.dtype, is_log_probability=logged)
    if name in _RESHAPES:
        outline = func(logits.one_element().expand(logits.shape), *args, **kwargs)
        if not last or outline.shape[-1:] != logits.shape[-1:] or outline.dtype != logits.dtype:
            return None
        return replace(
            logits, hidden=hidden.reshape(*outline.shape[:-1], hidden.size(-1)), axis=outline.dim() - 1
        )
    if name in _SWAPS:
        marker = hidden.new_empty([2 if index == axis else 1 for index in range(hidden.dim())])
        axis = func(marker, *args, **kwargs).shape.index(2)
        return replace(logits, hidden=func(hidden, *args, **kwargs), axis=axis)
    if name == "__getitem__" and last and _spares_last_axis(args[0], hidden.dim()):
        hidden = hidden[args[0]]
        return replace(logits, hidden=hidden, axis=hidden.dim() - 1)
    if logits.is_log_probability or kwargs:
        return None
    if name == "tanh" and curve.cap is None:
        return replace(logits, curve=Curve(curve.scale, 1.0))
    if name in _PRODUCTS | _QUOTIENTS and type(args[0]) in (int, float) and 0 < args[0] < math.inf:
        return replace(logits, curve=curve.times(args[0] if name in _PRODUCTS else 1 / args[0]))
    return None


def autocast_now(kind: str) -> Callable[[], torch.autocast]:
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return lambda: torch.autocast(kind, dtype, enabled)


def _spares_last_axis(index: Any, dimensions: int) -> bool:
    items = list(index) if isinstance(index, tuple) else [index]
    if any(item is None or isinstance(item, bool | list) for item in items):
        return False
    reach = sum(i.dim() if isinstance(i, Tensor) and i.dtype == torch.bool else 1 for i in items)
    if reach < dimensions and not any(item is Ellipsis for item in items):
        return True
    return bool(items) and isinstance(items[-1], slice) and items[-1] == slice(None)
