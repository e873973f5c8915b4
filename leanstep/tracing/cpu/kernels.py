"""The results and scratch memory of CPU kernels, where torch's meta kernels do not tell."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from leanstep import _torch
from leanstep.tracing import quantized
from leanstep.tracing.calls import Call, dense_meta, masked, names, size_of
from leanstep.tracing.cpu import onednn
from leanstep.tracing.scratch import (
    COMMON_RULES,
    Rule,
    Scratch,
    blocks,
    converted,
    copying,
    copying_images,
    dense_copies,
    layout_of,
    temporaries_like,
)
from leanstep.tracing.sparse import entries, is_sparse
from leanstep.tracing.target import Target

_INDEX, _FP32 = 8, 4
_TAKE_ANY_DTYPES = names("masked_fill masked_fill_ clone copy_ fill_ _to_copy")


def _reduction(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """The input is converted first. Half precision goes to fp32 for a mean, or for a scattered sum."""
    source, result = call.args[0], results[0]
    dims = sorted(dim % max(source.dim(), 1) for dim in call.get("dim") or ()) if call.name != "prod" else []
    is_scattered = bool(dims) and dims[-1] - dims[0] >= len(dims)
    if result.element_size() == 2 and result.is_floating_point() and (call.name == "mean" or is_scattered):
        return blocks(source.numel() * _FP32, result.numel() * _FP32)
    return blocks(source.numel() * result.element_size() * (source.dtype != result.dtype))


def _scan(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return blocks(size_of(results[0]) * (call["self"].dtype != results[0].dtype))


def _in_fp32(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    result = results[0]
    return blocks(result.numel() * _FP32 * (result.dtype in (torch.float16, torch.bfloat16)))


def _batch_norm_backward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return blocks(size_of(call["input"]) * call["output_mask"][0])  # it is allocated twice


def _group_sums(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """Two sums for each channel of each row, which on flat features outweigh the input."""
    copies = dense_copies([call["grad_out"]], layout_of(call["input"]))
    return copies + blocks(*[call["N"] * call["C"] * _FP32] * 2)


def _gelu_backward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    through_onednn = call["approximate"] == "none" and call["self"].is_contiguous()
    return dense_copies([call["grad_output"]] * through_onednn)


def _upsample(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """Small images go through the channels-last kernel."""
    is_small = sum(results[0].shape[-2:]) <= 128
    return dense_copies([call["self"], results[0]] * is_small, torch.channels_last)


def _attention_backward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return dense_copies([call["grad_out"]] * (call["grad_out"].stride(-1) != 1)) + _attention(
        call, results, target
    )


def _sort(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    source = call["self"]
    return blocks(source.shape[call["dim"]] * _INDEX if source.dim() else 0)


def _attention(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """Each thread holds a tile of scores, and in backward of their gradients too."""
    queries, keys = call["query"].shape[2], call["key"].shape[2]
    tile = min(queries, 256 if queries >= 768 else 64 if queries >= 192 else 32) * min(keys, 512)
    return blocks(target.threads * tile * _FP32 * (2 if "backward" in call.name else 1))


def _pointwise(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """The CPU converts operands to their common dtype, where CUDA converts as it reads."""
    if call.name in _TAKE_ANY_DTYPES or not results:
        return []
    operands = [t for t in call.tensors[: len(call.tensors) - len(call.signature.outs)] if t.dim()]
    dtype = functools.reduce(torch.promote_types, (t.dtype for t in operands), results[0].dtype)
    is_narrowed = call.signature.is_in_place and dtype != results[0].dtype
    return blocks(*converted(operands, dtype), results[0].numel() * dtype.itemsize * is_narrowed)


def _sparse_scratch(call: Call, results: list[Tensor]) -> list[Scratch]:
    matrix = next(tensor for tensor in call.tensors if is_sparse(tensor))
    count = entries(matrix)
    if call.name == "_coalesce":
        return blocks(4 * count * _INDEX)
    if call.name not in ("mm", "addmm", "_sparse_addmm") or is_sparse(results[0]):
        return []
    copies = {torch.sparse_csr: count * 4, torch.sparse_csc: count * (3 * _INDEX + matrix.element_size())}
    return blocks(copies.get(matrix.layout, 0), size_of(results[0]) * (call.name == "mm"))


def _group_norm_backward(call: Call) -> tuple[Tensor | None, ...]:
    """Under autocast the weights are wider than the input, which torch's meta kernel gets wrong."""
    weight = call["weight"]
    return masked(
        call, torch.empty_like(call["input"], device="meta"), dense_meta(weight), dense_meta(weight)
    )


_PROBES: dict[str, Callable[[Tensor], Tensor]] = {
    "mse_loss": lambda x: functional.mse_loss(x, x),
    "smooth_l1_loss": lambda x: functional.smooth_l1_loss(x, x),
    "soft_margin_loss": lambda x: functional.soft_margin_loss(x, x),
    "binary_cross_entropy": lambda x: functional.binary_cross_entropy(x, x),
    "col2im": lambda x: functional.fold(x, 3, 2),
}


def has_exact_storage(name: str) -> bool:
    """Whether one of the kernels that keep too large a storage in older torch has stopped doing so."""
    return name in _PROBES and _probe(name)


@functools.cache
def _probe(name: str) -> bool:
    with _torch.unobserved(), torch.autocast("cpu", enabled=False):
        result = _PROBES[name](torch.ones(4, 4, device="cpu"))
        return result.untyped_storage().nbytes() == size_of(result)


ESTIMATES = {
    "convolution": "The copies inside CPU convolutions are estimated, and depend on the processor",
    "mkldnn_rnn_layer": "The workspace of LSTM layers on the CPU is estimated",
}
SHAPES: dict[str, Callable[[Call], Any]] = {
    "mkldnn_rnn_layer": onednn.lstm_results,
    "native_group_norm_backward": _group_norm_backward,
}
_RULES: dict[str, Rule] = {
    **COMMON_RULES,
    **quantized.SCRATCH,
    **dict.fromkeys(names("sum mean prod"), _reduction),
    **dict.fromkeys(names("cumsum cumprod"), _scan),
    **dict.fromkeys(names("gather scatter scatter_ scatter_add scatter_add_ scatter_reduce"), _in_fp32),
    **dict.fromkeys(names("mkldnn_rnn_layer mkldnn_rnn_layer_backward"), onednn.lstm_scratch),
    "convolution": onednn.convolution_scratch,
    "convolution_backward": onednn.convolution_backward_scratch,
    "native_batch_norm_backward": _batch_norm_backward,
    "sort": _sort,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "upsample_nearest2d_backward": copying_images("grad_output"),
    "upsample_bilinear2d_backward": copying_images("grad_output"),
    **dict.fromkeys(names("upsample_nearest2d upsample_bilinear2d"), _upsample),
    "native_group_norm_backward": _group_sums,
    "gelu_backward": _gelu_backward,
    "col2im": copying("self"),
    "_ctc_loss_backward": temporaries_like("log_alpha"),
    "_embedding_bag_backward": temporaries_like("indices", 3),
}


def scratch_of(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    if call.is_sparse:
        return _sparse_scratch(call, results)
    rule = _RULES.get(call.name, _pointwise if call.signature.is_pointwise else None)
    return rule(call, results, target) if rule else []
