"""Sends whatever names CUDA to the CPU, which stands in for it."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core import tracer
from leanstep.core.trees import flat_tensors
from leanstep.tracing.fakes import CPU
from leanstep.tracing.patching import patched_in_thread
from leanstep.tracing.python_calls import Host, PythonCalls


def _names_cuda(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _moved(tensor: Tensor, *, to_host: bool) -> Tensor:
    """A real copy, if the tensor crosses between host and device."""
    if (
        not tracer.simulated()
        or tracer.is_on_host(tensor) == to_host
        or isinstance(tensor, torch.nn.Parameter)
    ):
        return tensor
    if tensor.layout is not torch.strided:
        return tensor
    copy = torch.empty_like(tensor, device=CPU)
    return (tracer.put_on_host(copy) if to_host else copy).copy_(tensor)


class Redirect(PythonCalls):
    _looked_at = PythonCalls._looked_at | {Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.pin_memory}

    def __init__(self, host: Host | None) -> None:
        super().__init__(host)
        self._looks_at_all = torch.cuda.is_initialized()  # any argument may be a real CUDA tensor

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._looks_at_all and self._host is not None:
            for tensor in flat_tensors(*args, *kwargs.values()):
                if tensor.is_cuda:
                    self._host.take_in(tensor)
        if function is Tensor.to:
            return self._to(args, kwargs)
        if function is Tensor.cuda:
            return _moved(args[0], to_host=False)
        if function is Tensor.cpu or function is Tensor.pin_memory:
            return _moved(args[0], to_host=True)
        if kwargs:
            if _names_cuda(kwargs.get("device")):
                kwargs = kwargs | {"device": CPU}
            if kwargs.get("pin_memory"):
                return tracer.put_on_host(function(*args, **(kwargs | {"pin_memory": False})))
        return function(*args, **kwargs)

    @staticmethod
    def _to(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        tensor, *rest = args
        device = rest[0] if rest else kwargs.get("device")
        if not isinstance(device, str | int | torch.device):
            return tensor.to(*rest, **kwargs)
        if _names_cuda(device):
            rest, kwargs = ([CPU, *rest[1:]], kwargs) if rest else (rest, kwargs | {"device": CPU})
        # A torch.device("cpu") may have come from a stand-in's .device, so it means the device.
        return _moved(tensor, to_host=False).to(*rest, **kwargs)


def _for_the_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda device_type="cuda": function("cpu" if device_type == "cuda" else device_type)


@contextmanager
def cuda_redirected(host: Host | None) -> Iterator[None]:
    mode = Redirect(host)
    start_autocast, run_backward = torch.autocast.__init__, getattr(*_torch.BACKWARD_ENTRY)

    @functools.wraps(start_autocast)
    def autocast_on_cpu(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            is_nested = torch.is_autocast_enabled("cpu")
            device_type, dtype = "cpu", dtype or (None if is_nested else torch.float16)
        start_autocast(self, device_type, dtype, *args, **kwargs)

    enter, leave = torch.autocast.__enter__, torch.autocast.__exit__
    twins: list[Any] = []

    def enter_on_cpu(self: Any) -> Any:
        """For one that was made before the simulation, as accelerate's and a decorator's are."""
        twins.append(twin := copy.copy(self))
        twin.device = "cpu" if twin.device == "cuda" else twin.device
        enter(twin)
        return self

    def backward_in_mode(*args: Any, **kwargs: Any) -> Any:
        """Enter the mode again: torch leaves function modes in backward, but recomputation needs this one."""
        with ExitStack() as stack:
            if not _torch.function_mode_is_active(mode):
                stack.enter_context(mode)
            return run_backward(*args, **kwargs)

    with (
        patched_in_thread(torch.autocast, "__init__", autocast_on_cpu),
        patched_in_thread(torch.autocast, "__enter__", enter_on_cpu),
        patched_in_thread(torch.autocast, "__exit__", lambda self, *error: leave(twins.pop(), *error)),
        patched_in_thread(torch, "is_autocast_enabled", _for_the_cpu(torch.is_autocast_enabled)),
        patched_in_thread(torch, "get_autocast_dtype", _for_the_cpu(torch.get_autocast_dtype)),
        patched_in_thread(*_torch.BACKWARD_ENTRY, backward_in_mode),
        patched_in_thread(torch.nn.Module, "to", _given_the_cpu(torch.nn.Module.to)),
        patched_in_thread(_torch.DeviceContext, "__init__", _given_the_cpu(_torch.DeviceContext.__init__)),
        mode,
    ):
        yield


def _given_the_cpu(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that takes a device, and that no function mode sees, to get the CPU for CUDA."""

    @functools.wraps(method)
    def on_cpu(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if args and _names_cuda(args[0]):
            args = (CPU, *args[1:])
        return method(owner, *args, **kwargs)

    return on_cpu
