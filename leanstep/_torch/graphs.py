"""The allocator's pools for CUDA graphs, and torch's own fake tensors."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from leanstep._torch.dispatch import _C, unobserved

PoolId = Any


@contextmanager
def allocating_in_pool(device: torch.device, pool: PoolId) -> Iterator[None]:
    """On every thread, since backward has its own. `torch.cuda.use_mem_pool` covers only the caller's."""
    _C._cuda_beginAllocateToPool(device.index, pool)
    try:
        yield
    finally:
        stop_allocating_in_pool(device, pool)


def stop_allocating_in_pool(device: torch.device, pool: PoolId) -> None:
    with suppress(RuntimeError):  # it has stopped already
        _C._cuda_endAllocateToPool(device.index, pool)
        _C._cuda_releasePool(device.index, pool)


def free_blas_workspaces() -> None:
    """cuBLAS keeps one for each stream and thread, and makes it again when it needs it."""
    _C._cuda_clearCublasWorkspaces()


def fake_tensor_mode() -> Any:
    """Unlike a trace's, its tensors are on the real device, and so take that device's paths."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_fallback_kernels=False, static_shapes=True)


GRAD_SWITCH = _C._set_grad_enabled  # what function modes see of `torch.no_grad`


def philox_offset(generator: torch.Generator) -> int:
    """Where a CUDA generator is in its sequence. Unlike `get_offset`, this works during a capture."""
    with unobserved():
        return int(generator.get_state().view(torch.int64)[1])


def set_philox_offset(generator: torch.Generator, offset: int) -> None:
    with unobserved():
        state = generator.get_state()
        state.view(torch.int64)[1] = offset % 2**62
        generator.set_state(state)
