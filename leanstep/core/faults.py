"""Failures that a step can recover from."""

import torch

from leanstep.core.errors import LeanstepError

_ALLOCATION_FAILURES = (
    "out of memory",
    "can't allocate memory",
    "_status_alloc_failed",  # cuBLAS, cuDNN, cuSPARSE and cuSOLVER
    "allocation_failed",  # cuDNN 9
    "cufft_alloc_failed",
    # What cuBLAS and cuDNN say when they have no room for a handle or a workspace.
    "cublas_status_not_initialized",
    "cudnn_status_not_initialized",
    "unable to find an engine to execute this computation",
    "unable to find a valid cudnn algorithm",
)


class PlanViolation(LeanstepError):
    """This batch breaks an assumption under which a strategy is exact. No weight has changed."""

    def __init__(self, strategy: str, reason: str) -> None:
        super().__init__(reason)
        self.strategy = strategy


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(s in str(error).lower() for s in _ALLOCATION_FAILURES)
