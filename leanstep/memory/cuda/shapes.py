"""Results of CUDA kernels for which torch's meta kernels are missing or differ."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep.memory.calls import Call

_LSTM, _GRU = 2, 3


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else _empty(tensor.shape, tensor.dtype)


def rnn_units(call: Call) -> int:
    """Hidden values that one layer computes, over all steps, rows and directions."""
    tokens = call["input"].numel() // call["input"].shape[-1]
    return tokens * call["hidden_size"] * (2 if call["bidirectional"] else 1)


def _rnn_reserve(call: Call) -> int:
    per_unit = {_LSTM: 5, _GRU: 5}.get(call["mode"], 1)
    layers, size = call["num_layers"], call["input"].element_size()
    return rnn_units(call) * size * (layers * per_unit + layers - 1)


def _rnn(call: Call) -> tuple[Tensor | None, ...]:
    source = call["input"]
    width = (call["proj_size"] or call["hidden_size"]) * (2 if call["bidirectional"] else 1)
    if call["batch_first"] and not call["batch_sizes"]:
        output = _empty((source.shape[1], source.shape[0], width), source.dtype).transpose(0, 1)
    else:
        output = _empty((*source.shape[:-1], width), source.dtype)
    nothing = _empty((0,), source.dtype)
    reserve = _empty((_rnn_reserve(call) if call["train"] else 0,), torch.uint8)
    return output, _like(call["hx"]), nothing if call["cx"] is None else _like(call["cx"]), reserve, nothing


def _rnn_backward(call: Call) -> tuple[Any, ...]:
    source, weights = call["input"], call["weight"]
    grad_input = _like(source)
    if call["batch_first"] and not call["batch_sizes"]:
        grad_input = _empty(source.transpose(0, 1).shape, source.dtype).transpose(0, 1)
    grads: list[Tensor] = []
    if call["output_mask"][3]:
        sizes = [weight.numel() for weight in weights]
        flat, starts = _empty((sum(sizes),), source.dtype), itertools.accumulate(sizes, initial=0)
        grads = [flat[at : at + w.numel()].view(w.shape) for w, at in zip(weights, starts, strict=False)]
    return grad_input, _like(call["hx"]), _like(call["cx"]), grads


def _gru_cell(call: Call) -> tuple[Tensor | None, ...]:
    rows, width = call["hx"].shape
    return _like(call["hx"]), _empty((rows, 5 * width), call["hx"].dtype)


def _gru_cell_backward(call: Call) -> tuple[Tensor | None, ...]:
    (rows, width), dtype = call["grad_hy"].shape, call["grad_hy"].dtype
    gates = [_empty((rows, 3 * width), dtype) for _ in range(2)]
    biases = [_empty((3 * width,), dtype) if call["has_bias"] else None for _ in range(2)]
    return *gates, _like(call["grad_hy"]), *biases


def _rms_norm(call: Call) -> tuple[Tensor | None, ...]:
    source, dims = call["input"], len(call["normalized_shape"])
    statistics = (*source.shape[:-dims], *[1] * dims)
    return _like(source), _empty(statistics, torch.promote_types(source.dtype, torch.float32))


def _rms_norm_backward(call: Call) -> tuple[Tensor | None, ...]:
    wanted = zip((call["input"], call["weight"]), call["output_mask"], strict=True)
    return tuple(_like(tensor) if is_wanted else None for tensor, is_wanted in wanted)


RULES: dict[str, Callable[[Call], Any]] = {
    "_cudnn_rnn": _rnn,
    "_cudnn_rnn_backward": _rnn_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
}
