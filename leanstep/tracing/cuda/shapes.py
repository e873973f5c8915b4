"""Results of CUDA kernels for which torch's meta kernels are missing or differ."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leanstep.tracing.calls import Call, dense_meta, masked, meta_tensor
from leanstep.tracing.cuda import recurrence


def _gru_cell(call: Call) -> tuple[Tensor | None, ...]:
    rows, width = call["hx"].shape
    return dense_meta(call["hx"]), meta_tensor((rows, 5 * width), call["hx"].dtype)


def _gru_cell_backward(call: Call) -> tuple[Tensor | None, ...]:
    (rows, width), dtype = call["grad_hy"].shape, call["grad_hy"].dtype
    gates = [meta_tensor((rows, 3 * width), dtype) for _ in range(2)]
    biases = [meta_tensor((3 * width,), dtype) if call["has_bias"] else None for _ in range(2)]
    return *gates, dense_meta(call["grad_hy"]), *biases


def _rms_norm(call: Call) -> tuple[Tensor | None, ...]:
    source, dims = call["input"], len(call["normalized_shape"])
    statistics = (*source.shape[:-dims], *[1] * dims)
    return dense_meta(source), meta_tensor(statistics, torch.promote_types(source.dtype, torch.float32))


def _norm_backward(*names: str) -> Callable[[Call], Any]:
    return lambda call: masked(call, *(dense_meta(call[name]) for name in names))


def _softmax_backward(call: Call) -> Tensor:
    return meta_tensor(call["grad_output"].shape, call["input_dtype"])


def _efficient_attention_backward(call: Call) -> tuple[Tensor | None, ...]:
    """Each gradient has its own input's heads, which older meta kernels take from the query."""
    inputs, bias = (call[name] for name in ("query", "key", "value")), call["attn_bias"]
    gradients = [meta_tensor(t.transpose(1, 2).shape, t.dtype).transpose(1, 2) for t in inputs]
    if bias is None or not call["grad_input_mask"][3]:
        return *gradients, None
    *rows, width = bias.shape
    return *gradients, meta_tensor((*rows, width + -width % 16), bias.dtype)[..., :width]


RULES: dict[str, Callable[[Call], Any]] = {
    "log_sigmoid_forward": lambda call: (dense_meta(call["self"]), meta_tensor((0,), call["self"].dtype)),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _softmax_backward),
    "native_layer_norm_backward": _norm_backward("input", "weight", "bias"),
    "_scaled_dot_product_efficient_attention_backward": _efficient_attention_backward,
    "_cudnn_rnn": recurrence.forward_results,
    "_cudnn_rnn_backward": recurrence.backward_results,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _norm_backward("input", "weight"),
}
