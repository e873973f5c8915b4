"""cuDNN's recurrent layers: their results, the reserve kept for backward, and their workspace.

cuDNN publishes no formulas for the last two, so these are from measurement.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from leanstep.memory.calls import Call, dense_meta, meta_tensor
from leanstep.memory.scratch import Scratch, blocks
from leanstep.memory.target import Target

_LSTM, _GRU = 2, 3


def _units(call: Call) -> int:
    """Hidden values that one layer computes, over all steps, rows and directions."""
    tokens = call["input"].numel() // call["input"].shape[-1]
    return tokens * call["hidden_size"] * (2 if call["bidirectional"] else 1)


def _reserve(call: Call) -> int:
    per_unit = {_LSTM: 5, _GRU: 5}.get(call["mode"], 1)
    layers, size = call["num_layers"], call["input"].element_size()
    return _units(call) * size * (layers * per_unit + layers - 1)


def forward_results(call: Call) -> tuple[Tensor | None, ...]:
    source = call["input"]
    width = (call["proj_size"] or call["hidden_size"]) * (2 if call["bidirectional"] else 1)
    if call["batch_first"] and not call["batch_sizes"]:
        output = meta_tensor((source.shape[1], source.shape[0], width), source.dtype).transpose(0, 1)
    else:
        output = meta_tensor((*source.shape[:-1], width), source.dtype)
    nothing = meta_tensor((0,), source.dtype)
    reserve = meta_tensor((_reserve(call) if call["train"] else 0,), torch.uint8)
    return (
        output,
        dense_meta(call["hx"]),
        nothing if call["cx"] is None else dense_meta(call["cx"]),
        reserve,
        nothing,
    )


def backward_results(call: Call) -> tuple[Any, ...]:
    source, weights = call["input"], call["weight"]
    grad_input = dense_meta(source)
    if call["batch_first"] and not call["batch_sizes"]:
        grad_input = meta_tensor(source.transpose(0, 1).shape, source.dtype).transpose(0, 1)
    grads: list[Tensor] = []
    if call["output_mask"][3]:
        sizes = [weight.numel() for weight in weights]
        flat, starts = meta_tensor((sum(sizes),), source.dtype), itertools.accumulate(sizes, initial=0)
        grads = [flat[at : at + w.numel()].view(w.shape) for w, at in zip(weights, starts, strict=False)]
    return grad_input, dense_meta(call["hx"]), dense_meta(call["cx"]), grads


def _workspace(call: Call) -> int:
    return 10 * _units(call) * call["input"].element_size()


def forward_scratch(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return blocks(_workspace(call))


def backward_scratch(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return blocks(_workspace(call))
