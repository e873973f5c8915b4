"""Logits that are not computed unless something other than cross-entropy asks for them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep import _torch
from leanstep.core import trees
from leanstep.core.faults import PlanViolation
from leanstep.runtime.normalisers import LABEL_LOSSES, label_count, loss_arguments
from leanstep.strategies.sliced_loss.kernel import RowLosses, Tiling

_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
_SWAPS = {"transpose", "permute", "t", "movedim", "swapaxes"}
_CASTS = {"float", "to", "contiguous", "type_as", "clone"}
_METADATA = {"size", "dim", "numel", "__len__", "is_floating_point", "ndimension", "element_size"}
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
_WORTH_SKIPPING = 0.9  # below this share of labelled rows, gathering them pays


@dataclass
class Head:
    weight: Tensor
    bias: Tensor | None
    tiling: Tiling
    recording: bool = field(default_factory=torch.is_grad_enabled)
    computed_for: str = ""  # the first use that needed the logits themselves
    versions: list[tuple[Tensor, int]] = field(default_factory=list)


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

    head: Head
    hidden: Tensor  # shaped like the logits, with features in place of classes
    axis: int  # of the classes
    is_log_probability: bool
    compute: Callable[[], Tensor]
    computed: Tensor | None

    @classmethod
    def make(
        cls,
        head: Head,
        hidden: Tensor,
        axis: int,
        dtype: torch.dtype,
        compute: Callable[[], Tensor],
        logged: bool = False,
    ) -> "LazyLogits":
        shape = [len(head.weight) if index == axis else size for index, size in enumerate(hidden.shape)]
        lazy = _Guard.apply(hidden, head.weight, shape, dtype).as_subclass(cls)
        lazy.head, lazy.hidden, lazy.axis, lazy.is_log_probability = head, hidden, axis, logged
        lazy.compute, lazy.computed = compute, None
        return lazy

    def computed_because(self, purpose: str) -> Tensor:
        if self.computed is None:
            self.head.computed_for = self.head.computed_for or purpose
            _check_unchanged(self.head)
            with torch.enable_grad():  # a metric may ask first, and the loss later
                self.computed = self.compute()
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _METADATA or (name == "__get__" and func.__self__.__name__ in _ATTRIBUTES):
            with _torch.plain_tensor_functions():
                return func(*args, **kwargs)
        lazy = args[0] if args else kwargs.get("input")
        alone = sum(isinstance(leaf, cls) for leaf in trees.leaves((args, kwargs)).values()) == 1
        if (
            isinstance(lazy, cls)
            and alone
            and not lazy.head.computed_for
            and torch.is_grad_enabled() == lazy.head.recording
        ):
            if func in LABEL_LOSSES:
                result = _loss(lazy, func, loss_arguments(args, kwargs))
            else:
                result = _follow(lazy, func, name, args[1:], kwargs) if args else None
            if result is not None:
                return result
        args, kwargs = trees.map_leaves(
            lambda _, x: x.computed_because(name) if isinstance(x, cls) else x, (args, kwargs)
        )
        return func(*args, **kwargs)


def _check_unchanged(head: Head) -> None:
    if any(_torch.version(tensor) != version for tensor, version in head.versions):
        raise PlanViolation("sliced_loss", "the head's input is changed in place before the loss")


def _follow(lazy: LazyLogits, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> LazyLogits | None:
    hidden, axis, dtype, logged = lazy.hidden, lazy.axis, lazy.dtype, lazy.is_log_probability
    last, classes = axis == hidden.dim() - 1, len(lazy.head.weight)
    if name in _RESHAPES | _SWAPS | _CASTS:
        with _torch.plain_tensor_functions():
            # One element with no strides: the operator's checks run, and nothing is allocated.
            tiny = hidden.new_empty([1] * hidden.dim(), dtype=dtype, requires_grad=False)
            outline = func(tiny if name in _CASTS else tiny.expand(lazy.shape), *args, **kwargs)
    if name in _CASTS:
        narrower = not outline.is_floating_point() or outline.element_size() < dtype.itemsize
        if (
            narrower
            or outline.device != hidden.device
            or outline.element_size() > lazy.head.tiling.wide.itemsize
        ):
            return None
        dtype = outline.dtype
    elif name in _RESHAPES:
        if not last or not outline.dim() or outline.size(-1) != classes or outline.dtype != dtype:
            return None
        hidden = hidden.reshape(*outline.shape[:-1], hidden.size(-1))
        axis = hidden.dim() - 1
    elif name in _SWAPS:
        marker = hidden.new_empty([2 if index == axis else 1 for index in range(hidden.dim())])
        hidden, axis = func(hidden, *args, **kwargs), func(marker, *args, **kwargs).shape.index(2)
    elif name == "__getitem__" and last and _spares_last_axis(args[0], hidden.dim()):
        hidden = hidden[args[0]]
        axis = hidden.dim() - 1
    elif name == "log_softmax" and not logged:
        dim = args[0] if args else kwargs.get("dim")
        if dim is None or dim % hidden.dim() != axis or len(args) > 1 or kwargs.get("dtype") is not None:
            return None
        logged = True
    else:
        return None
    scope = autocast_now(hidden.device.type)

    def compute() -> Tensor:
        with scope():
            return func(lazy.computed_because(name), *args, **kwargs)

    return LazyLogits.make(lazy.head, hidden, axis, dtype, compute, logged)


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


def _loss(lazy: LazyLogits, func: Any, named: dict[str, Any]) -> Tensor | None:
    head, target, class_weights = lazy.head, named["target"], named["weight"]
    if (
        target.dtype != torch.long
        or lazy.axis != 1
        or target.shape != lazy.shape[:1] + lazy.shape[2:]
        or (func is F.nll_loss and not lazy.is_log_probability)
        or named["reduction"] not in ("mean", "sum", "none")
        or named.get("size_average") is not None
        or named.get("reduce") is not None
        or (class_weights is not None and class_weights.requires_grad)
    ):
        return None
    _check_unchanged(head)
    wide, classes = head.tiling.wide, len(head.weight)
    kind = target.device.type
    result_dtype = wide if torch.is_autocast_enabled(kind) else lazy.dtype
    hidden, labels = lazy.hidden.movedim(1, -1).flatten(0, -2), target.reshape(-1)
    counted = labels != named["ignore_index"]
    rows = counted.nonzero().squeeze(1)
    skips = 0 < len(rows) < _WORTH_SKIPPING * len(labels)
    if skips:
        hidden, labels, counted = hidden.index_select(0, rows), labels[rows], counted[rows]
    labels = labels * counted
    smoothing = named["label_smoothing"]
    with torch.autocast(kind, enabled=False):
        weights = hidden.new_ones(classes, dtype=wide) if class_weights is None else class_weights.to(wide)
        hit = weights.index_select(0, labels) * (
            1 - smoothing
        )  # raises on a label out of range, as torch does
        spread = weights * (smoothing / classes) if smoothing else None
        losses = RowLosses.apply(hidden, head.weight, head.bias, labels, hit, spread, head.tiling)
        losses = torch.where(counted, losses, 0)
        if named["reduction"] == "none":
            losses = losses.new_zeros(target.numel()).index_copy(0, rows, losses) if skips else losses
            return losses.view(target.shape).to(result_dtype)
        total = losses.sum()
        if named["reduction"] == "mean":
            total = total / label_count(target, class_weights, named["ignore_index"])
        return total.to(result_dtype)
