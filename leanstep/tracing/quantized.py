"""bitsandbytes' operators: their shapes, scratch memory and arithmetic, and its branches for CUDA."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core.imports import once_imported
from leanstep.tracing.calls import Call, meta_tensor, size_of
from leanstep.tracing.scratch import Rule, Scratch, blocks
from leanstep.tracing.target import Target

FOUR_BIT_PRODUCT = "bitsandbytes.gemm_4bit"
_QUANTIZE, _MIXED_PRODUCT = "bitsandbytes.int8_vectorwise_quant", "bitsandbytes.int8_mixed_scaled_mm"
_EIGHT_BIT_PRODUCTS = ("bitsandbytes.int8_scaled_mm", _MIXED_PRODUCT)
PRODUCTS = frozenset({FOUR_BIT_PRODUCT, *_EIGHT_BIT_PRODUCTS})
ESTIMATES = {_MIXED_PRODUCT: "The few outlier columns that 8-bit layers keep in half precision are left out"}
_FP32 = 4


def product_flops(call: Call, result: Tensor) -> float:
    return 2.0 * result.numel() * call["A"].shape[-1]


def _quantized_rows(call: Call) -> tuple[Tensor | None, ...]:
    shape = call["A"].shape
    outliers = meta_tensor((0,), torch.int64) if call["threshold"] else None
    return meta_tensor(shape, torch.int8), meta_tensor((math.prod(shape[:-1]),), torch.float32), outliers


def _mixed_product(call: Call) -> tuple[Tensor, Tensor]:
    shape, dtype = (*call["CA"].shape[:-1], len(call["CB"])), call["A"].dtype
    return meta_tensor(shape, dtype), meta_tensor((0,), dtype)


SHAPES: dict[str, Callable[[Call], Any]] = {_QUANTIZE: _quantized_rows, _MIXED_PRODUCT: _mixed_product}


def _dequantized_weight(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """For a few rows CUDA has a kernel that does without, which training seldom meets."""
    scales = call["absmax_8bit"]
    sizes = [] if scales is None else [scales.numel() * _FP32] * (2 if target.is_cuda else 1)
    return [Scratch((*sizes, math.prod(call["shapeB"]) * call["A"].element_size()), throughout=True)]


def _integer_sums(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """The product is made in int32, and scaled into float16 first."""
    count = results[0].numel()
    return [Scratch((_FP32 * count, 2 * count * (results[0].dtype is not torch.float16)), throughout=True)]


def _outlier_mask(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return blocks(size_of(call["A"]), call["A"].numel()) if call["threshold"] else []


def _update_in_fp32(count: int) -> Rule:
    """On the CPU, an update is made of torch's own operators, on dequantized state."""
    return lambda call, results, target: (
        [] if target.is_cuda else blocks(*[call["p"].numel() * _FP32] * count)
    )


SCRATCH: dict[str, Rule] = {
    FOUR_BIT_PRODUCT: _dequantized_weight,
    **dict.fromkeys(_EIGHT_BIT_PRODUCTS, _integer_sums),
    _QUANTIZE: _outlier_mask,
    "bitsandbytes.optimizer_update_32bit": _update_in_fp32(3),
    "bitsandbytes.optimizer_update_8bit_blockwise": _update_in_fp32(5),
}


def _as_on_cuda(library: Any, stack: ExitStack) -> None:
    functions = library.autograd._functions
    stand_ins = [
        (functions, "MatMul8bitFp", functions.MatMul8bitLt),
        (library.nn.modules, "_convert_weight_packed_for_cpu", lambda weight, state: (weight, state)),
        (library.optim.optimizer.Optimizer8bit, "get_state_buffer", _state_buffer),
    ]
    for owner, name, stand_in in stand_ins:
        if hasattr(owner, name):
            stack.enter_context(_torch.patched(owner, name, stand_in))


def _state_buffer(optimizer: Any, parameter: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Paged state is counted too: it lies on the card, though outside torch's allocator."""
    return torch.zeros_like(parameter, dtype=dtype)


@contextmanager
def cuda_branches() -> Iterator[None]:
    """Keep bitsandbytes from its branches for the CPU, which stands in for CUDA."""
    with once_imported("bitsandbytes", _as_on_cuda):
        yield
