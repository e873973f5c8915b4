"""The settings of the CUDA allocator, and the allocations on the CPU."""

import functools
import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # in torch's order
_replaced: dict[str, dict[str, str]] = {}  # by the text that leanstep last set: the user's settings before it


def _parsed(text: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+):(\[.*?\]|[^,]*)", text.replace(" ", "")))


def _from_environment() -> dict[str, str]:
    return _parsed(next(filter(None, map(os.environ.get, _VARIABLES)), ""))


@functools.cache
def _settings_in_snapshot() -> str:
    return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def allocator_settings() -> dict[str, str]:
    """The user's settings that are in force. torch reads the environment only once."""
    if not torch.cuda.is_initialized():
        return _from_environment()
    # torch 2.11 tells them only in a snapshot, which is too slow to take for each replay.
    text = getattr(torch._C, "_accelerator_getAllocatorSettings", _settings_in_snapshot)()
    return _replaced.get(text, _parsed(text))


def expandable_segments_wish() -> bool | None:
    """What the user has asked for, even if it was too late for torch to read it."""
    _settings_in_snapshot.cache_clear()
    wish = (allocator_settings() | _from_environment()).get("expandable_segments")
    return None if wish is None else wish.lower() == "true"


def set_expandable_segments(enabled: bool) -> None:
    """Turn them on, or else back to the user's own setting."""
    _settings_in_snapshot.cache_clear()
    own = allocator_settings()
    enabled = enabled or own.get("expandable_segments", "").lower() == "true"
    # The switch resets every setting that it is not given again.
    others = [f"{key}:{value}" for key, value in own.items() if key not in ("expandable_segments", "backend")]
    text = ", ".join([*others, f"expandable_segments: {enabled} "])  # spaced, to tell it from the user's own
    torch._C._accelerator_setAllocatorSettings(text)
    _replaced[text] = own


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
    torch.autograd._enable_record_function(False)  # an event for each operator would take longer than it
    try:
        yield changes
    finally:
        torch.autograd._enable_record_function(True)
        threads = torch.autograd._disable_profiler_legacy()
        if collects:
            gc.enable()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    changes += [event.cpu_memory_usage() for event in events]
