"""Fake tensors: plain CPU tensors that point into address space which is never touched."""

import ctypes
import functools
import itertools
import mmap
import sys
from collections.abc import Callable, Sequence

import torch

from leanstep import _torch
from leanstep.core.errors import TraceError
from leanstep.units import MIB, TIB, format_size

CPU = torch.device("cpu")
_MARK = "_leanstep_fake"
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_SPACING = 64
_SMALLEST_RANGE = 256 * MIB
_serial = itertools.count()


@functools.cache
def _address_space() -> tuple[mmap.mmap, int]:
    """Map the range that fake tensors point into, so that code which reads one finds zeros."""
    # Windows charges a mapping in full against what all processes may commit, touched or not.
    options = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE | _NO_RESERVE}
    size = _SMALLEST_RANGE if sys.platform == "win32" else TIB
    while size >= _SMALLEST_RANGE:
        try:
            space = mmap.mmap(-1, size, **options)
        except OSError:
            size //= 4
        else:
            return space, ctypes.addressof(ctypes.c_char.from_buffer(space))
    raise TraceError("Predicting needs 256 MiB of address space, which it never touches. Raise `ulimit -v`.")


def release_touched_pages() -> None:
    """Give back the pages that a few of torch's functions write without calling an operator."""
    if hasattr(mmap, "MADV_DONTNEED"):
        _address_space()[0].madvise(mmap.MADV_DONTNEED)


def fake_storage(size: int) -> torch.UntypedStorage:
    space, start = _address_space()
    # Addresses differ, since some code tells tensors apart by data_ptr().
    offset = next(_serial) * _SPACING % (len(space) // 4)
    storage = _torch.storage_at(start + offset, CPU, size)
    setattr(storage, _MARK, True)
    return storage


def check_readable(tensor: torch.Tensor) -> None:
    """Refuse to read a fake tensor that reaches beyond the mapped range, which would crash the process."""
    size = span(tensor.shape, tensor.stride()) * tensor.element_size()
    space, start = _address_space()
    if start <= tensor.untyped_storage().data_ptr() < start + len(space) < tensor.data_ptr() + size:
        raise TraceError(
            f"The step reads {format_size(size)} of values into Python or NumPy, which cannot be done "
            "without data. Plan on the device itself."
        )


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of a storage this layout reaches over."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


@functools.cache
def empty_maker(dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Makes CPU tensors with no elements, in half the time of `torch.empty`."""
    with _torch.unobserved():
        return torch.empty(0, dtype=dtype, device=CPU).new


def view_on(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    return empty_maker(like.dtype)().set_(storage, like.storage_offset(), like.shape, like.stride())


def new_fake(
    shape: Sequence[int], dtype: torch.dtype, stride: Sequence[int] | None = None, size: int | None = None
) -> torch.Tensor:
    """Make a fake tensor. No dispatch mode may be active, as is the case inside one."""
    if stride is None:
        stride = torch.empty(shape, device="meta").stride()
    if size is None:
        size = span(shape, stride) * dtype.itemsize
    return empty_maker(dtype)().set_(fake_storage(size), 0, shape, stride)


def fake_like(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor of the same shape, strides and dtype, without data."""
    with _torch.unobserved():
        if tensor.layout is torch.strided:
            return new_fake(tensor.shape, tensor.dtype, tensor.stride())
        parts = [fake_like(part) for part in _torch.dense_parts(tensor)]
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        return _torch.sparse_from_parts(tensor.layout, tensor.shape, parts, coalesced)


def is_fake_storage(storage: torch.UntypedStorage) -> bool:
    return _MARK in storage.__dict__


def is_fake(tensor: torch.Tensor) -> bool:
    return any(_MARK in part.untyped_storage().__dict__ for part in _torch.dense_parts(tensor))


def forget_values(storage: torch.UntypedStorage) -> None:
    """Turn a real storage, and so each of its views, into a fake tensor."""
    setattr(storage, _MARK, True)
