"""cuDNN's recurrent layers: their results, the reserve kept for backward, and their workspace.

cuDNN publishes no formulas for the last two, so these are from measurement.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from leanstep.tracing.calls import Call, dense_meta, meta_tensor, size_of
from leanstep.tracing.scratch import Scratch, dense_copies
from leanstep.tracing.target import Target
from leanstep.units import MIB

_LSTM, _GRU = 2, 3
_KEPT_PER_UNIT = {_LSTM: 5, _GRU: 6}


def _directions(call: Call) -> int:
    return 2 if call["bidirectional"] else 1


def _tokens(call: Call) -> int:
    return call["input"].numel() // call["input"].shape[-1]


def _reserve(call: Call) -> int:
    """Each layer keeps its gates, and all but the last their output and a bit for each dropped value."""
    width, layers, projection = call["hidden_size"], call["num_layers"], call["proj_size"]
    per_layer = _KEPT_PER_UNIT.get(call["mode"], 1) * width + (width + projection if projection else 0)
    values = _tokens(call) * _directions(call)
    mask = values * _directions(call) * (projection or width) // 8 * bool(call["dropout"])
    return (
        values * (layers * per_layer + (layers - 1) * width) * call["input"].element_size()
        + (layers - 1) * mask
    )


def forward_results(call: Call) -> tuple[Tensor | None, ...]:
    source = call["input"]
    width = (call["proj_size"] or call["hidden_size"]) * _directions(call)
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


def _workspace(call: Call) -> Scratch:
    """A fit to 1,158 layers: half are within 2%, and nineteen in twenty need at most a quarter more."""
    source, width, directions = call["input"], call["hidden_size"], _directions(call)
    inputs, passes = source.shape[-1], call["num_layers"] * directions
    hidden = 1.35 + 2 * (directions - 1) + (call["mode"] == _LSTM) + 0.45 * bool(call["proj_size"])
    hidden -= 1.3 * bool(call["batch_sizes"])
    per_token = 0.85 * inputs + directions * (0.2 * inputs + 2.7 * max(inputs, width) + hidden * width)
    values = _tokens(call) * per_token + 9 * passes * call["hx"].shape[1] * width
    size = int(values * source.element_size()) + sum(map(size_of, call["weight"])) + passes * 8 * MIB
    return Scratch((size,), uncertain_bytes=size // 4)


def _time_first_copies(call: Call, *names: str) -> list[Scratch]:
    is_turned = call["batch_first"] and not call["batch_sizes"]
    return dense_copies(t.transpose(0, 1) if is_turned else t for t in map(call.get, names) if t is not None)


def forward_scratch(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    # The reserve and an empty stand-in for the weights are allocated after the workspace.
    return [*_time_first_copies(call, "input"), _workspace(call)._replace(throughout=True, results_to_come=2)]


def backward_scratch(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    workspace = _workspace(call)
    stages = [workspace._replace(results_to_come=1), workspace] if call["output_mask"][3] else [workspace]
    return _time_first_copies(call, "input", "grad_output") + stages
