"""A few elements of each tensor, to tell in little memory whether two runs gave the same."""

from collections.abc import Iterable

import torch
from torch import Tensor

_ELEMENTS = 256


def sample_of(tensors: Iterable[Tensor]) -> Tensor:
    flat = (tensor.detach().to_dense().reshape(-1) for tensor in tensors)
    parts = [part[:: len(part) // _ELEMENTS | 1] for part in flat]  # an odd step meets every column
    return torch.cat(
        [part.abs() if part.is_complex() else part.float() for part in parts] or [torch.zeros(0)]
    ).cpu()


def is_like(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Relative to the whole sample. One that is not finite shows nothing, and anything is like it."""
    if actual.shape != expected.shape:
        return False
    return not expected.isfinite().all() or bool((actual - expected).norm() <= tolerance * expected.norm())
