"""Host memory in the hands of gloo, whose threads let go of it some time after a collective has returned."""

import ctypes
import time
import weakref
from typing import Any

import torch
from torch import Tensor

_PATIENCE = 2.0  # seconds: a traceback can hold a loan for good
_PAUSE = 0.05
_outstanding: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def lend(tensor: Tensor) -> Tensor:
    """A view that does not keep the memory alive, which would raise the peak."""
    if not tensor.is_cpu or not tensor.numel():
        return tensor
    assert tensor.is_contiguous()
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return _tracked(memory, tensor.dtype).view(tensor.shape)


def lend_bytes(buffer: bytearray) -> Tensor:
    return _tracked((ctypes.c_char * len(buffer)).from_buffer(buffer), torch.uint8)


def _tracked(memory: Any, dtype: torch.dtype) -> Tensor:
    _outstanding[id(memory)] = memory
    return torch.frombuffer(memory, dtype=dtype)


def wait_for_returns() -> None:
    """Goes before exit. Letting go takes the GIL, and asking for it during shutdown aborts the process.

    Destroying the group would not do: its threads run on while a trainer, DDP or FSDP2 refers to it.
    """
    deadline = time.monotonic() + _PATIENCE
    while _outstanding and time.monotonic() < deadline:
        time.sleep(_PAUSE)
    time.sleep(_PAUSE)  # the thread takes the GIL once more on its way out
