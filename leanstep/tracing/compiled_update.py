"""Optimizers that compile their own update, as torchao's do.

A simulation runs that code eagerly, so it sees temporaries that fused kernels never make.
"""

import functools
import inspect
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from leanstep import _torch
from leanstep.core.trace import Allocation, Event, Note, Operator, Release
from leanstep.core.trees import flat_tensors
from leanstep.runtime.optimizer_traits import Partial
from leanstep.tracing.calls import size_of
from leanstep.tracing.patching import intercepted


def updates_fused(events: Callable[[], list[Event]]) -> AbstractContextManager[None]:
    """Inside, a function that is compiled during an update counts as one kernel."""

    def compile(real: Callable[..., Any], function: Any = None, *args: Any, **kwargs: Any) -> Any:
        if function is None or kwargs.get("disable") or not _is_updating(events()):
            return real(function, *args, **kwargs)
        return functools.partial(_run_fused, events, function)

    return intercepted([(torch, "compile", compile)])


def _is_updating(events: list[Event]) -> bool:
    """In the update's own phase, or in a part of it that runs during backward."""
    if any(
        frame.f_code is Partial.step.__code__ for frame, _ in traceback.walk_stack(inspect.currentframe())
    ):
        return True
    phases = (e.value for e in reversed(events) if type(e) is Note and e.kind == "phase")
    return next(phases, None) == "optimizer"


def _run_fused(events: Callable[[], list[Event]], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    start = len(events())
    result = function(*args, **kwargs)
    inside = events()[start:]
    temporaries = {e for e in inside if type(e) is Allocation} & {
        e.allocation for e in inside if type(e) is Release
    }
    for allocation in temporaries:
        allocation.bytes = 0
    with _torch.no_function_modes():
        tensors = flat_tensors(*args, *kwargs.values())
        size = sum(size_of(part) for tensor in tensors for part in _torch.dense_parts(tensor))
        # A quantized state is made in float32 first, since its scales need all of its new values.
        wide = [Allocation(4 * t.numel(), op="update") for t in tensors if len(_torch.dense_parts(t)) > 1]
    kept = (event for event in inside if type(event) is not Operator)
    events()[start:] = [*kept, *wide, Operator("update", bytes_moved=2 * size), *map(Release, wide)]
    return result
