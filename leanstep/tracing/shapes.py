"""The shapes of an operator's results, from torch's meta kernels and from rules where those fall short."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.tracing import quantized
from leanstep.tracing.calls import Call, dense_meta, mapped, masked, meta_tensor, names
from leanstep.tracing.cpu import kernels as cpu_kernels
from leanstep.tracing.cuda import shapes as cuda_shapes
from leanstep.tracing.fakes import empty_maker, fake_storage
from leanstep.tracing.scratch import layout_of
from leanstep.tracing.target import Target

_LARGEST_CACHE = 100_000
_META = torch.device("meta")
_LIKE_SELF = names(
    "_logcumsumexp _standard_gamma _standard_gamma_grad _sample_dirichlet _masked_softmax",
    "multi_margin_loss_backward multilabel_margin_loss_backward fractional_max_pool3d_backward",
)
_FOREACH_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum"}


class ResultLayout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    storage_bytes: int
    storage: int  # results with the same number share a storage


class Argument(NamedTuple):
    """A result that is one of the call's own tensors."""

    position: int


class Results(NamedTuple):
    template: Any
    layouts: tuple[ResultLayout, ...]


def meta_like(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        return meta_tensor(tensor.shape, tensor.dtype)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def run_on_meta(call: Call) -> Any:
    return call.run_on(meta_like, **_meta_options(call))


def _meta_options(call: Call) -> dict[str, Any]:
    position = call.signature.positions.get("device", -1)
    return {"device": _META} if position >= len(call.args) else {}


def _foreach(call: Call) -> Any:
    """Meta kernels for lists are slow, and these results are simple."""
    first = call.args[0] if isinstance(call.args[0], list) else call.args[1]
    if call.name in _FOREACH_REDUCTIONS:
        return [meta_tensor((), call.get("dtype") or t.dtype) for t in first]
    return [torch.empty_like(t, device=_META) for t in first]


def _like(name: str) -> Callable[[Call], Tensor | None]:
    return lambda call: dense_meta(call[name])


def _product_with_dtype(call: Call) -> Tensor:
    left, right = call.tensors[-2:]
    shape = torch.matmul(meta_like(left), meta_like(right)).shape
    return meta_tensor(shape, call["out_dtype"])


def _grouped_product(call: Call) -> Tensor:
    """torch's meta kernel takes bf16 only, though the real ones fall back to a loop."""
    left, right, offsets = call["self"], call["mat2"], call["offs"]
    groups = (len(offsets),) if left.dim() == right.dim() == 2 else ()
    if left.dim() == right.dim() == 3:
        groups = (len(left),)
    shape = (*groups, left.shape[-2], right.shape[-1])
    return meta_tensor(shape, call["out_dtype"] or left.dtype)


def _convolution(call: Call) -> Tensor:
    """torch's meta kernel forgets that channels stay last."""
    return run_on_meta(call).contiguous(memory_format=layout_of(call["input"], call["weight"]))


def _convolution_backward(call: Call) -> tuple[Tensor | None, ...]:
    source, weight, gradient = call["input"], call["weight"], call["grad_output"]
    layout = layout_of(source, weight)
    laid_out = (
        torch.empty(t.shape, dtype=t.dtype, device=_META, memory_format=layout) for t in (source, weight)
    )
    return masked(call, *laid_out, meta_tensor(gradient.shape[1:2], gradient.dtype))


def _unreduced_loss(call: Call) -> Tensor:
    """Some losses write each element's loss and then shrink that tensor, which keeps its storage."""
    source, goal = call.args[:2]
    shape = torch.broadcast_shapes(source.shape, goal.shape)
    each = meta_tensor(shape, torch.promote_types(source.dtype, goal.dtype))
    return each.as_strided((), ()) if call["reduction"] and each.numel() else each


def _folded_patches(call: Call) -> Tensor:
    """col2im starts from a tensor as large as its input, and keeps that storage."""
    source = call["self"]
    shape = (*source.shape[:-2], source.shape[-2] // math.prod(call["kernel_size"]), *call["output_size"])
    count = math.prod(shape)
    return torch.empty(max(count, source.numel()), dtype=source.dtype, device="meta")[:count].view(shape)


_RULES: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(names("mse_loss smooth_l1_loss soft_margin_loss binary_cross_entropy"), _unreduced_loss),
    **dict.fromkeys(_LIKE_SELF, _like("self")),
    "_dirichlet_grad": _like("x"),
    "col2im": _folded_patches,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "_ctc_loss_backward": _like("log_probs"),
    "_grouped_mm": _grouped_product,
    **quantized.SHAPES,
}


def _rule_for(call: Call, target: Target) -> Callable[[Call], Any] | None:
    if call.name.startswith("_foreach") and not call.signature.written:
        return _foreach
    if call.name in ("mm", "addmm", "bmm", "baddbmm") and call.get("out_dtype") and not call.signature.outs:
        return _product_with_dtype
    if not target.is_cuda and cpu_kernels.has_exact_storage(call.name):
        return None
    own = cuda_shapes.RULES if target.is_cuda else cpu_kernels.SHAPES
    return own.get(call.name) or _RULES.get(call.name)


def describe(result: Any, arguments: list[Tensor]) -> Results:
    """Reduce tensors to their layouts."""
    positions = {id(tensor): index for index, tensor in enumerate(arguments)}
    storages: dict[torch.UntypedStorage, int] = {}
    layouts: list[ResultLayout] = []

    def reduce(tensor: Tensor) -> Argument | ResultLayout:
        if id(tensor) in positions:
            return Argument(positions[id(tensor)])
        storage = tensor.untyped_storage()
        number = storages.setdefault(storage, len(storages))
        offset = int(tensor.storage_offset())
        layouts.append(
            ResultLayout(tensor.shape, tensor.stride(), offset, tensor.dtype, storage.nbytes(), number)
        )
        return layouts[-1]

    return Results(mapped(reduce, result), tuple(layouts))


def _work_out(call: Call, target: Target) -> Results:
    if rule := _rule_for(call, target):
        return describe(rule(call), [])
    stand_ins = {id(tensor): meta_like(tensor) for tensor in call.tensors}
    result = call.run_on(lambda tensor: stand_ins[id(tensor)], **_meta_options(call))
    returns_arguments = call.signature.written and not call.signature.outs
    return describe(result, [stand_ins[id(tensor)] for tensor in call.tensors] if returns_arguments else [])


_caches: dict[bool, dict[Any, Results]] = {False: {}, True: {}}


def results_of(call: Call, target: Target) -> Results:
    cache = _caches[target.is_cuda]
    key = call.key if call.tensors else (call.key, torch.get_default_dtype())
    if call.name == "mkldnn_rnn_layer":
        key = (key, torch.is_grad_enabled())  # it keeps nothing otherwise
    results = cache.get(key)
    if results is None:
        if len(cache) > _LARGEST_CACHE:
            cache.clear()
        results = cache[key] = _work_out(call, target)
    return results


def fakes_for(results: Results, arguments: list[Tensor]) -> Any:
    if type(only := results.template) is ResultLayout:
        shape, stride, offset, dtype, size, _ = only
        return empty_maker(dtype)().set_(fake_storage(size), offset, shape, stride)
    return _built(results.template, arguments, {})


def _built(value: Any, arguments: list[Tensor], storages: dict[int, torch.UntypedStorage]) -> Any:
    kind = type(value)
    if kind is ResultLayout:
        storage = storages.get(value.storage)
        if storage is None:
            storage = storages[value.storage] = fake_storage(value.storage_bytes)
        return empty_maker(value.dtype)().set_(storage, value.offset, value.shape, value.stride)
    if kind is Argument:
        return arguments[value.position]
    return kind([_built(item, arguments, storages) for item in value]) if kind in (tuple, list) else value
