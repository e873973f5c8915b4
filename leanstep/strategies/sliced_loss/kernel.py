"""Cross-entropy of a linear head, one tile of classes at a time.

Forward keeps one number per row, the log of the softmax's denominator. Backward makes each tile of
logits again. Tiling the classes, not the rows, means that each part of the weight is cast once and
each part of its gradient is written once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep.core import tracer
from leanstep.core.hardware import Hardware
from leanstep.strategies.host_tables import Gradient, HostTables

_ALIGNMENT = 64  # cuBLAS is several times slower on sizes that are no multiple of 8


class Curve(NamedTuple):
    """What is done to each logit: cap * tanh(scale * logit), or with no cap just the scaling."""

    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "Curve":
        return Curve(self.scale * factor) if self.cap is None else Curve(self.scale, self.cap * factor)

    def of(self, logits: Tensor) -> Tensor:
        scaled = logits if self.scale == 1 else logits * self.scale
        return scaled if self.cap is None else scaled.tanh() * self.cap

    def in_place(self, logits: Tensor) -> Tensor:
        scaled = logits if self.scale == 1 else logits.mul_(self.scale)
        return scaled if self.cap is None else scaled.tanh_().mul_(self.cap)

    @property
    def slope(self) -> float:
        """At zero."""
        return self.scale * (self.cap or 1)


@dataclass(frozen=True)
class Slices:
    elements: int  # logits held at once
    dtype: torch.dtype  # of the products
    hardware: Hardware
    # Gives the tensor that the weight's gradient may be added to in place, if there is one.
    sink: Callable[[Tensor], Tensor | None]
    fuse: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None
    may_wait: bool = True  # for the device, to learn which rows can be skipped. A CUDA graph cannot
    tables: HostTables | None = None  # if the weight is on the host

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def wide_products(self) -> bool:
        """Whether the device multiplies inputs of this type into float32."""
        return self.hardware.has_wide_products(bf16=self.dtype is torch.bfloat16)

    def tiles(
        self, rows: int, weight: Tensor, gradient: Gradient | None = None
    ) -> Iterator[tuple[slice, "Slices", Tensor, Tensor | None]]:
        """Each run of classes, with its settings, its weights and the place for their gradient."""
        classes, features = weight.shape
        fuses = self.fuse is not None and not tracer.simulated()
        # Compiled kernels need no float32 copy of a tile, and fewer tiles spare the host.
        widening = 2 if fuses and self.dtype != self.wide and self.tables is None else 1
        width = self.elements // max(rows, features)
        width = width if self.tables is None else min(width, self.tables.rows_at_once(weight))
        width = max(_ALIGNMENT, width // _ALIGNMENT * _ALIGNMENT)
        full = widening * width
        rest = classes - classes % full
        edges = sorted({*range(0, rest, full), *range(rest, classes, width), classes - classes % 8, classes})
        parts = [slice(start, stop) for start, stop in pairwise(edges)]
        found = (
            (
                (part, weight[part], None if gradient is None else gradient.total[part])
                for part in tracer.alike(parts)
            )
            if self.tables is None
            else self.tables.tiles(weight, parts, gradient)
        )
        for part, values, total in found:
            yield part, self.for_tile(is_full=part.stop - part.start == full), values, total

    def gradient(self, weight: Tensor) -> Gradient:
        if self.tables is not None:
            return self.tables.gradient(weight)
        if (own := self.sink(weight)) is not None:
            return Gradient(own, False, False)
        return Gradient(tracer.label(torch.empty_like(weight), "gradients"), True, True)

    def lookup(self, weight: Tensor, indices: Tensor, padding: int | None = None) -> Tensor:
        if self.tables is not None:
            return self.tables.lookup(weight, indices, padding)
        return Lookup.apply(weight, indices, padding, self.sink)

    def for_tile(self, *, is_full: bool) -> "Slices":
        """Only full tiles are worth a compilation."""
        return self if is_full and not tracer.simulated() else replace(self, fuse=None)

    def kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.fuse(function) if self.fuse else function

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.fuse is not None:
            return torch.nn.functional.linear(hidden, weight, bias if bias is None else bias.to(self.dtype))
        if self.wide_products:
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
    logits: Tensor, bias: Tensor | None, curve: Curve, column: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Per row of a tile: the log of the sum of exponentials, the label's logit, and the weighted sum."""
    if torch.compiler.is_compiling():
        logits = curve.of(logits.float())
        normaliser = logits.logsumexp(1).double()
    else:
        # log_softmax is one kernel where logsumexp is four. Any class will do that no bias has banned.
        logits = curve.in_place(logits)
        if bias is None:
            normaliser = logits[:, 0].double() - logits.log_softmax(1)[:, 0]
        else:
            best = bias.argmax(0, keepdim=True)
            own, share = (x.index_select(1, best)[:, 0] for x in (logits, logits.log_softmax(1)))
            normaliser = torch.where(own == -torch.inf, own, own.double() - share)
    picked = logits.gather(1, column.clamp(0, logits.size(1) - 1).unsqueeze(1)).squeeze(1)
    return normaliser, picked, None if weights is None else logits @ weights


def _slopes(
    logits: Tensor,
    curve: Curve,
    normaliser: Tensor,
    column: Tensor,
    hit: Tensor,
    spread: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """softmax - hit at the label - spread everywhere. Subtracted before rounding, as a plain loop does.

    Under a cap, each is then multiplied by the share of the curve's slope that is left there.
    """
    if torch.compiler.is_compiling():
        is_label = torch.arange(logits.size(1), device=logits.device) == column.unsqueeze(1)
        values = curve.of(logits.float())
        slopes = (values - normaliser.unsqueeze(1)).exp() - is_label * hit.unsqueeze(1)
        slopes = slopes if spread is None else slopes - spread
        return logits.copy_(slopes if curve.cap is None else slopes * (1 - (values / curve.cap) ** 2))
    inside = column.clamp(0, logits.size(1) - 1).unsqueeze(1)
    change = (hit * (inside.squeeze(1) == column)).unsqueeze(1)
    if curve.cap is not None:
        tanh = Curve(curve.scale).in_place(logits).tanh_()
        slopes = (
            torch.add(-normaliser.unsqueeze(1), tanh, alpha=curve.cap).exp_().scatter_add_(1, inside, -change)
        )
        slopes = slopes if spread is None else slopes.sub_(spread)
        return slopes.addcmul_(slopes, tanh.square_(), value=-1).to(dtype)
    curve.in_place(logits).sub_(normaliser.unsqueeze(1))
    if spread is not None:
        return logits.exp_().scatter_add_(1, inside, -change).sub_(spread).to(dtype)
    at_label = (logits.gather(1, inside).exp() - change).to(dtype)
    slopes = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
    return torch.exp(logits, out=slopes).scatter_(1, inside, at_label)


def best_classes(hidden: Tensor, weight: Tensor, bias: Tensor | None, slices: Slices, curve: Curve) -> Tensor:
    """Each row's argmax, the first among equals, of the logits as a plain loop would round them."""
    low = hidden.to(slices.dtype).contiguous()
    highest = low.new_full([len(low)], -torch.inf)
    best = torch.zeros_like(highest, dtype=torch.long)
    for part, _, tile, _ in slices.tiles(len(low), weight):
        offsets = None if bias is None else bias[part].to(slices.dtype)
        value, column = curve.in_place(torch.nn.functional.linear(low, tile.to(slices.dtype), offsets)).max(1)
        best = torch.where(value > highest, column + part.start, best)
        highest = torch.maximum(highest, value)
    return best


class RowLosses(torch.autograd.Function):
    """Each row's loss: -hit * log p(label) - sum over classes of spread * log p(class).

    With no `hit`, it is the log of the softmax's denominator.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        hit: Tensor | None,
        spread: Tensor | None,
        slices: Slices,
        curve: Curve,
    ) -> Tensor:
        low, has_labels = hidden.to(slices.dtype).contiguous(), hit is not None
        hit = torch.zeros_like(labels, dtype=slices.wide) if hit is None else hit
        # In float64: logits near -100, as GPT-2's are, would leave float32 too few digits.
        normaliser = torch.full_like(hit, -torch.inf, dtype=torch.float64)
        picked, summed = torch.zeros_like(hit), torch.zeros_like(hit)
        for part, here, tile, _ in slices.tiles(len(low), weight):
            offsets = None if bias is None else bias[part]
            logits = here.logits(low, tile.to(slices.dtype), offsets)
            column = labels - part.start
            partial, candidate, weighted = here.kernel(_summarise)(
                logits, offsets, curve, column, None if spread is None else spread[part]
            )
            del logits
            normaliser = torch.logaddexp(normaliser, partial)
            picked = torch.where(column >= 0, candidate, picked) if has_labels else picked
            if weighted is not None:
                summed += weighted
        mass = (hit if spread is None else hit + spread.sum()) if has_labels else torch.ones_like(hit)
        ctx.save_for_backward(low, weight, bias, labels, hit, spread, normaliser, mass)
        ctx.slices, ctx.curve, ctx.weight, ctx.hidden_dtype = slices, curve, weight, hidden.dtype
        return (mass * normaliser - hit * picked.double() - summed).to(hit.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        low, weight, bias, labels, hit, spread, normaliser, mass = ctx.saved_tensors
        slices: Slices = ctx.slices
        wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        # Each row's factor is kept out of the tile, and applied to the much smaller operands.
        shift = normaliser.to(mass.dtype)
        mass = mass * (shift - normaliser).exp().to(mass.dtype)  # what rounding took from the normaliser
        scale, safe_mass = upstream * mass * ctx.curve.slope, torch.where(mass == 0, 1, mass)
        scaled = (low * scale.unsqueeze(1)).to(slices.dtype) if wants_weight else low
        to_weight = slices.gradient(ctx.weight) if wants_weight else None
        to_hidden = torch.empty_like(low, dtype=slices.wide) if wants_hidden else None
        to_bias = torch.empty_like(bias) if wants_bias else None
        hit = hit / safe_mass
        with torch.autocast(low.device.type, enabled=False):
            for part, here, tile, total in slices.tiles(len(low), weight, to_weight):
                tile = tile.to(slices.dtype)
                everywhere = None if spread is None else spread[part] / safe_mass.unsqueeze(1)
                logits = here.logits(low, tile, None if bias is None else bias[part])
                slopes = here.kernel(_slopes)(
                    logits, ctx.curve, shift, labels - part.start, hit, everywhere, slices.dtype
                )
                del logits
                if to_hidden is not None:
                    slices.accumulate(to_hidden, slopes, tile, fresh=not part.start)
                if to_weight is not None and total is not None:
                    slices.accumulate(total, slopes.t(), scaled, fresh=to_weight.is_fresh)
                if to_bias is not None:
                    slices.accumulate(to_bias[None, part], scale.to(slices.dtype)[None], slopes, fresh=True)
                del slopes
        if to_hidden is not None:
            to_hidden = to_hidden.mul_(scale.unsqueeze(1)).to(ctx.hidden_dtype)
        return (
            to_hidden,
            None if to_weight is None else to_weight.result,
            to_bias,
            None,
            None,
            None,
            None,
            None,
        )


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
