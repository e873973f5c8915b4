"""Where an operator takes the batch axis.

The trace runs with a prime number of rows that divides no other size, so an axis whose length is
a multiple of it is the batch axis. Shapes then say most of it; the rules here say the rest.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from leanstep.analysis.tags import NOTHING, ROWS, Mixed, Rows, Tag, Total, counted_at
from leanstep.core.reasons import Code
from leanstep.runtime.normalisers import Count, Site, summed

_RESHAPES = {"view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze", "view_as_real"}
_MOVES = {"t", "transpose", "permute", "expand", "alias", "detach", "clone", "_to_copy", "copy", "repeat"}
_ELEMENTWISE = {
    "floor_divide",
    "masked_fill",
    "where",
    "native_dropout",
    "native_dropout_backward",
    "bernoulli",
    "fill",
    "zero",
}
_PARTS = {"slice", "narrow", "split", "split_with_sizes", "unsafe_split", "cat", "slice_backward"}
_ORDERINGS = {"sort", "argsort"}
_INDEXED = {"gather", "index_select", "index_add", "index_copy", "index_fill"}
_PRODUCTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "mv": ("self", "vec"),
    "dot": ("self", "tensor"),
}
_NO_REDUCTION, _MEAN = 0, 1


@dataclass
class Use:
    """One call of an operator, with the tags of its inputs that have rows."""

    name: str
    op: Any
    named: dict[str, Any]
    rows: dict[Tensor, Rows]
    site: Site | None
    is_plain_mean: bool  # the call at the site
    where: str  # for messages

    def of(self, argument: str) -> Rows | None:
        value = self.named.get(argument)
        return self.rows.get(value) if isinstance(value, Tensor) else None

    @property
    def doubt(self) -> str:
        return next((tag.doubt for tag in self.rows.values() if tag.doubt), "")

    def mixes(self, how: str = "mixes the rows of the batch") -> Mixed:
        return Mixed(f"{self.name.strip('_')} {self.where} {how}")


class RowRules:
    def __init__(self, rows: int) -> None:
        self.rows = rows

    def axes(self, tensor: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(tensor.shape) if size and size % self.rows == 0]

    def apply(self, use: Use, output: Tensor) -> Tag | None:
        name = use.name
        if name in _RESHAPES:
            return self._reshaped(use, output)
        if name in _PRODUCTS:
            return self._product(use, output)
        if "batch_norm" in name and use.named.get("training", "no_" not in name):
            if (rows := use.of("input")) and rows.axis != 1:
                text = f"batch normalisation {use.where} takes its statistics over the whole batch"
                return Mixed(text, code=Code.BATCH_NORM)
            return self._carried(use, output, optional=True)
        if name in ("index", "index_put", "_index_put_impl", "_unsafe_index", "masked_select", "embedding"):
            return self._indexed(use, output)
        if name == "nonzero":
            return Rows(0, None, positions=True, ragged=True, doubt=use.doubt)
        if name in ("sum", "nansum", "count_nonzero", "mean"):
            return self._summed(use, output)
        if "reduction" in use.named:
            return self._loss(use, output)
        if torch.Tag.pointwise in use.op.tags or name in _MOVES | _ELEMENTWISE:
            return self._elementwise(use, output)
        if "dim" in use.named or "dims" in use.named:
            return self._along(use, output)
        return self._kernel(use, output)

    def _carried(self, use: Use, output: Tensor, *, optional: bool = False, **changes: Any) -> Tag | None:
        """The rows come through untouched."""
        axes = self.axes(output)
        if len(axes) > 1:
            return use.mixes("pairs each row of the batch with the others")
        if not axes:
            return None if optional or not output.numel() else use.mixes()
        size = output.size(axes[0])
        runs = {tag.run for t, tag in use.rows.items() if tag.run and t.size(tag.axis) == size}
        if len(runs) > 1:
            return use.mixes("combines tensors whose rows are in different orders")
        tags = use.rows.values()
        run = 1 if size == self.rows else next(iter(runs), None)
        ragged = any(tag.ragged for tag in tags) and use.name not in ("index_put", "index_add", "scatter_add")
        return replace(Rows(axes[0], run, ragged=ragged, doubt=use.doubt), **changes)

    def _elementwise(self, use: Use, output: Tensor) -> Tag | None:
        if not any(tag.positions for tag in use.rows.values()):
            return self._carried(use, output)
        if use.name in _MOVES:
            return self._carried(use, output, positions=True)
        doubt = use.doubt or f"{use.name} {use.where} computes with row numbers"
        return self._carried(use, output, positions=not output.is_floating_point(), doubt=doubt)

    def _reshaped(self, use: Use, output: Tensor) -> Tag | None:
        (source, tag), axes = next(iter(use.rows.items())), self.axes(output)
        if len(axes) != 1 or tag.run is None or output.numel() != source.numel():
            return self._carried(use, output, positions=tag.positions)
        stride = tag.run * math.prod(source.shape[tag.axis + 1 :])
        run, rest = divmod(stride, math.prod(output.shape[axes[0] + 1 :]))
        if rest or not run or output.size(axes[0]) % (run * self.rows):
            return use.mixes("scrambles the rows of the batch")
        return replace(tag, axis=axes[0], run=run)

    def _product(self, use: Use, output: Tensor) -> Tag | None:
        first, second = _PRODUCTS[use.name]
        left, right = use.of(first), use.of(second)
        over_left = left is not None and left.axis == use.named[first].dim() - 1
        over_right = right is not None and right.axis == max(use.named[second].dim() - 2, 0)
        if not (over_left or over_right):
            return self._carried(use, output)
        return use.mixes() if self.axes(output) else Total(NOTHING, doubt=use.doubt)

    def _indexed(self, use: Use, output: Tensor) -> Tag | None:
        table = use.of("weight" if use.name == "embedding" else "self")
        indices: Any = use.named.get("indices", use.named.get("mask"))
        indices = [indices] if isinstance(indices, Tensor) else list(indices)
        if use.named.get("scale_grad_by_freq"):
            return use.mixes("scales gradients by how often the batch holds each index")
        masks = [index for index in indices if index is not None and index.dtype == torch.bool]
        # A mask covers as many axes as it has.
        by_axis = [i for i in indices for _ in range(i.dim() if any(i is m for m in masks) else 1)]
        index = by_axis[table.axis] if table and table.axis < len(by_axis) else None
        if index is not None and index.dtype != torch.bool and not self._holds_positions(use, index):
            return use.mixes("picks rows of the batch by number")
        if table is None and "put" in use.name:
            return Total(NOTHING, doubt=use.doubt) if use.named.get("accumulate") else use.mixes()
        if "put" not in use.name and any(mask in use.rows for mask in masks):
            return self._carried(use, output, ragged=True, run=None)
        source = use.of("values") or table
        return self._carried(use, output, positions=bool(source and source.positions))

    def _holds_positions(self, use: Use, index: Tensor) -> bool:
        return index in use.rows and use.rows[index].positions

    def _summed(self, use: Use, output: Tensor) -> Tag | None:
        if self.axes(output):
            return self._carried(use, output)
        ragged = any(tag.ragged for tag in use.rows.values())
        if use.name != "mean":
            count = Count(use.site) if use.site and not output.dim() else None
            return Total(NOTHING, count, ragged=ragged, doubt=use.doubt)
        if ragged:
            return counted_at(None if output.dim() else use.site, use.doubt)
        count = Count(summed(use.site)) if use.site and use.is_plain_mean and not output.dim() else None
        return Total(ROWS, count, scaled=True, doubt=use.doubt)

    def _loss(self, use: Use, output: Tensor) -> Tag | None:
        labelled, reduction = use.name.startswith("nll_loss"), use.named["reduction"]
        if labelled and (scores := use.of("self")) and scores.axis != 0:
            return use.mixes("treats the rows of the batch as classes")
        carried = self._carried(use, use.named["target"] if use.of("target") else next(iter(use.rows)))
        if reduction == _NO_REDUCTION or not isinstance(carried, Rows):
            return self._carried(use, output, optional=True) if isinstance(carried, Rows) else carried
        if reduction != _MEAN:
            return Total(NOTHING, ragged=carried.ragged, doubt=use.doubt)
        return counted_at(use.site, use.doubt) if labelled or carried.ragged else Total(ROWS, doubt=use.doubt)

    def _along(self, use: Use, output: Tensor) -> Tag | None:
        """An operator that works along some axes: softmax, cumsum, sort, slices and the like."""
        name, dims = use.name, use.named.get("dim", use.named.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims
        crossed = [
            (t, tag) for t, tag in use.rows.items() if not dims or tag.axis in [d % t.dim() for d in dims]
        ]
        positions = all(tag.positions for tag in use.rows.values())
        if name in ("stack", "select_backward") or not crossed:
            return self._carried(use, output, positions=positions)
        source, tag = crossed[0]
        if name in _PARTS:
            period = (tag.run or 1) * self.rows
            edges = [output.size(tag.axis), use.named.get("start") or 0, *use.named.get("split_sizes", ())]
            edges += [t.size(tag.axis) for t in use.named.get("tensors", ()) if t.dim() > tag.axis]
            # A bound past the end cuts nothing here, but would cut a larger batch.
            edges += [
                end for end in (use.named.get("end"), use.named.get("split_size")) if end and end < 2**62
            ]
            if any(edge % period for edge in edges) or use.named.get("step", 1) != 1:
                return Mixed(use.mixes("takes some rows of the batch and not others").reason, certain=False)
            same = len({other.run for _, other in crossed}) == 1
            return self._carried(use, output, positions=positions, run=tag.run if same else None)
        if name in ("select", "unbind"):
            return Mixed(use.mixes("handles the rows one by one").reason, certain=False)
        if name in _ORDERINGS and output.shape == source.shape:
            doubt = use.doubt or f"{name} {use.where} reorders the rows"
            return self._carried(use, output, positions=output.dtype == torch.long, doubt=doubt, run=None)
        if name in _INDEXED or name.startswith("scatter"):
            if use.of("self") is None:
                adds = name.endswith("add") and not self.axes(output)
                return Total(NOTHING, doubt=use.doubt) if adds else self._carried(use, output)
            if self._holds_positions(use, use.named["index"]):
                return self._carried(use, output)
        return use.mixes()

    def _kernel(self, use: Use, output: Tensor) -> Tag | None:
        """Convolutions, pooling, attention and norms treat their leading axes as a batch."""
        name = use.name
        for tensor, tag in use.rows.items():
            leading = 1
            if "normalized_shape" in use.named:
                leading = tensor.dim() - len(use.named["normalized_shape"])
            elif "attention" in name or "pool" in name or name.startswith(("upsample", "tri")):
                leading = max(1, tensor.dim() - (3 if "3d" in name else 1 if "1d" in name else 2))
            elif "pad" in name:
                leading = tensor.dim() if output.size(tag.axis) == tensor.size(tag.axis) else 0
            elif torch.Tag.nondeterministic_seeded in use.op.tags:
                leading = tensor.dim()
            elif tag.axis and not any(kind in name for kind in ("conv", "norm")):
                return self._carried(use, output, doubt=use.doubt or f"{name} {use.where} is not understood")
            if tag.axis >= leading:
                return use.mixes()
        if "attention" in name and not output.is_floating_point():
            return None  # seeds and offsets
        return self._carried(use, output, optional="attention" in name or "batch_norm" in name)
