"""cuDNN's workspaces for convolutions. It does not publish its choices, so these rules are from measurement.

Tensor-core kernels want channels last. For any other layout cuDNN transposes input, weight and output into
its workspace, unless it has a direct kernel. With too little memory it always falls back to one that needs
next to none, so a workspace raises the peak but never causes an out-of-memory error.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from leanstep.tracing.calls import Call, size_of
from leanstep.tracing.cuda.reductions import staging_bytes
from leanstep.tracing.scratch import Scratch, dense_copies, layout_of
from leanstep.tracing.target import Target
from leanstep.units import MIB

Pass = Literal["output", "input", "weight"]  # what is computed
_VECTOR_BYTES = 16
_PARTIAL_SUMS, _PARTIAL_SUMS_LIMIT = 15, 9 * MIB  # of a weight's gradient


class _Convolution(NamedTuple):
    """A transposed convolution is the backward pass of a plain one, and is described as that."""

    source: Tensor
    weight: Tensor
    output: Tensor
    groups: int
    is_strided: bool
    is_channels_last: bool

    @property
    def taps(self) -> int:
        return math.prod(self.weight.shape[2:])

    @property
    def is_half(self) -> bool:
        return self.source.element_size() == 2

    def padded(self, tensor: Tensor) -> int:
        """Bytes, with each group's channels filling whole vectors."""
        channels, vector = tensor.shape[1] // self.groups, _VECTOR_BYTES // tensor.element_size()
        return size_of(tensor) // channels * (channels + -channels % vector)

    @property
    def transposed_bytes(self) -> int:
        return self.padded(self.source) + self.padded(self.output) + size_of(self.weight)

    @property
    def partial_sums(self) -> int:
        return min(_PARTIAL_SUMS * 4 * self.weight.numel(), _PARTIAL_SUMS_LIMIT)


def _pointwise_workspace(conv: _Convolution, computes: Pass) -> int:
    """A 1 x 1 convolution is a matrix product in either layout."""
    rows, channels = conv.source.shape[:2]
    positions = math.prod(conv.output.shape[2:])
    if computes == "weight":
        is_aligned = positions * conv.source.element_size() % _VECTOR_BYTES == 0
        if conv.is_strided or not is_aligned or channels >= 1024:
            return conv.transposed_bytes + conv.partial_sums // 2
        return rows * 4 * conv.weight.numel()
    if conv.is_strided:
        transposes = channels >= 256 or (computes == "input" and (conv.is_half or channels >= 128))
    else:
        transposes = computes == "output" and channels > 640 and rows * positions < 5400
    return conv.transposed_bytes * transposes


def _channels_last_workspace(conv: _Convolution, computes: Pass) -> int:
    if conv.groups > 1 or (not conv.is_half and conv.taps >= 49):
        return conv.transposed_bytes
    repacked = sum(conv.padded(t) for t in (conv.source, conv.output) if conv.padded(t) != size_of(t))
    return repacked + conv.partial_sums * (computes == "weight")


def _workspace(conv: _Convolution, computes: Pass) -> int:
    channels = conv.source.shape[1]
    if conv.groups == channels > 1:  # depthwise kernels are direct, but for one
        is_the_one = conv.is_channels_last and not conv.is_half and conv.taps > 9 and computes == "weight"
        return conv.transposed_bytes * is_the_one
    if conv.is_channels_last:
        return _channels_last_workspace(conv, computes)
    if conv.taps == 1 and conv.groups == 1:
        return _pointwise_workspace(conv, computes)
    if channels < 8:
        is_direct = {
            "output": conv.taps < (27 if conv.is_half else 49),
            "input": not conv.is_half,
            "weight": not conv.is_half and conv.taps < 27,
        }
        if is_direct[computes]:
            return 0
    return conv.transposed_bytes + conv.partial_sums * (computes == "weight")


def _described(call: Call, output: Tensor, layout: torch.memory_format) -> _Convolution:
    source, output = (output, call["input"]) if call["transposed"] else (call["input"], output)
    is_strided, is_channels_last = max(call["stride"]) > 1, layout != torch.contiguous_format
    return _Convolution(source, call["weight"], output, call["groups"], is_strided, is_channels_last)


def forward_scratch(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    layout = layout_of(call["input"], call["weight"])
    stages = dense_copies([call["input"], call["weight"]], layout)
    if target.cudnn and results[0].numel():
        size = _workspace(_described(call, results[0], layout), "input" if call["transposed"] else "output")
        stages.append(Scratch((size,), optional=True))
    return stages


def backward_scratch(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    gradient, layout = call["grad_output"], layout_of(call["input"], call["weight"])
    stages = dense_copies([call["input"], call["weight"], gradient], layout)
    if not gradient.numel():
        return stages
    conv = _described(call, gradient, layout)
    for_input, for_weight, for_bias = call["output_mask"]
    if for_input and target.cudnn:
        size = _workspace(conv, "output" if call["transposed"] else "input")
        stages.append(Scratch((size,), optional=True, results_to_come=for_weight + for_bias))
    if for_weight and target.cudnn:
        stages.append(Scratch((_workspace(conv, "weight"),), optional=True, results_to_come=int(for_bias)))
    if for_bias:
        stages.append(Scratch((staging_bytes(gradient, [0, *range(2, gradient.dim())], 4),)))
    return stages
