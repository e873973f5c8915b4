"""Answer a script's questions about its device as the planned one would."""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from leanstep.backends.cards import is_geforce
from leanstep.core.frames import OWN_PACKAGE, Author, author_of, frame_package
from leanstep.core.hardware import Hardware
from leanstep.targets.user_code import is_users
from leanstep.tracing.target import has_flash_attention
from leanstep.units import KIB

_COUNTERS = (
    "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved",
    "memory_cached", "max_memory_cached", "utilization", "temperature", "power_draw", "device_memory_used",
)  # fmt: skip
_COMMANDS = (
    "synchronize", "empty_cache", "set_device", "set_device_index", "init", "reset_peak_memory_stats",
    "reset_max_memory_allocated", "set_per_process_memory_fraction", "set_rng_state", "set_rng_state_all",
    "ipc_collect", "reset_accumulated_memory_stats", "reset_max_memory_cached", "set_stream",
    "set_sync_debug_mode",
)  # fmt: skip
_INERT = ("Event", "Stream", "stream", "current_stream", "default_stream", "device")
# By compute capability: a multiprocessor's threads, and its KiB of shared memory.
_MULTIPROCESSORS = {
    (6, 0): (2048, 64), (6, 1): (2048, 96), (7, 0): (2048, 96), (7, 5): (1024, 64),
    (8, 0): (2048, 164), (9, 0): (2048, 228), (10, 0): (2048, 228),
}  # fmt: skip
_GEFORCE_MULTIPROCESSOR = (1536, 100)


class _Inert(contextlib.nullcontext[Any]):
    """A stream, an event or a device guard."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def elapsed_time(self, other: Any) -> float:
        return 1.0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self


def _properties(hardware: Hardware) -> SimpleNamespace:
    threads, shared = _MULTIPROCESSORS.get(hardware.capability, _GEFORCE_MULTIPROCESSOR)
    return SimpleNamespace(
        name=_driver_name(hardware),
        gcnArchName=_driver_name(hardware),
        total_memory=hardware.capacity_bytes,
        major=hardware.capability[0],
        minor=hardware.capability[1],
        multi_processor_count=hardware.multiprocessors,
        max_threads_per_multi_processor=threads,
        shared_memory_per_multiprocessor=shared * KIB,
        shared_memory_per_block=48 * KIB,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        uuid="00000000-0000-0000-0000-000000000000",
    )


def _driver_name(hardware: Hardware) -> str:
    if hardware.present:
        return hardware.name
    if is_geforce(hardware.name):
        return f"NVIDIA GeForce {hardware.name}" + " GPU" * ("Laptop" in hardware.name)
    return f"{'Tesla' if hardware.capability < (8, 0) else 'NVIDIA'} {hardware.name}"


def _cuda_answers(hardware: Hardware) -> dict[str, Any]:
    """What the functions of `torch.cuda` and `torch.accelerator` return. A function here is called."""
    if not hardware.is_cuda:
        return {"is_available": False, "device_count": 0, "current_accelerator": None}
    size = hardware.capacity_bytes
    memory = (size - hardware.context_bytes - hardware.desktop_bytes, size)
    return {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "current_device_index": 0,
        "current_accelerator": torch.device("cuda"),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or hardware.supports_bf16,
        "is_tf32_supported": hardware.supports_bf16,
        "is_current_stream_capturing": False,
        "get_device_name": _driver_name(hardware),
        "get_device_capability": hardware.capability,
        "get_device_properties": _properties(hardware),
        "get_arch_list": ["sm_{}{}".format(*hardware.capability)],
        "get_per_process_memory_fraction": 1.0,
        "mem_get_info": memory,
        "get_memory_info": memory,
        "memory_summary": "",
        "memory_stats": defaultdict(int),
        "memory_snapshot": [],
        "get_rng_state": torch.get_rng_state(),
        "get_rng_state_all": [],
        **dict.fromkeys(_INERT, _Inert()),
        **dict.fromkeys(_COUNTERS, 0),
        **dict.fromkeys(_COMMANDS),
    }


def _answers(hardware: Hardware) -> Iterator[tuple[Any, dict[str, Any]]]:
    for owner in (torch.cuda, torch.cuda.random, torch.cuda.memory, torch.accelerator):
        yield owner, _cuda_answers(hardware)
    for other in (torch.backends.mps, torch.mps, torch.xpu):  # which this machine may well have
        yield other, {"is_available": False, "is_built": False, "device_count": 0}
    if hardware.is_cuda:
        yield (
            torch.cuda.nvtx,
            dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), 0),
        )
        yield torch.cuda.profiler, dict.fromkeys(("start", "stop"))
        yield torch.backends.cudnn, {"is_available": True}
        has_flash = has_flash_attention(hardware)
        yield torch.backends.cuda, {"is_built": True, "is_flash_attention_available": has_flash}


@functools.cache
def _has_native_code(package: str) -> bool:
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(
        file.suffix in (".so", ".pyd", ".dll", ".dylib") for f in folders for file in Path(f).rglob("*")
    )


def _is_installed(frame: FrameType) -> bool:
    """Whether its package was installed, be that in site-packages or with `pip install --target`."""
    folders = getattr(sys.modules.get(package := frame_package(frame)), "__path__", ())
    return author_of(frame) is Author.LIBRARY or any(
        any(Path(f).parent.glob(f"{package}-*.dist-info")) for f in folders
    )


def _hears_truth(frame: FrameType) -> bool:
    """Whether the caller would act on the answer: torch, leanstep, or a library with kernels to load."""
    package = frame_package(frame)
    return package in ("torch", OWN_PACKAGE) or (_is_installed(frame) and _has_native_code(package))


def _answering(real: Any, answer: Any) -> Any:
    def ask(*args: Any, **kwargs: Any) -> Any:
        if _hears_truth(sys._getframe(1)):
            return real(*args, **kwargs)
        return answer(*args, **kwargs) if isinstance(answer, FunctionType) else answer

    def make(*args: Any, **kwargs: Any) -> Any:
        return answer if is_users(sys._getframe(2)) else real(*args, **kwargs)

    return _made_by(real, make) if isinstance(real, type) else functools.wraps(real)(ask)


def _made_by(real: type, make: Callable[..., Any]) -> type:
    """A class whose instances come from `make`, since annotations and isinstance need a class."""
    methods = {
        "__call__": lambda cls, *args, **kwargs: make(*args, **kwargs),
        "__instancecheck__": lambda cls, value: isinstance(value, real),
    }
    made: type = type("Mocked", (type(real),), methods)(real.__name__, (real,), {})
    return made


@contextlib.contextmanager
def answering_as(hardware: Hardware) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, answers in _answers(hardware):
            for name, answer in answers.items():
                if hasattr(owner, name):
                    stack.enter_context(patch.object(owner, name, _answering(getattr(owner, name), answer)))
        if hardware.is_cuda:
            generator = torch.Generator
            stack.enter_context(
                patch.object(torch, "Generator", _made_by(generator, lambda device=0: generator()))
            )
            stack.enter_context(patch.object(torch.cuda.nvtx, "range", lambda *args, **kwargs: _Range()))
        yield


class _Range(contextlib.ContextDecorator, contextlib.nullcontext[None]):
    """A range of NVTX, which encloses a block or decorates a function."""
