"""Optimizers that compile their own update, as torchao's do.

A simulation runs that code eagerly, so it sees temporaries that the fused kernel never makes.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from leanstep import _torch
from leanstep.core.trace import Allocation, Event, Note, Operator, Release
from leanstep.core.trees import flat_tensors
from leanstep.tracing.calls import size_of
from leanstep.tracing.patching import intercepted


def updates_fused(events: Callable[[], list[Event]]) -> AbstractContextManager[None]:
    """Inside, a function that is compiled during an update counts as one kernel, with no temporaries."""

    def compile(real: Callable[..., Any], function: Any = None, *args: Any, **kwargs: Any) -> Any:
        phases = (e.value for e in reversed(events()) if type(e) is Note and e.kind == "phase")
        if function is None or kwargs.get("disable") or next(phases, None) != "optimizer":
            return real(function, *args, **kwargs)
        return functools.partial(_run_fused, events, function)

    return intercepted([(torch, "compile", compile)])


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
        size = sum(
            size_of(part) for t in flat_tensors(*args, *kwargs.values()) for part in _torch.dense_parts(t)
        )
    events()[start:] = [
        *(e for e in inside if type(e) is not Operator),
        Operator("update", bytes_moved=2 * size),
    ]
    return result
