"""What the fused attention kernels allocate besides their results: mostly fp32 sums of gradients."""

import math

from torch import Tensor

from leanstep.tracing.calls import Call, size_of
from leanstep.tracing.cuda.caching_allocator import rounded
from leanstep.tracing.cuda.reductions import MULTIPROCESSORS
from leanstep.tracing.scratch import Rule, Scratch, blocks, dense_copies
from leanstep.tracing.target import Target

_FP32 = 4


def _flash_width(width: int) -> int:
    return rounded(width, 32 if width <= 192 else 256)


def _ungrouped(call: Call) -> list[int]:
    """With grouped queries, each query head first gets gradients for keys and values of its own."""
    groups = call["query"].shape[1] // call["key"].shape[1]
    return [size_of(call[name]) * groups for name in ("key", "value") if groups > 1]


def _flash_forward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """With too few queries to fill the card, the keys are split and each part gets its own output."""
    rows, heads, queries, width = call["query"].shape
    tiles, slots = rows * heads * math.ceil(queries / 64), 2 * MULTIPROCESSORS
    parts = math.ceil(call["key"].shape[2] / (256 if width <= 64 else 128 if width <= 128 else 64))
    if call["dropout_p"] or tiles >= 0.8 * slots:
        return []
    choices = [
        n
        for n in range(1, min(parts, 128) + 1)
        if n == 1 or math.ceil(parts / n) < math.ceil(parts / (n - 1))
    ]
    occupancy = {n: tiles * n / rounded(tiles * n, slots) for n in choices}
    splits = next(n for n in choices if occupancy[n] >= 0.85 * max(occupancy.values()))
    sums = splits * rows * heads * queries * _FP32 * (splits > 1)
    return blocks(sums, sums * _flash_width(width))


def _flash_backward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    rows, heads, queries, width = call["query"].shape
    sums = rows * heads * rounded(queries, 128) * _FP32
    copies = dense_copies(call[name].transpose(1, 2) for name in ("grad_out", "out"))
    return copies + blocks(sums, sums * _flash_width(width), *_ungrouped(call))


def _cudnn_backward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    query, gradient = call["query"], call["grad_out"]
    sums = query.numel() // query.shape[-1] * _FP32
    copies = dense_copies([gradient]) if gradient.stride(-1) != 1 else []
    return copies + blocks(query.numel() * _FP32 + sums + sum(_ungrouped(call)) + 256)


def _efficient_forward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """Wide heads do not fit in registers."""
    output = results[0]
    return blocks(output.numel() * _FP32 * (output.element_size() == 2 and output.shape[-1] > 128))


def _efficient_backward(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    rows, heads, queries, width = call["query"].shape
    keys, value_width = call["value"].shape[2:]
    is_half, widest = call["query"].element_size() == 2, max(width, value_width)
    tile_rows = 64 if widest <= 64 else 128
    tile_columns = 128 if is_half and 64 < widest <= 128 else 64
    tiles = math.ceil(queries / tile_rows) * math.ceil(width / tile_columns)
    floats = tiles * (tile_rows * tile_columns + 4)
    if is_half and widest > 128:
        floats += rounded(keys, tile_columns) * (rounded(width, tile_rows) + rounded(value_width, tile_rows))
    sums = rows * heads * queries * _FP32
    stages = dense_copies([call["grad_out_"].transpose(1, 2)])
    if not is_half:
        stages += blocks(size_of(call["out"]), sums)
    return stages + blocks(sums, rows * heads * floats * _FP32, *_ungrouped(call))


RULES: dict[str, Rule] = {
    "_scaled_dot_product_flash_attention": _flash_forward,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_scaled_dot_product_efficient_attention": _efficient_forward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
