"""Convolutions and LSTMs on the CPU. oneDNN copies their arguments into layouts of its own."""

import math

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.tracing.calls import Call, dense_meta, meta_tensor, size_of
from leanstep.tracing.scratch import Scratch, blocks, dense_copies, layout_of
from leanstep.tracing.target import Target

_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_FP32 = 4


def _blocked(tensor: Tensor, most: int = 16) -> int:
    """Bytes, with channels in whole vectors of at most that many."""
    vector = most if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    channels = tensor.shape[1]
    return size_of(tensor) // channels * (channels + -channels % vector)


def _has_few_channels(call: Call, most: int) -> bool:
    """A first layer, for which oneDNN has kernels of its own."""
    is_plain = call["groups"] == 1 and not call["transposed"] and math.prod(call["weight"].shape[2:]) > 1
    return is_plain and call["input"].shape[1] <= most


def _uses_onednn(call: Call) -> bool:
    return _torch.convolves_with_onednn(call["input"], call["weight"], *map(call.get, _GEOMETRY))


def _unfolded(call: Call, output: Tensor) -> int:
    """Without oneDNN every patch is copied out, a group at a time, for one matrix product."""
    weight = call["weight"]
    if math.prod(weight.shape[2:]) == 1 and max(call["stride"]) == 1 and not any(call["padding"]):
        return 0
    positions = call["input"] if call["transposed"] else output
    is_row_by_row = call["transposed"] or max(call["dilation"]) > 1
    count = math.prod(positions.shape[2:]) * (1 if is_row_by_row else len(positions))
    is_one_product = weight.dim() == 5 and not is_row_by_row
    return (
        count
        * math.prod(weight.shape[1:])
        * weight.element_size()
        * (call["groups"] if is_one_product else 1)
    )


def _reordered(
    source: Tensor, weight: Tensor, result: Tensor, to_come: int, *, spreads: bool, is_direct: bool = False
) -> list[Scratch]:
    """Computes in blocked copies, then copies the result back; twice if a stride spreads it out."""
    return [
        Scratch(
            (_blocked(source) * (not is_direct), size_of(weight), _blocked(result)),
            results_to_come=to_come + 1,
        ),
        Scratch((_blocked(result), size_of(result) * spreads), results_to_come=to_come),
    ]


def convolution_scratch(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    source, weight, output = call["input"], call["weight"], results[0]
    layout = layout_of(source, weight)
    stages = dense_copies([source, weight], layout)
    if not output.numel():
        return stages
    if not _uses_onednn(call):
        return stages + blocks(_unfolded(call, output), size_of(output) * (call["groups"] > 1))
    if layout != torch.contiguous_format:
        return stages + blocks(size_of(weight))
    spreads = call["transposed"] and max(call["stride"]) > 1
    return stages + _reordered(
        source, weight, output, 0, spreads=spreads, is_direct=_has_few_channels(call, 3)
    )


def convolution_backward_scratch(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    source, weight, gradient = call["input"], call["weight"], call["grad_output"]
    for_input, for_weight, for_bias = call["output_mask"]
    layout = layout_of(source, weight)
    stages = dense_copies([source, weight, gradient], layout)
    if not gradient.numel():
        return stages
    if not _uses_onednn(call):
        widened = gradient.numel() * _FP32 * (for_bias and gradient.element_size() == 2) // call["groups"]
        joined = size_of(source) * (for_input and call["groups"] > 1)
        return stages + blocks(max(_unfolded(call, gradient), widened), joined)
    if layout != torch.contiguous_format:
        return stages + blocks(size_of(weight))
    if for_input:
        spreads = not call["transposed"] and max(call["stride"]) > 1 and call["groups"] == 1
        stages += _reordered(gradient, weight, source, for_weight + for_bias, spreads=spreads)
    if for_weight:
        is_direct = _has_few_channels(call, 3)
        vector = 8 if _has_few_channels(call, 15) and not is_direct else 16
        copies = _blocked(gradient, vector), _blocked(source, vector) * (not is_direct), size_of(weight)
        stages.append(Scratch(copies, results_to_come=1 + for_bias))
        stages += blocks(size_of(weight))
    return stages


def _row(width: int) -> int:
    """oneDNN pads rows to whole cache lines, and away from multiples of 1 KiB."""
    padded = width + -width % 16
    return (padded + 16 * (padded % 256 == 0)) * _FP32


def _gates(call: Call) -> int:
    steps, rows, _ = call["input"].shape
    return steps * rows * _row(4 * call["hidden_size"])


def lstm_results(call: Call) -> tuple[Tensor | None, ...]:
    source, width = call["input"], call["hidden_size"]
    steps, rows, inputs = source.shape
    states = (steps + 1) * rows * (6 * _row(max(inputs, width)) + 4 * width * _FP32)
    kept = _gates(call) + steps * rows * _row(width) + states
    output = meta_tensor((steps, rows, width), source.dtype)
    workspace = meta_tensor((kept * torch.is_grad_enabled(),), torch.uint8)
    return output, dense_meta(call["hx_"]), dense_meta(call["cx_"]), workspace


def lstm_scratch(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    weights = [size_of(weight) for weight in call.args[1:3]]
    if "backward" not in call.name:
        return blocks(*weights, _gates(call))
    return dense_copies([call["grad_output"]]) + blocks(*weights, *weights, _gates(call))
