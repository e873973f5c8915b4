"""Make a simulated script take the path it would take on the planned device."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from leanstep.core.errors import UsageError
from leanstep.core.frames import OWN_PACKAGE, frame_package
from leanstep.core.hardware import Hardware
from leanstep.targets.user_code import is_users
from leanstep.tracing.patching import Interception, intercepted

AS_ONE_PROCESS = (
    "leanstep watches one process: give the script the arguments for that after `--`, "
    "and leanstep --gpus N to plan for several cards."
)
_COUNTERS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_COMMANDS = (
    "synchronize", "empty_cache", "set_device", "set_device_index", "init", "reset_peak_memory_stats",
    "reset_max_memory_allocated", "set_per_process_memory_fraction", "set_rng_state", "set_rng_state_all",
)  # fmt: skip


class _Inert(contextlib.nullcontext[Any]):
    """A stream, an event or a device guard."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def elapsed_time(self, other: Any) -> float:
        return 1.0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self


class _OneRank(DistributedDataParallel):
    """What is left of the wrapper with nobody to exchange gradients with."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> Any:
        return contextlib.nullcontext()

    def register_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        return

    __getstate__: Any = torch.nn.Module.__getstate__
    __setstate__: Any = torch.nn.Module.__setstate__


def _join_alone(
    real: Any,
    backend: Any = None,
    init_method: Any = None,
    timeout: Any = None,
    world_size: int = -1,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Start a group of one rank with no network, whatever backend and address the script names."""
    ranks = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", "1"))
    if ranks > 1:
        raise UsageError(f"The script would wait for {ranks} ranks. {AS_ONE_PROCESS}")
    real("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


def _answers(hardware: Hardware) -> dict[str, Any]:
    if not hardware.is_cuda:
        return {"is_available": False, "device_count": 0, "current_accelerator": None}
    major, minor = hardware.capability
    size = hardware.capacity_bytes
    return {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "current_device_index": 0,
        "current_accelerator": torch.device("cuda"),
        "is_bf16_supported": hardware.supports_bf16,
        "is_tf32_supported": hardware.supports_bf16,
        "is_current_stream_capturing": False,
        "get_device_name": hardware.name,
        "get_device_capability": hardware.capability,
        "get_device_properties": SimpleNamespace(
            name=hardware.name, total_memory=size, major=major, minor=minor
        ),
        "mem_get_info": (size - hardware.context_bytes, size),
        "memory_summary": "",
        "get_rng_state": torch.get_rng_state(),
        "get_rng_state_all": [],
        **dict.fromkeys(("Event", "Stream", "stream", "current_stream", "device"), _Inert()),
        **dict.fromkeys(_COUNTERS, 0),
        **dict.fromkeys(_COMMANDS),
    }


def _answering(real: Any, answer: Any) -> Any:
    """Wrap a function to give `answer`, except to torch and leanstep, which would act on it."""

    def ask(*args: Any, **kwargs: Any) -> Any:
        hears_truth = frame_package(sys._getframe(1)) in ("torch", OWN_PACKAGE, "triton")
        return real(*args, **kwargs) if hears_truth else answer

    if not isinstance(real, type):
        return functools.wraps(real)(ask)

    def make(*args: Any, **kwargs: Any) -> Any:
        return answer if is_users(sys._getframe(2)) else real(*args, **kwargs)

    return _made_by(real, make)


def _made_by(real: type, make: Callable[..., Any]) -> type:
    """A class whose instances come from `make`, since annotations and isinstance need a class."""
    methods = {
        "__call__": lambda cls, *args, **kwargs: make(*args, **kwargs),
        "__instancecheck__": lambda cls, value: isinstance(value, real),
    }
    made: type = type("Mocked", (type(real),), methods)(real.__name__, (real,), {})
    return made


@contextlib.contextmanager
def mocked_device(hardware: Hardware, seen: set[str], *, real_gpu: bool) -> Iterator[None]:
    """Answer as the planned device. `seen` collects the features that were asked for and left out."""

    def compile_nothing(model: Any = None, *args: Any, **kwargs: Any) -> Any:
        seen.add("compile")
        return (lambda model: model) if model is None else model

    def loader(real: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        real(self, *args, **kwargs)
        self.pin_memory = False

    def scaler(real: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        real(self, "cpu", enabled=False)  # it holds two numbers, and nothing overflows here

    def load(real: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return real(file, "cpu", *args, **kwargs)

    def one_replica(real: Any, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        seen.add("DataParallel")
        torch.nn.Module.__init__(self)
        self.module, self.device_ids = module, []

    def one_rank(real: Any, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        seen.add("DistributedDataParallel")
        torch.nn.Module.__init__(self)
        self.module, self.__class__ = module, _OneRank

    hooks: list[Interception] = [
        (DataLoader, "__init__", loader),
        (torch.amp.GradScaler, "__init__", scaler),
        (torch, "load", load),
        (torch.nn.DataParallel, "__init__", one_replica),
        (DistributedDataParallel, "__init__", one_rank),
    ]
    if torch.distributed.is_available():
        hooks.append((torch.distributed, "init_process_group", _join_alone))
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(torch, "compile", compile_nothing))
        stack.enter_context(patch.object(torch.nn.Module, "compile", compile_nothing))
        for name, answer in () if real_gpu else _answers(hardware).items():
            for owner in (torch.cuda, torch.cuda.random, torch.cuda.memory, torch.accelerator):
                if hasattr(owner, name):
                    stack.enter_context(patch.object(owner, name, _answering(getattr(owner, name), answer)))
        if hardware.is_cuda and not real_gpu:
            generator = torch.Generator
            stack.enter_context(
                patch.object(torch, "Generator", _made_by(generator, lambda device=0: generator()))
            )
        stack.enter_context(intercepted([] if real_gpu else hooks))
        yield
