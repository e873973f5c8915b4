"""Memory that a kernel takes and gives back, which no dispatch mode can see."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep.tracing.calls import Call, size_of
from leanstep.tracing.target import Target


class Scratch(NamedTuple):
    """Blocks that are alive together. A kernel may go through several such stages."""

    sizes: tuple[int, ...]
    optional: bool = False  # the kernel has a slower way that does without
    results_to_come: int = 0  # how many of the results are allocated only afterwards
    throughout: bool = False  # alive until the end, and from the start unless results_to_come says otherwise
    uncertain_bytes: int = 0


Rule = Callable[[Call, list[Tensor], Target], list[Scratch]]


def blocks(*sizes: int) -> list[Scratch]:
    return [Scratch(sizes)]


def is_channels_last(tensor: Tensor) -> bool:
    """As torch judges it: strides rise from the channels, through the last dimension, to the rows."""
    if tensor.dim() not in (4, 5) or not tensor.stride(1) or not tensor.numel():
        return False
    reach = tensor.stride(1)
    for dim in (1, *range(tensor.dim() - 1, 1, -1), 0):
        if tensor.stride(dim) < reach or (dim == 0 and reach == tensor.stride(1)):
            return False
        reach = tensor.stride(dim) * tensor.shape[dim]
    return True


def layout_of(*tensors: Tensor) -> torch.memory_format:
    """The layout that an image kernel works in, given these arguments."""
    if not any(map(is_channels_last, tensors)):
        return torch.contiguous_format
    return torch.channels_last if tensors[0].dim() == 4 else torch.channels_last_3d


def dense_copies(
    tensors: Iterable[Tensor | None], layout: torch.memory_format = torch.contiguous_format
) -> list[Scratch]:
    sizes = tuple(size_of(t) for t in tensors if t is not None and not t.is_contiguous(memory_format=layout))
    return [Scratch(sizes, throughout=True)] if sizes else []


def copying(*names: str) -> Rule:
    """For a kernel that makes these arguments contiguous."""
    return lambda call, results, target: dense_copies(map(call.get, names))


def copying_images(*names: str) -> Rule:
    """For a kernel that brings these arguments into the layout of the first."""
    return lambda call, results, target: dense_copies(map(call.get, names), layout_of(call[names[0]]))


def temporaries_like(name: str, count: int = 1) -> Rule:
    return lambda call, results, target: blocks(*[size_of(call[name])] * count)


def _suits_blas(matrix: Tensor) -> bool:
    (rows, columns), (row_step, column_step) = matrix.shape[-2:], matrix.stride()[-2:]
    by_rows = (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1)
    return by_rows or ((row_step == 1 or rows == 1) and (column_step >= rows or columns == 1))


def _product_copies(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """BLAS needs one dense direction, which a broadcast gradient or a strided slice lacks."""
    operands = call.args[1:3] if "add" in call.name else call.args[:2]
    return blocks(*(size_of(matrix) for matrix in operands if not _suits_blas(matrix)))


def converted(operands: Iterable[Tensor], dtype: torch.dtype) -> list[int]:
    return [tensor.numel() * dtype.itemsize for tensor in operands if tensor.dtype != dtype]


def _where(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return blocks(*converted(call.tensors[1:3], results[0].dtype))


def _loss_per_element(count: int) -> Rule:
    return lambda call, results, target: blocks(*[size_of(call.args[0])] * (count - (not call["reduction"])))


def _rolled(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """One dimension at a time."""
    return dense_copies([call["self"]]) + blocks(size_of(results[0]) * (len(call["shifts"]) > 1))


def _safe_softmax(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    return blocks(call["self"].numel())  # a mask of the scores that are -inf


def _trilinear(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    """For each index of one dimension, the first two operands are multiplied out."""
    sizes: dict[int, int] = {}
    for operand, missing in zip(call.args[:2], call.args[3:5], strict=True):
        dims = (dim for dim in range(operand.dim() + len(missing)) if dim not in missing)
        sizes.update(zip(dims, operand.shape, strict=True))
    gone = {call["unroll_dim"], *(set(call["sumdim"]) & set(call["expand3"]))}
    return blocks(
        math.prod(size for dim, size in sizes.items() if dim not in gone) * results[0].element_size()
    )


COMMON_RULES: dict[str, Rule] = {
    **dict.fromkeys(("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"), _product_copies),
    **dict.fromkeys(("_softmax", "_log_softmax", "nll_loss_forward", "nll_loss2d_forward"), copying("self")),
    "_log_softmax_backward_data": copying("grad_output", "output"),
    "native_layer_norm": copying("input"),
    "native_layer_norm_backward": copying("input", "grad_out"),
    "avg_pool2d_backward": copying_images("self", "grad_output"),
    "max_pool2d_with_indices": copying_images("self"),
    "max_pool2d_with_indices_backward": copying_images("self", "grad_output"),
    "roll": _rolled,
    "where": _where,
    "_trilinear": _trilinear,
    "im2col": temporaries_like("self"),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss"), _loss_per_element(1)),
    "binary_cross_entropy_with_logits": _loss_per_element(2),
    "_safe_softmax": _safe_softmax,
    "logsumexp": temporaries_like("self"),
}
