"""Where an operator takes the batch axis.

The trace runs with a prime number of rows that divides no other size, so an axis whose length is
a multiple of it is the batch axis. Shapes then say most of it; the rules here say the rest.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.analysis.tags import NOTHING, ROWS, Mixed, Rows, Tag, Total, counted_at
from leanstep.core.reasons import Code
from leanstep.runtime.normalisers import Count, Site, summed

_RESHAPES = {"view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze", "view_as_real"}
_MOVES = {"t", "transpose", "permute", "expand", "alias", "detach", "clone", "_to_copy", "copy", "repeat"}
# Those that torch does not tag as pointwise.
_ELEMENTWISE = frozenset(
    [
        "floor_divide",
        "masked_fill",
        "where",
        "native_dropout",
        "native_dropout_backward",
        "bernoulli",
        "fill",
        "zero",
        "complex",
        "polar",
        "_conj",
        "_neg_view",
        "view_as_complex",
        "log_sigmoid_forward",
        "hardswish",
        "hardsigmoid",
        "hardtanh",
        "hardshrink",
        "softshrink",
        "elu",
        "celu",
        "selu",
        "softplus",
        "mish",
        "leaky_relu",
        "threshold",
        "rrelu_with_noise",
        "_prelu_kernel",
        "lerp",
        "lift_fresh",
        "gelu",
        "silu",
        "relu",
        "rsub",
        "isinf",
        "isposinf",
        "isneginf",
        "heaviside",
        "__and__",
        "__or__",
        "__xor__",
        "__iand__",
        "__ior__",
        "fake_quantize_per_tensor_affine_cachemask",
    ]
)
# Operators with no `dim` that treat their leading axes as a batch. Any other is not understood.
_PER_IMAGE = re.compile(
    "conv|group_norm|pixel_(un)?shuffle|channel_shuffle|im2col|col2im|grid_sampler|affine_grid|ctc_loss"
    "|embedding_bag|fused_(lstm|gru)_cell|_trilinear|_int_mm|_scaled_mm|transformer_encoder_layer"
)
_PER_PLANE = re.compile("attention|attn|pool|upsample")
_PER_VALUE = {"bucketize": "boundaries", "searchsorted": "sorted_sequence", "isin": "test_elements"}
# bitsandbytes' operators that treat each row of their input `A` on its own.
_QUANTIZED = {"gemm_4bit", "gemv_4bit", "int8_scaled_mm", "int8_vectorwise_quant"}
_REORDERS = {"masked_scatter", "repeat_interleave", "as_strided"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_AGREEING = {"any", "all", "max", "min", "amax", "amin", "aminmax", "_is_all_true", "_is_any_true"}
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
        if _torch.has_tag(use.op, "pointwise") or name in _MOVES | _ELEMENTWISE:
            return self._elementwise(use, output)
        if name in _AGREEING and not self.axes(output):
            return replace(use.mixes(), agrees=output.dtype == next(iter(use.rows)).dtype or not output.dim())
        if name == "renorm":  # its `dim` is the one axis that it keeps apart
            kept = all(tag.axis == use.named["dim"] % t.dim() for t, tag in use.rows.items())
            return self._carried(use, output) if kept else use.mixes()
        if use.named.keys() & {"dim", "dims", "dim1", "dimension"} and use.op.namespace == "aten":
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
        if use.name in _MOVES and not output.is_floating_point():
            return self._carried(use, output, positions=True)
        if not self._finds_rows(use, output):
            return use.mixes("makes a row's result depend on its place in the batch")
        doubt = use.doubt or f"{use.name} {use.where} computes with row numbers"
        return self._carried(use, output, positions=True, doubt=doubt)

    def _finds_rows(self, use: Use, output: Tensor) -> bool:
        """Whether this is how row numbers become indices: `row * length + column`, or back again."""
        other = use.named.get("other")
        if output.is_floating_point() or use.name in _COMPARISONS:
            return False
        if use.name in ("add", "sub"):
            return isinstance(other, Tensor) and other.dim() > 0
        if use.name == "remainder":
            is_column = isinstance(other, int) and other % self.rows != 0
            return is_column and all(tag.run is None for tag in use.rows.values())
        return use.name in ("mul", "floor_divide", "div", "clamp", "where", "masked_fill")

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
        if any(self._numbers_rows(use, i) for i in by_axis if i is not index):
            return use.mixes("makes a row's result depend on its place in the batch")
        if table is None and "put" in use.name:
            return Total(NOTHING, doubt=use.doubt) if use.named.get("accumulate") else use.mixes()
        if "put" not in use.name and any(mask in use.rows for mask in masks):
            return self._carried(use, output, ragged=True, run=None)
        source = use.of("values") or table
        return self._carried(use, output, positions=bool(source and source.positions))

    def _holds_positions(self, use: Use, index: Tensor) -> bool:
        return index in use.rows and use.rows[index].positions

    def _numbers_rows(self, use: Use, index: Any) -> bool:
        """Whether it holds the rows' own numbers, which start again in each micro-batch."""
        tag = use.rows.get(index) if isinstance(index, Tensor) else None
        return tag is not None and tag.positions and tag.run is not None and not tag.doubt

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
        if any(tag.positions for tag in use.rows.values()):
            return use.mixes("takes a row's place in the batch for its label")
        carried = self._carried(use, use.named["target"] if use.of("target") else next(iter(use.rows)))
        if reduction == _NO_REDUCTION or not isinstance(carried, Rows):
            return self._carried(use, output, optional=True) if isinstance(carried, Rows) else carried
        if reduction != _MEAN:
            return Total(NOTHING, ragged=carried.ragged, doubt=use.doubt)
        return counted_at(use.site, use.doubt) if labelled or carried.ragged else Total(ROWS, doubt=use.doubt)

    def _along(self, use: Use, output: Tensor) -> Tag | None:
        """An operator that works along some axes: softmax, cumsum, sort, slices and the like."""
        name, dims = (
            use.name,
            next((use.named[k] for k in ("dim", "dims", "dimension") if k in use.named), None),
        )
        dims = [dims] if isinstance(dims, int) else dims
        if "dim1" in use.named:
            dims = [-1] if name == "diag_embed" else [use.named["dim1"], use.named["dim2"]]
        crossed = [
            (t, tag) for t, tag in use.rows.items() if not dims or tag.axis in [d % t.dim() for d in dims]
        ]
        positions = all(tag.positions for tag in use.rows.values())
        if name in ("stack", "select_backward") or not crossed:
            if self._numbers_rows(use, use.named.get("index")):
                return use.mixes("makes a row's result depend on its place in the batch")
            return self._carried(use, output, positions=positions)
        source, tag = crossed[0]
        if name in _PARTS:
            period = (tag.run or 1) * self.rows
            if name != "cat" and (tag.ragged or tag.run is None) and _is_bounded(use, source, tag, output):
                return use.mixes("keeps a number of entries that is counted over the whole batch")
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
            return Mixed(use.mixes("handles the rows one by one").reason, certain=False, agrees=True)
        if name in _ORDERINGS and output.shape == source.shape and not output.is_floating_point():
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
        if name in _QUANTIZED and use.named.get("threshold"):
            return use.mixes("picks the columns that stay in half precision by the whole batch's outliers")
        if name in _REORDERS:
            return self._carried(use, output, doubt=use.doubt or f"{name} {use.where} moves entries about")
        for tensor, tag in use.rows.items():
            if (leading := _leading_axes(use, tensor, tag, output)) is None:
                return replace(use.mixes("is not known to keep the rows apart"), code=Code.NOT_UNDERSTOOD)
            if tag.axis >= leading:
                return use.mixes()
        attends = "attention" in name or "attn" in name
        if attends and not output.is_floating_point():
            return None  # seeds and offsets
        return self._carried(use, output, optional=attends or "batch_norm" in name or "embedding_bag" in name)


def _leading_axes(use: Use, tensor: Tensor, tag: Rows, output: Tensor) -> int | None:
    """How many of the tensor's axes the operator treats as a batch. None if that is not known."""
    name = use.name
    if "normalized_shape" in use.named:
        return tensor.dim() - len(use.named["normalized_shape"])
    if name in _PER_VALUE:
        return tensor.dim() - (tensor is use.named.get(_PER_VALUE[name])) * (
            1 if name != "isin" else tensor.dim()
        )
    if name in _QUANTIZED:
        return tensor.dim() - 1 if tensor is use.named["A"] else int(tensor is use.named.get("row_stats"))
    if "cdist" in name or name == "_euclidean_dist":
        return tensor.dim() - 1
    if "linalg" in name or name.startswith(("tri", "cholesky")):
        return tensor.dim() - 2
    if _PER_PLANE.search(name):
        return max(1, tensor.dim() - (3 if "3d" in name else 1 if "1d" in name else 2))
    if "pad" in name and output.dim() == tensor.dim():
        return (
            tensor.dim()
            if output.size(tag.axis) == tensor.size(tag.axis) and not _shifts(use, tensor, tag)
            else 0
        )
    if name == "multinomial":
        return tensor.dim() - 1
    if _torch.has_tag(use.op, "nondeterministic_seeded"):
        return tensor.dim()
    if "batch_norm" in name:
        return 1
    return int(tensor is not use.named.get("weight")) if _PER_IMAGE.search(name) else None


def _shifts(use: Use, tensor: Tensor, tag: Rows) -> bool:
    """Padding at one end and cutting at the other keeps the size, and moves every row."""
    pair = 2 * (tensor.dim() - 1 - tag.axis)
    return any(use.named.get("pad", ())[pair : pair + 2])


def _is_bounded(use: Use, source: Tensor, tag: Rows, output: Tensor) -> bool:
    """Whether a slice could leave out entries. A selection is traced at its longest, so any end could."""
    end = use.named.get("end")
    return output.size(tag.axis) != source.size(tag.axis) or (tag.ragged and end is not None and end < 2**62)
