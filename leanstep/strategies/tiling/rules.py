"""Which operators are independent along which axes. One that is not listed is never tiled.

A rule is asked for a tile of a result, and answers with the tile of each input that this takes.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leanstep.strategies.tiling import sums
from leanstep.strategies.tiling.operations import Axis, Operation, Slicing, Tile

# None: not along this axis. A number n: only along a factor of it, with the rows split as n x the rest.
Rule = Callable[[Operation, int, Axis], Slicing | int | None]
_RULES: dict[str, Rule] = {}
RESHAPES = frozenset({"view", "reshape", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"})
ELEMENTWISE_LOSSES = (
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss "
    "binary_cross_entropy binary_cross_entropy_with_logits"
)


def has_rule(operation: Operation) -> bool:
    named = operation.named
    if named.get("generator") is not None or named.get("sparse") or named.get("scale_grad_by_freq"):
        return False
    if "batch_norm" in operation.name and named.get("training"):
        return False
    if operation.name in RESHAPES and "dtype" in named:
        return False
    return _rule(operation) is not None


def axes_of(operation: Operation, index: int) -> list[Axis]:
    """Those that are worth asking about, for a result that is wanted whole."""
    sizes = enumerate(operation.results[index].shape)
    summed = ((~place, size) for place, size in enumerate(sums.summed_sizes(operation)))
    return [Axis(dim, size) for dim, size in (*sizes, *summed) if size > 1]


def slicing(operation: Operation, index: int, axis: Axis) -> Slicing | int | None:
    if (index, axis) not in operation.slicings:
        rule = sums.partial_result if axis.dim < 0 else _rule(operation)
        operation.slicings[index, axis] = rule and rule(operation, index, axis)
    return operation.slicings[index, axis]


def _rule(operation: Operation) -> Rule | None:
    if operation.op.namespace != "aten":
        return None
    is_pointwise = torch.Tag.pointwise in operation.op.tags
    return _pointwise if is_pointwise else _RULES.get(operation.name)


def _for(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _broadcast(axis: Axis, result: tuple[int, ...], shape: tuple[int, ...]) -> Axis | None:
    dim = axis.dim - (len(result) - len(shape))
    return axis.at(dim) if dim >= 0 and shape[dim] > 1 else None


def _dims(operation: Operation, rank: int) -> list[int]:
    dims = operation.named.get("dim", operation.named.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % max(rank, 1) for dim in dims)


@_for("_to_copy clone detach alias where masked_fill fill floor_divide native_dropout bernoulli")
@_for("gelu softplus leaky_relu elu celu hardtanh hardswish hardsigmoid mish silu _prelu_kernel")
@_for(f"log_sigmoid_forward {ELEMENTWISE_LOSSES}")
def _pointwise(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    result = operation.results[index].shape
    if result != torch.broadcast_shapes(*(layout.shape for layout in operation.inputs)):
        return None
    return Slicing(tuple(_broadcast(axis, result, layout.shape) for layout in operation.inputs))


@_for("full ones rand randn expand")
def _sized(operation: Operation, index: int, axis: Axis) -> Slicing:
    result = operation.results[0].shape
    return Slicing(
        tuple(_broadcast(axis, result, layout.shape) for layout in operation.inputs),
        lambda tensors, tile: operation.call(tensors, size=axis.shape_of(result, tile)),
    )


@_for("eye")
def _identity(operation: Operation, index: int, axis: Axis) -> Slicing:
    shape, _, dtype = operation.results[0]

    def run(_: list[Tensor], tile: Tile) -> Tensor:
        places = [torch.arange(size, device=operation.named.get("device")) for size in shape]
        places[axis.dim] = axis.take(places[axis.dim].view([-1, 1] if axis.dim == 0 else [1, -1]), tile)
        return (places[0].view(-1, 1) == places[1].view(1, -1)).to(dtype)

    return Slicing((), run)


@_for(" ".join(RESHAPES))
def _reshape(operation: Operation, index: int, axis: Axis) -> Slicing | int | None:
    result = operation.results[0].shape
    first = math.prod(result[: axis.dim]) * axis.outer
    last, before = first * axis.length, 1
    for dim, size in enumerate(operation.inputs[0].shape):
        after = before * size
        if first % before == 0 and after % last == 0:
            source = Axis(dim, axis.length, first // before, after // last, axis.offset)
            return Slicing((source,), lambda tensors, tile: tensors[0].reshape(axis.shape_of(result, tile)))
        if first < after < last and after % first == 0 and last % after == 0:
            return after // first
        before = after
    return None


@_for("t transpose permute")
def _permutation(operation: Operation, index: int, axis: Axis) -> Slicing:
    named, rank = operation.named, len(operation.inputs[0].shape)
    order = list(named.get("dims", range(rank)))
    if "dims" not in named:
        first, second = named.get("dim0", 0), named.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return Slicing((axis.at(order[axis.dim] % rank),))


@_for("slice")
def _slice(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    named, shape = operation.named, operation.inputs[0].shape
    if axis.dim != named["dim"] % len(shape):
        return Slicing((axis,))
    size = shape[axis.dim]
    start, stop, step = slice(named["start"], named["end"], named["step"]).indices(size)
    if (start, stop, step) != (0, size, 1):
        if step != 1 or axis.outer > 1 or start % axis.inner or size % axis.inner:
            return None
        axis = axis._replace(length=size // axis.inner, offset=axis.offset + start // axis.inner)
    return Slicing((axis,), lambda tensors, _: tensors[0])


@_for("diagonal")
def _diagonal(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    named, shape = operation.named, operation.inputs[0].shape
    if len(shape) != 2 or shape[0] != shape[1] or named["offset"] or axis.outer > 1:
        return None
    return Slicing(
        (axis,), lambda tensors, tile: tensors[0].diagonal((axis.offset + tile.start) * axis.inner)
    )


@_for("select sum nansum mean prod amax amin max min argmax argmin any all logsumexp")
@_for("var std var_mean std_mean linalg_vector_norm norm")
def _reduction(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    rank = len(operation.inputs[0].shape)
    reduced = _dims(operation, rank)
    kept = [dim for dim in range(rank) if operation.named.get("keepdim") or dim not in reduced]
    return None if kept[axis.dim] in reduced else Slicing((axis.at(kept[axis.dim]),))


@_for("_softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp sort topk flip roll glu")
@_for("cat slice_scatter")
def _along(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    rank = len(operation.results[index].shape)
    if axis.dim in _dims(operation, rank):
        return None
    # cat skips empty tensors of another rank.
    return Slicing(tuple(axis if len(layout.shape) == rank else None for layout in operation.inputs))


@_for("stack select_scatter")
def _stacked(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    rank = len(operation.results[0].shape)
    if axis.dim == (new := operation.named["dim"] % rank):
        return None
    part = axis.at(axis.dim - (axis.dim > new))
    return Slicing(tuple(axis if len(layout.shape) == rank else part for layout in operation.inputs))


@_for("repeat")
def _repeat(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    source = _broadcast(axis, operation.results[0].shape, operation.inputs[0].shape)
    return Slicing((source,)) if operation.named["repeats"][axis.dim] == 1 else None


@_for("constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d")
def _padding(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    padded = len(operation.named["pad" if "pad" in operation.named else "padding"]) // 2
    return Slicing((axis,)) if axis.dim < len(operation.inputs[0].shape) - padded else None


@_for("mm addmm bmm baddbmm mv")
def _product(operation: Operation, index: int, axis: Axis) -> Slicing:
    result = operation.results[0].shape
    is_column = axis.dim == len(result) - 1 and operation.name != "mv"
    is_batch = axis.dim < len(result) - 2
    axes = (None if is_column else axis, axis if is_column or is_batch else None)
    added = [_broadcast(axis, result, layout.shape) for layout in operation.inputs[:-2]]
    return Slicing((*added, *axes))


@_for("_cdist_forward _euclidean_dist")
def _distances(operation: Operation, index: int, axis: Axis) -> Slicing:
    result = operation.results[0].shape
    if axis.dim < len(result) - 2:
        return Slicing(tuple(_broadcast(axis, result, layout.shape) for layout in operation.inputs))
    left, right = (axis.at(len(layout.shape) - 2) for layout in operation.inputs)
    return Slicing((None, right) if axis.dim == len(result) - 1 else (left, None))


@_for("native_layer_norm _fused_rms_norm")
def _trailing_norm(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    leading = len(operation.shape("input")) - len(operation.named["normalized_shape"])
    return operation.slicing({"input": axis}) if axis.dim < leading else None


@_for("native_group_norm")
def _group_norm(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    def run(tensors: list[Tensor], _: Tile) -> Tensor:
        return operation.result(index, [tensors[0].contiguous(), *tensors[1:]], N=len(tensors[0]))

    return None if axis.dim else operation.slicing({"input": axis}, run=run)


@_for("convolution native_batch_norm cudnn_batch_norm _native_batch_norm_legit_no_training")
@_for("max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d")
@_for("_adaptive_avg_pool3d adaptive_max_pool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d")
@_for("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d")
def _by_sample(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    if axis.dim or (index and "batch_norm" in operation.name):
        return None

    def run(tensors: list[Tensor], _: Tile) -> Tensor:
        return operation.result(index, [tensors[0].contiguous(), *tensors[1:]])

    is_strict = operation.name == "cudnn_batch_norm"  # it raises on other layouts
    return Slicing((axis, *[None] * (len(operation.inputs) - 1)), run if is_strict else None)


@_for("tril triu")
def _triangle(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    rank = len(operation.inputs[0].shape)
    if axis.dim < rank - 2:
        return Slicing((axis,))

    def run(tensors: list[Tensor], tile: Tile) -> Tensor:
        start = (axis.offset + tile.start) * axis.inner
        shift = start if axis.dim == rank - 2 else -start
        return operation.call(tensors, diagonal=operation.named["diagonal"] + shift)

    return Slicing((axis,), run) if axis.outer == 1 else None


@_for("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu")
@_for("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _attention(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    result, named = operation.results[0].shape, operation.named
    if axis.dim == 2 and not index and not named["is_causal"]:
        # A mask for each query, as of packed sequences, is the one thing here that grows with the square.
        mask = "attn_mask" if "attn_mask" in named else "attn_bias"
        has_rows = operation.slot(mask) is not None and operation.shape(mask)[-2:-1] == result[2:3]
        rows = has_rows and axis.at(len(operation.shape(mask)) - 2)
        return operation.slicing({"query": axis, mask: rows}) if rows else None
    if axis.dim or index > 1:
        return None
    return Slicing(tuple(_broadcast(axis, result, layout.shape) for layout in operation.inputs))


@_for("nll_loss_forward nll_loss2d_forward")
def _label_loss(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    if index or operation.named["reduction"]:
        return None

    def run(tensors: list[Tensor], _: Tile) -> Tensor:
        return operation.result(0, [tensor.contiguous() for tensor in tensors])

    return operation.slicing({"self": axis.at(axis.dim + (axis.dim > 0)), "target": axis}, run=run)


@_for("embedding")
def _embedding(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    return operation.slicing({"indices": axis}) if axis.dim < len(operation.shape("indices")) else None


@_for("index_select")
def _index_select(operation: Operation, index: int, axis: Axis) -> Slicing:
    picks = axis.dim == operation.named["dim"] % len(operation.shape("self"))
    return operation.slicing({"index": axis.at(0)} if picks else {"self": axis})


@_for("gather")
def _gather(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    source, result = operation.shape("self"), operation.results[0].shape
    if operation.named["sparse_grad"] or len(source) != len(result):
        return None
    if axis.dim == operation.named["dim"] % len(source):
        return operation.slicing({"index": axis})
    return Slicing((axis, axis)) if source[axis.dim] == result[axis.dim] else None


@_for("scatter scatter_add scatter_reduce index_add index_fill")
def _scatter(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    result = operation.results[0].shape
    if axis.dim == operation.named["dim"] % len(result):
        return None
    names = ("self", "source") if operation.name.startswith("index") else ("self", "index", "src")
    given = [name for name in names if operation.slot(name) is not None]
    alike = all(operation.shape(name)[axis.dim :][:1] == result[axis.dim :][:1] for name in given)
    return operation.slicing(dict.fromkeys(given, axis)) if alike else None


@_for("index")
def _index(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    indexed = [dim for dim, slot in enumerate(operation.named["indices"]) if slot is not None]
    if indexed[-1] - indexed[0] >= len(indexed):
        return None
    indices = [layout.shape for layout in operation.inputs[1:]]
    picked, place = tuple(torch.broadcast_shapes(*indices)), axis.dim - indexed[0]
    if 0 <= place < len(picked):
        return Slicing((None, *(_broadcast(axis.at(place), picked, shape) for shape in indices)))
    source = axis if place < 0 else axis.at(axis.dim - len(picked) + len(indexed))
    return Slicing((source, *[None] * len(indices)))


@_for("index_put")
def _index_put(operation: Operation, index: int, axis: Axis) -> Slicing | None:
    indices: list[Any] = operation.named["indices"]
    is_free = axis.dim >= len(indices) or indices[axis.dim] is None
    return (
        operation.slicing({"self": axis}) if is_free and math.prod(operation.shape("values")) == 1 else None
    )
