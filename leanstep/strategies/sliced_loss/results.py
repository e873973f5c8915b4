"""What can be had from a head without its logits: losses, log-probabilities, normalisers and best classes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep.runtime.normalisers import label_count
from leanstep.strategies.sliced_loss.frozen import FrozenRowLosses, rows_per_tile
from leanstep.strategies.sliced_loss.kernel import Curve, RowLosses, Slices, best_classes

# The arguments after the logits.
PER_ROW = {
    "gather": ("dim", "index"),
    "take_along_dim": ("indices", "dim"),
    "logsumexp": ("dim", "keepdim"),
    "argmax": ("dim", "keepdim"),
}
_WORTH_SKIPPING = 0.9  # below this share of labelled rows, gathering them pays


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    slices: Slices


@dataclass(frozen=True)
class Logits:
    """How a tensor follows from the head's input."""

    head: Head
    hidden: Tensor  # shaped like the logits, with features in place of classes
    axis: int  # of the classes
    dtype: torch.dtype
    curve: Curve = field(default_factory=Curve)
    is_log_probability: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.shape_with(len(self.head.weight))

    def shape_with(self, classes: int) -> torch.Size:
        return torch.Size(classes if dim == self.axis else size for dim, size in enumerate(self.hidden.shape))

    def one_element(self) -> Tensor:
        """To try an operator on: its checks run, it shows its result's type, and nothing is allocated."""
        return self.hidden.new_empty([1] * self.hidden.dim(), dtype=self.dtype)

    def rows(self) -> Tensor:
        return self.hidden.movedim(self.axis, -1).reshape(-1, self.hidden.size(self.axis))

    def losses(
        self, rows: Tensor, labels: Tensor, hit: Tensor | None, spread: Tensor | None = None
    ) -> Tensor:
        head = self.head
        if hit is not None and spread is None and (size := rows_per_tile(rows, *head)):
            return hit * FrozenRowLosses.apply(
                rows, head.weight, head.bias, labels, head.slices, self.curve, size
            )
        return RowLosses.apply(rows, head.weight, head.bias, labels, hit, spread, head.slices, self.curve)


def per_row(logits: Logits, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """One of `PER_ROW` along the classes; None for any other use of it."""
    named = dict(zip(PER_ROW[name], args, strict=False)) | kwargs
    dim, index = named.get("dim"), named.get("index", named.get("indices"))
    if named.keys() - PER_ROW[name] or not isinstance(dim, int) or not logits.hidden.numel():
        return None
    if dim % logits.hidden.dim() != logits.axis or (name == "logsumexp" and logits.is_log_probability):
        return None
    if index is not None and (index.shape != logits.shape_with(1) or index.dtype != torch.long):
        return None
    dtype = logits.dtype if index is not None else func(logits.one_element(), *args, **kwargs).dtype
    head, rows = logits.head, logits.rows()
    with torch.autocast(rows.device.type, enabled=False):
        if index is not None:
            result = _picked(logits, rows, index.reshape(-1))
        elif name == "logsumexp":
            result = logits.losses(rows, rows.new_zeros(len(rows), dtype=torch.long), None)
        else:
            with torch.no_grad():
                result = best_classes(rows, head.weight, head.bias, head.slices, logits.curve)
    result = result.view(logits.shape_with(1)).to(dtype)
    return result if index is not None or named.get("keepdim") else result.squeeze(logits.axis)


def _picked(logits: Logits, rows: Tensor, labels: Tensor) -> Tensor:
    head, slices = logits.head, logits.head.slices
    if logits.is_log_probability:
        ones = rows.new_ones(len(head.weight), dtype=slices.wide)
        return -logits.losses(rows, labels, ones.index_select(0, labels))  # raises on a label out of range
    weights = slices.lookup(head.weight, labels)
    picked = (rows.to(slices.dtype).to(slices.wide) * weights.to(slices.dtype)).sum(1)
    return logits.curve.of(picked if head.bias is None else picked + head.bias[labels])


def label_loss(logits: Logits, func: Any, named: dict[str, Any]) -> Tensor | None:
    """`cross_entropy` or `nll_loss` with class indices; None for any other use of them."""
    head, target, class_weights = logits.head, named["target"], named["weight"]
    if (
        target.dtype != torch.long
        or logits.axis != 1
        or target.shape != logits.shape[:1] + logits.shape[2:]
        or (func is F.nll_loss and not logits.is_log_probability)
        or named["reduction"] not in ("mean", "sum", "none")
        or named.get("size_average") is not None
        or named.get("reduce") is not None
        or (class_weights is not None and class_weights.requires_grad)
    ):
        return None
    wide, classes = head.slices.wide, len(head.weight)
    kind = target.device.type
    result_dtype = wide if torch.is_autocast_enabled(kind) else logits.dtype
    hidden, labels = logits.rows(), target.reshape(-1)
    counted = labels != named["ignore_index"]
    rows = counted.nonzero().squeeze(1) if head.slices.may_wait else labels
    skips = 0 < len(rows) < _WORTH_SKIPPING * len(labels)
    if skips:
        hidden, labels, counted = hidden.index_select(0, rows), labels[rows], counted[rows]
    labels = labels * counted
    smoothing = named["label_smoothing"]
    with torch.autocast(kind, enabled=False):
        weights = hidden.new_ones(classes, dtype=wide) if class_weights is None else class_weights.to(wide)
        hit = weights.index_select(0, labels) * (1 - smoothing)  # raises on a label out of range
        spread = weights * (smoothing / classes) if smoothing else None
        losses = torch.where(counted, logits.losses(hidden, labels, hit, spread), 0)
        if named["reduction"] == "none":
            losses = losses.new_zeros(target.numel()).index_copy(0, rows, losses) if skips else losses
            return losses.view(target.shape).to(result_dtype)
        total = losses.sum()
        if named["reduction"] == "mean":
            total = total / label_count(target, class_weights, named["ignore_index"])
        return total.to(result_dtype)
