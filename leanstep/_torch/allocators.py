"""The settings of the CUDA allocator, and the allocations on the CPU."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def allocator_settings() -> str:
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""


def user_expands_segments() -> bool:
    return "expandable_segments:true" in allocator_settings().lower().replace(" ", "")


def set_expandable_segments(enabled: bool) -> None:
    # The switch resets every setting that it is not given again.
    others = [
        s for s in allocator_settings().split(",") if s and "expandable" not in s and "backend" not in s
    ]
    settings = ",".join([*others, f"expandable_segments:{enabled}"])
    torch._C._accelerator_setAllocatorSettings(settings)


def profiler_is_running() -> bool:
    return bool(torch.autograd._profiler_enabled())


@contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """Collect the size of each allocation inside, and of each release as a negative number."""
    changes: list[int] = []
    # The legacy profiler, since Kineto takes seconds to start and writes to standard error.
    profiler: Any = torch._C._profiler
    flags = False, True, False, False, False  # shapes, memory, stacks, flops, modules
    config = profiler.ProfilerConfig(profiler.ProfilerState.CPU, *flags, profiler._ExperimentalConfig())
    collects = gc.isenabled()
    gc.disable()  # torch warns when older garbage is freed under the profiler
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads = torch.autograd._disable_profiler_legacy()
        if collects:
            gc.enable()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    changes += [event.cpu_memory_usage() for event in events]
