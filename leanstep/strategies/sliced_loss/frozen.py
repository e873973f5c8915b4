"""Cross-entropy of a frozen head, one tile of rows at a time.

A row's loss has one gradient, up to the factor that backward brings. So that is taken while the row's
logits are there, as Liger does, and the head takes two products where tiles of classes need three.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep.core import tracer
from leanstep.strategies.sliced_loss.kernel import Curve, Slices

_ALIGNMENT = 64
_FEWEST_ROWS = 256  # on a GPU, below which reading the weight for each tile takes longer than the products


def rows_per_tile(hidden: Tensor, weight: Tensor, bias: Tensor | None, slices: Slices) -> int:
    """0 where tiles of classes are needed, or are faster."""
    is_frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    if not (is_frozen and hidden.requires_grad and torch.is_grad_enabled() and weight.dtype == slices.dtype):
        return 0
    if slices.tables is not None:  # each tile of rows would fetch the whole weight
        return 0
    rows = slices.elements // len(weight)
    if slices.hardware.is_gpu and (rows < _FEWEST_ROWS or len(weight) % 8):
        return 0
    return rows // _ALIGNMENT * _ALIGNMENT or rows


def _losses_and_slopes(
    logits: Tensor, curve: Curve, labels: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """-log p(label), and softmax - 1 at the label, times the share of the curve's slope that is left."""
    column = labels.unsqueeze(1)
    if torch.compiler.is_compiling():
        values = curve.of(logits.float())
        is_label = torch.arange(logits.size(1), device=logits.device) == column
        logged = values.log_softmax(1)
        slopes = torch.where(is_label, logged.expm1(), logged.exp())
        slopes = slopes if curve.cap is None else slopes * (1 - (values / curve.cap) ** 2)
        return -torch.where(is_label, logged, 0).sum(1), slopes.to(dtype)
    logged = curve.in_place(logits).log_softmax(1)
    picked = logged.gather(1, column)
    if curve.cap is not None:
        slopes = logged.exp_().scatter_(1, column, picked.expm1())
        return -picked.squeeze(1), slopes.addcmul_(slopes, logits.square_(), value=-(curve.cap**-2)).to(dtype)
    slopes = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
    return -picked.squeeze(1), torch.exp(logged, out=slopes).scatter_(1, column, picked.expm1().to(dtype))


class FrozenRowLosses(torch.autograd.Function):
    """Each row's -log p(label)."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        slices: Slices,
        curve: Curve,
        rows: int,
    ) -> Tensor:
        losses = torch.empty_like(labels, dtype=slices.wide)
        directions = hidden.new_empty(hidden.shape, dtype=slices.dtype)
        for start in tracer.alike(range(0, len(hidden), rows)):
            part = slice(start, start + rows)
            here = slices.for_tile(is_full=start + rows <= len(hidden))
            logits = here.logits(hidden[part].to(slices.dtype), weight, bias)
            losses[part], slopes = here.kernel(_losses_and_slopes)(logits, curve, labels[part], slices.dtype)
            del logits
            torch.mm(slopes, weight, out=directions[part])
            del slopes
        ctx.save_for_backward(directions)
        ctx.slope, ctx.dtype = curve.slope, hidden.dtype
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (directions,) = ctx.saved_tensors
        result = torch.empty_like(directions, dtype=ctx.dtype)
        return torch.mul(directions, (upstream * ctx.slope).unsqueeze(1), out=result), *[None] * 6
