"""Cross-entropy of a linear head, one tile of classes at a time.

Forward keeps one number per row, the log of the softmax's denominator. Backward makes each tile of
logits again. Tiling the classes, not the rows, means that each part of the weight is cast once and
each part of its gradient is written once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep.core import tracer
from leanstep.core.hardware import Hardware

_ALIGNMENT = 64  # cuBLAS is several times slower on sizes that are no multiple of 8


@dataclass(frozen=True)
class Tiling:
    elements: int  # logits held at once
    dtype: torch.dtype  # of the products
    hardware: Hardware
    # Gives the tensor that the weight's gradient may be added to in place, if there is one.
    sink: Callable[[Tensor], Tensor | None]
    fuse: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def wide_products(self) -> bool:
        """Whether the device multiplies inputs of this type into float32."""
        return self.hardware.has_wide_products(bf16=self.dtype is torch.bfloat16)

    def tiles(self, rows: int, classes: int, features: int) -> Iterator[tuple[slice, "Tiling"]]:
        """Each run of classes, with its tiling. Only full tiles are worth a compilation."""
        width = max(_ALIGNMENT, self.elements // max(rows, features) // _ALIGNMENT * _ALIGNMENT)
        fuses = self.fuse is not None and not tracer.simulated()
        # Compiled kernels need no float32 copy of a tile, and fewer tiles spare the host.
        full = 2 * width if fuses and self.dtype != self.wide else width
        rest = classes - classes % full
        edges = sorted({*range(0, rest, full), *range(rest, classes, width), classes - classes % 8, classes})
        eager = replace(self, fuse=None)
        for start, stop in tracer.alike(list(pairwise(edges))):
            yield slice(start, stop), self if fuses and stop - start == full else eager

    def kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.fuse(function) if self.fuse else function

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.fuse is not None:
            return torch.nn.functional.linear(hidden, weight, bias if bias is None else bias.to(self.dtype))
        if self.wide_products and self.dtype != self.wide:
            logits = torch.mm(hidden, weight.t(), out_dtype=self.wide)
        else:
            logits = torch.mm(hidden, weight.t()).to(self.wide)
        return logits if bias is None else logits.add_(bias)

    def accumulate(self, total: Tensor, left: Tensor, right: Tensor, *, fresh: bool = False) -> None:
        """total += left @ right, or = if `total` is fresh."""
        if total.dtype == left.dtype:
            total.addmm_(left, right, beta=0 if fresh else 1)
        elif self.wide_products and total.dtype == torch.float32:
            torch.addmm(total, left, right, out_dtype=total.dtype, beta=0 if fresh else 1, out=total)
        elif fresh:
            total.copy_(left @ right)
        else:
            total.add_(left @ right)


def _summarise(
    logits: Tensor, column: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Per row of a tile: the log of the sum of exponentials, the label's logit, and the weighted sum."""
    picked = logits.gather(1, column.clamp(0, logits.size(1) - 1).unsqueeze(1)).squeeze(1)
    if torch.compiler.is_compiling():
        logits = logits.float()
        normaliser = logits.logsumexp(1).double()
    else:
        # log_softmax is one kernel where logsumexp is four.
        normaliser = logits[:, 0].double() - logits.log_softmax(1)[:, 0]
    return normaliser, picked.to(logits.dtype), None if weights is None else logits @ weights


def _slopes(
    logits: Tensor, normaliser: Tensor, column: Tensor, hit: Tensor, spread: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """softmax - hit at the label - spread everywhere. Subtracted before rounding, as a plain loop does."""
    if torch.compiler.is_compiling():
        is_label = torch.arange(logits.size(1), device=logits.device) == column.unsqueeze(1)
        slopes = (logits.float() - normaliser.unsqueeze(1)).exp() - is_label * hit.unsqueeze(1)
        return logits.copy_(slopes if spread is None else slopes - spread)
    inside = column.clamp(0, logits.size(1) - 1).unsqueeze(1)
    change = (hit * (inside.squeeze(1) == column)).unsqueeze(1)
    logits.sub_(normaliser.unsqueeze(1))
    if spread is not None:
        return logits.exp_().scatter_add_(1, inside, -change).sub_(spread).to(dtype)
    at_label = (logits.gather(1, inside).exp() - change).to(dtype)
    slopes = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
    return torch.exp(logits, out=slopes).scatter_(1, inside, at_label)


class RowLosses(torch.autograd.Function):
    """Each row's loss: -hit * log p(label) - sum over classes of spread * log p(class)."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        hit: Tensor,
        spread: Tensor | None,
        tiling: Tiling,
    ) -> Tensor:
        low = hidden.to(tiling.dtype).contiguous()
        # In float64: logits near -100, as GPT-2's are, would leave float32 too few digits.
        normaliser = torch.full_like(hit, -torch.inf, dtype=torch.float64)
        picked, summed = torch.zeros_like(hit), torch.zeros_like(hit)
        for part, here in tiling.tiles(len(low), *weight.shape):
            logits = here.logits(low, weight[part].to(tiling.dtype), None if bias is None else bias[part])
            column = labels - part.start
            partial, candidate, weighted = here.kernel(_summarise)(
                logits, column, None if spread is None else spread[part]
            )
            del logits
            normaliser = torch.logaddexp(normaliser, partial)
            picked = torch.where(column >= 0, candidate, picked)
            if weighted is not None:
                summed += weighted
        mass = hit if spread is None else hit + spread.sum()
        ctx.save_for_backward(low, weight, bias, labels, hit, spread, normaliser, mass)
        ctx.tiling, ctx.weight, ctx.hidden_dtype = tiling, weight, hidden.dtype
        return (mass * normaliser - hit * picked.double() - summed).to(hit.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        low, weight, bias, labels, hit, spread, normaliser, mass = ctx.saved_tensors
        tiling: Tiling = ctx.tiling
        wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        # Each row's factor is kept out of the tile, and applied to the much smaller operands.
        shift = normaliser.to(mass.dtype)
        mass = mass * (shift - normaliser).exp().to(mass.dtype)  # what rounding took from the normaliser
        scale, safe_mass = upstream * mass, torch.where(mass == 0, 1, mass)
        scaled = (low * scale.unsqueeze(1)).to(tiling.dtype) if wants_weight else low
        sink = tiling.sink(ctx.weight) if wants_weight else None
        to_weight = (
            tracer.label(torch.empty_like(weight), "gradients") if wants_weight and sink is None else sink
        )
        to_hidden = torch.empty_like(low, dtype=tiling.wide) if wants_hidden else None
        to_bias = torch.empty_like(bias) if wants_bias else None
        hit = hit / safe_mass
        with torch.autocast(low.device.type, enabled=False):
            for part, here in tiling.tiles(len(low), *weight.shape):
                tile = weight[part].to(tiling.dtype)
                everywhere = None if spread is None else spread[part] / safe_mass.unsqueeze(1)
                logits = here.logits(low, tile, None if bias is None else bias[part])
                slopes = here.kernel(_slopes)(
                    logits, shift, labels - part.start, hit, everywhere, tiling.dtype
                )
                del logits
                if to_hidden is not None:
                    tiling.accumulate(to_hidden, slopes, tile, fresh=not part.start)
                if to_weight is not None:
                    tiling.accumulate(to_weight[part], slopes.t(), scaled, fresh=sink is None)
                if to_bias is not None:
                    tiling.accumulate(to_bias[None, part], scale.to(tiling.dtype)[None], slopes, fresh=True)
                del slopes
        if to_hidden is not None:
            to_hidden = to_hidden.mul_(scale.unsqueeze(1)).to(ctx.hidden_dtype)
        return to_hidden, to_weight if sink is None else None, to_bias, None, None, None, None


class Lookup(torch.autograd.Function):
    """An embedding that adds its gradient in place, where torch's builds a second table to add."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, indices: Tensor, padding: int | None, sink: Any) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.weight, ctx.padding, ctx.sink = weight, padding, sink
        return torch.nn.functional.embedding(indices, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        indices, weight = ctx.saved_tensors[0].reshape(-1).long(), ctx.weight
        rows = upstream.reshape(-1, weight.size(1))
        if ctx.padding is not None:
            rows = rows.masked_fill((indices == ctx.padding % len(weight)).unsqueeze(1), 0)
        sink = ctx.sink(weight)
        total = torch.zeros_like(weight) if sink is None else sink
        total.index_put_((indices,), rows, accumulate=True)
        return total if sink is None else None, None, None, None
