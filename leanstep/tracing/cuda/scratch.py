"""What CUDA kernels and libraries allocate besides their results."""

import os
import re

import torch
from torch import Tensor

from leanstep.tracing import quantized
from leanstep.tracing.calls import Call, names, size_of
from leanstep.tracing.cuda import attention_scratch, convolutions, recurrence
from leanstep.tracing.cuda.reductions import staging_bytes
from leanstep.tracing.scratch import (
    COMMON_RULES,
    Rule,
    Scratch,
    blocks,
    copying,
    copying_images,
    dense_copies,
    layout_of,
    temporaries_like,
)
from leanstep.tracing.sparse import entries, is_sparse
from leanstep.tracing.target import Target
from leanstep.units import KIB, MIB

_USES_CUBLAS = names(
    "mm addmm addmm_ bmm baddbmm baddbmm_ addbmm mv addmv dot _addmm_activation _grouped_mm _trilinear",
    quantized.FOUR_BIT_PRODUCT,
)
ESTIMATES = {
    **quantized.ESTIMATES,
    "convolution": "cuDNN's workspaces for convolutions are estimated from measurements on an H100",
    "_cudnn_rnn": "cuDNN's memory for recurrent layers is estimated from measurements on an H100",
}
_INDEX = 8  # bytes
_FEW_INDICES = 3072  # an embedding's backward pass sorts more than these
_LONGEST_SORT_IN_PLACE = 4096


def libraries_of(call: Call) -> tuple[str, ...]:
    if call.name == "_cudnn_rnn" and call["dropout"] and call["train"]:
        return ("cuDNN dropout",)
    if call.name not in _USES_CUBLAS or call.is_sparse:
        return ()
    adds_bias = call.name in ("addmm", "_addmm_activation") and call.args[0].dim() == 1
    return ("cuBLAS", "cuBLASLt") if adds_bias else ("cuBLAS",)


def workspace_bytes(library: str, target: Target) -> int:
    """A library's lasting workspace. The environment gives cuBLAS's and cuBLASLt's in KiB."""
    if library == "cuDNN dropout":
        return 6336 * KIB
    if library == "cuBLASLt":
        is_shared = os.environ.get("TORCH_CUBLASLT_UNIFIED_WORKSPACE") == "1"
        size = os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
        return 0 if is_shared else int(size) * KIB if size.isdigit() else MIB
    if asked := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        return sum(int(size) * KIB * int(count) for size, count in asked)
    return 32 * MIB if target.capability[0] in (9, 10, 12) else 8 * MIB + 128 * KIB


def check_support(call: Call, target: Target) -> None:
    """Refuse what the card's cuBLAS would."""
    is_wide = call.name in _USES_CUBLAS and call.get("out_dtype") is torch.float32
    if is_wide and target.capability < (8, 0) and any(t.dtype is torch.bfloat16 for t in call.tensors):
        raise RuntimeError("A product of bf16 matrices into float32 needs compute capability 8.0 or higher.")


def _reduction(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    source, result = call.args[0], results[0]
    if len(call.tensors) > 1 + len(call.signature.outs):  # max(a, b) is no reduction
        return []
    # Only half precision is widened on the fly. Summing a mask copies it to int64 first.
    converts = call.name in ("sum", "mean", "prod") and source.dtype != result.dtype
    converts &= not (source.element_size() == 2 and result.dtype is torch.float32)
    keeps_index = results[-1].dtype is torch.int64 and call.name != "sum"
    accumulator = result.element_size() if call.name in ("amax", "amin") else max(4, result.element_size())
    if keeps_index or call.name.startswith(("var", "std")):
        accumulator = 16
    return blocks(
        source.numel() * result.element_size() * converts, staging_bytes(source, call.get("dim"), accumulator)
    )


def _cell_backward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return blocks(staging_bytes(results[0], 0, 4) * call["has_bias"])


def _batch_norm(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """An input in neither usual layout goes through a general reduction, in fp32."""
    source = call["input"]
    if not call["training"] or source.is_contiguous(memory_format=layout_of(source)):
        return []
    staging = staging_bytes(source, [0, *range(2, source.dim())], 16)
    return blocks(source.numel() * 4 * (source.element_size() == 2), staging)


def _masked_select(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return blocks(results[0].numel() * max(t.dim() for t in call.tensors) * _INDEX)


def _masked_scatter(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return blocks(call["self"].numel() * _INDEX)  # a running count of the mask


def _scan(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    source = call["self"]
    return blocks(size_of(results[0]) * (source.dtype != results[0].dtype or not source.is_contiguous()))


def _sorted_indices(count: int) -> tuple[int, ...]:
    """Keys and positions before and after a radix sort, and its double buffer."""
    return (*[count * _INDEX] * 3, 2 * count * _INDEX)


def _partial_gradients(count: int, rows: int, gradient: Tensor) -> int:
    """Up to ten equal indices share one fp32 row."""
    return (count // 10 + min(count, rows)) * gradient.shape[-1] * 4


def _embedding_backward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    gradient, count = call["grad_output"], call["indices"].numel()
    if count <= _FEW_INDICES and not call["scale_grad_by_freq"]:
        return dense_copies([gradient])
    partial = _partial_gradients(count, call["num_weights"], gradient)
    return dense_copies([gradient]) + blocks(*[count * _INDEX] * 3, partial)


def _embedding_bag_backward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    count = call["indices"].numel()
    return blocks(*[count * _INDEX] * 3, _partial_gradients(count, call["num_weights"], call["grad"]))


def _index_put(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    indices = [index for index in call["indices"] if index is not None]
    if not call["accumulate"] or not indices:
        return []
    source, values = call["self"], call["values"]
    has_mask = any(index.dtype is torch.bool for index in indices)
    count = len(values) if has_mask and values.dim() else max(index.numel() for index in indices)
    return dense_copies([source, values]) + blocks(count * _INDEX, *_sorted_indices(count))


def _long_sort(keys: Tensor, *, is_one_row: bool) -> tuple[int, ...]:
    """Positions, a radix sort's double buffer, and for several rows a second copy of both."""
    positions = keys.numel() * _INDEX
    return (positions, positions + size_of(keys), *(() if is_one_row else (positions, size_of(keys))))


def _sort(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    source = call["self"]
    if not source.dim() or source.shape[call["dim"]] <= _LONGEST_SORT_IN_PLACE:
        return []
    is_one_row = source.numel() == source.shape[call["dim"]]
    return dense_copies([source]) + blocks(*_long_sort(source, is_one_row=is_one_row))


def _topk(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    values, count = results[0], call["k"]
    if call["sorted"] and count > _LONGEST_SORT_IN_PLACE:
        return blocks(values.numel() * _INDEX, size_of(values), *_long_sort(values, is_one_row=False))
    is_long = call["self"].dim() and call["self"].shape[call["dim"]] >= 400
    return blocks(values.numel() // max(count, 1) * 1536 * is_long)  # counts of digits, for each row


def _ctc_backward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return blocks(size_of(call["log_alpha"]), size_of(call["log_alpha"]) // 2)


def _upsample_backward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    gradient = call["grad_output"]
    return dense_copies([gradient], layout_of(gradient)) if gradient.shape != results[0].shape else []


def _fft(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return blocks(size_of(call["self"]) * (call.name == "_fft_c2r"))  # cuFFT overwrites its input


def _sparse_scratch(call: Call, results: list[Tensor]) -> list[Scratch]:
    matrix = next(tensor for tensor in call.tensors if is_sparse(tensor))
    if call.name in ("_coalesce", "_to_sparse_csr", "sparse_mask"):
        return blocks(*_sorted_indices(entries(matrix))) * (matrix.is_sparse and not matrix.is_coalesced())
    if call.name not in ("mm", "addmm", "_sparse_addmm") or is_sparse(results[0]):
        return []
    if not matrix.is_sparse:  # a transposed CSR matrix is converted back
        converted = (
            entries(matrix) * (2 * _INDEX + matrix.element_size()) * (matrix.layout is torch.sparse_csc)
        )
        return blocks(converted, size_of(results[0]) * (call.name == "mm"))
    # cuSPARSE gets a coalesced copy with 32-bit indices, and writes a transposed result.
    count, result = entries(matrix), size_of(results[0])
    copy = count * (2 * _INDEX + matrix.element_size()) * (not matrix.is_coalesced())
    return blocks(copy, 2 * 4 * count, result, result * (call.name == "mm"))


_RULES: dict[str, Rule] = {
    **COMMON_RULES,
    **quantized.SCRATCH,
    **attention_scratch.RULES,
    **dict.fromkeys(
        names(
            "sum mean prod amax amin max min argmax argmin var std var_mean std_mean linalg_vector_norm",
        ),
        _reduction,
    ),
    **dict.fromkeys(("cumsum", "cumprod"), _scan),
    **dict.fromkeys(("index_put", "index_put_", "_index_put_impl_"), _index_put),
    **dict.fromkeys(("_fft_c2r", "_fft_r2c", "_fft_c2c"), _fft),
    "convolution": convolutions.forward_scratch,
    "convolution_backward": convolutions.backward_scratch,
    "_cudnn_rnn": recurrence.forward_scratch,
    "_cudnn_rnn_backward": recurrence.backward_scratch,
    "_softmax_backward_data": temporaries_like("grad_output"),  # the gradient times the output
    "embedding_dense_backward": _embedding_backward,
    "sort": _sort,
    "topk": _topk,
    "masked_select": _masked_select,
    "masked_scatter": _masked_scatter,
    "native_batch_norm": _batch_norm,
    "_embedding_bag_backward": _embedding_bag_backward,
    "_thnn_fused_lstm_cell_backward_impl": _cell_backward,
    "_thnn_fused_gru_cell_backward": _cell_backward,
    "_ctc_loss_backward": _ctc_backward,
    "upsample_bilinear2d_backward": _upsample_backward,
    "upsample_nearest2d_backward": _upsample_backward,
    "_fused_rms_norm": copying("input"),
    "_fused_rms_norm_backward": copying("input", "grad_out"),
    "avg_pool2d": copying_images("self"),
}


def scratch_of(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    if call.is_sparse:
        return _sparse_scratch(call, results)
    rule = _RULES.get(call.name)
    return rule(call, results, target) if rule else []
