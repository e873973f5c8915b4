"""Optimizers that compile their own update, as torchao's do.

A simulation runs that code eagerly, so it sees temporaries that the fused kernel never makes.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from leanstep.core.trace import Allocation, Event, Note, Release
from leanstep.tracing.patching import intercepted


def updates_fused(events: Callable[[], list[Event]]) -> AbstractContextManager[None]:
    """Inside, a function that is compiled during an update leaves no temporaries among the events."""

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
    return result
