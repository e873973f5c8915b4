"""Where a watched script's tensors live, and which of its passes need not be run again.

The script's data stays real, on the host and out of the trace, until it moves to the device or
meets the model. So a data set is read and shuffled as usual, and is not counted.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._torch import has_default_device, no_dispatch_modes, no_function_modes, unobserved
from leanstep.core import tracer
from leanstep.core.frames import OWN_PACKAGE, frame_package
from leanstep.core.trace import Trace
from leanstep.core.trees import leaves, map_tensors, tensors_in
from leanstep.targets.script.tidy import EVALUATION, SKIPPED
from leanstep.targets.user_code import frames_from, is_users
from leanstep.tracing.fakes import fake_like, is_fake
from leanstep.tracing.phases import this_thread

_PASSES_RUN = 3  # of alike micro-batches: the first has no gradients yet, and by the third all has settled
_IS_CUDA = Tensor.is_cuda.__get__  # type: ignore[attr-defined]


def operands(args: Iterable[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and not (value and isinstance(value[0], int | float)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def writes(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    in_place = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")
    return name in in_place or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")


def is_bookkeeping(function: Any) -> bool:
    return getattr(function, "__name__", "") in ("__get__", "__set__", "_has_compatible_shallow_copy_type")


class ScriptContext:
    """Runs everything as it is. With a tracker, on a device that is not the host, that records it all."""

    def __init__(self, tracker: Any = None) -> None:
        self.tracker = tracker
        self.trace: Trace | None = None
        self.named_cuda = False
        self._owner = this_thread()
        self._adopted: set[nn.Module] = set()

    def is_elsewhere(self) -> bool:
        """Whether this runs in a loader's worker, or another thread."""
        return self._owner != this_thread()

    def recording(self, on: bool = True) -> AbstractContextManager[None]:
        return nullcontext()

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a torch function that the script calls itself, outside any model."""
        return function(*args, **kwargs)

    def call(
        self, real: Any, module: nn.Module, args: Any, kwargs: Any, *, evaluates: bool, passes: int
    ) -> Any:
        if module not in self._adopted:
            self._adopted.add(module)
            self.adopt([module], None)
        tracer.note(EVALUATION, evaluates)
        try:
            return real(module, *args, **kwargs)
        finally:
            tracer.note(EVALUATION, False)

    def adopt(self, modules: Iterable[nn.Module], optimizer: torch.optim.Optimizer | None) -> None:
        if self.tracker is not None:
            for module in modules:
                self.tracker.adopt(model=module)
            self.tracker.adopt(optimizer=optimizer)

    @staticmethod
    def clone(tensor: Tensor) -> Tensor:
        with unobserved():
            copy = fake_like(tensor) if is_fake(tensor) else tensor.detach().to("cpu", copy=True)
            return copy.requires_grad_(tensor.requires_grad and tensor.is_leaf)

    def close(self) -> None:
        """Take the trace, before the script's variables are released."""
        if self.tracker is not None and self.trace is None:
            self.trace = self.tracker.trace()


class CountingContext(ScriptContext):
    """Reads the CUDA allocator's own peak, leaving out evaluation."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.peak_bytes = device, 0

    def call(
        self, real: Any, module: nn.Module, args: Any, kwargs: Any, *, evaluates: bool, passes: int
    ) -> Any:
        if not evaluates:
            return real(module, *args, **kwargs)
        self.close()
        try:
            return real(module, *args, **kwargs)
        finally:
            torch.cuda.reset_peak_memory_stats(self._device)

    def close(self) -> None:
        self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated(self._device))


class HostContext(ScriptContext):
    """The CPU is the host, and is the device or stands in for it."""

    def __init__(self, tracker: Any, *, is_cuda: bool) -> None:
        super().__init__(tracker)
        self._is_cuda = is_cuda
        self._evaluated: set[Any] = set()
        self._results: dict[Any, tuple[Any, list[bool]]] = {}

    @contextmanager
    def recording(self, on: bool = True) -> Iterator[None]:
        before, self.tracker.is_paused = self.tracker.is_paused, not on
        try:
            yield
        finally:
            self.tracker.is_paused = before

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is Tensor.pin_memory:
            return args[0]
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        with unobserved():
            tensors = operands(args, kwargs)
            on_host = self.is_elsewhere() or not self._is_on_device(function, args, kwargs, tensors)
        if on_host:
            with no_dispatch_modes():
                return function(*args, **kwargs)
        if self._is_cuda and function == _IS_CUDA and _is_asked_by_user():
            return True
        with self.recording():
            if not is_bookkeeping(function):
                keep = 1 if writes(function) and tensors and not tensors[0].requires_grad else 0
                args, kwargs = (*args[:keep], *map(self._placed, args[keep:])), self._placed(kwargs)
            return function(*args, **kwargs)

    def _is_on_device(self, function: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
        device = args[1] if function is Tensor.to and len(args) > 1 else kwargs.get("device")
        is_cuda = function is Tensor.cuda or type(device) is int or "cuda" in str(_device_or_none(device))
        self.named_cuda |= is_cuda or has_default_device()
        # torch.device("cpu") may be the `.device` of a tensor that only stands in on the CPU.
        if is_cuda or isinstance(device, torch.device) or kwargs.get("requires_grad"):
            return True
        if tensors:
            return any(t.requires_grad or self.tracker.tracks(t) or is_fake(t) for t in tensors)
        return (device is None and has_default_device()) or _is_building_module()

    def _placed(self, value: Any) -> Any:
        if type(value) in (list, tuple) and any(isinstance(item, Tensor) for item in value):
            return type(value)(map(self._placed, value))
        if type(value) is dict:
            return {key: self._placed(item) for key, item in value.items()}
        return self._uploaded(value) if isinstance(value, Tensor) else value

    def _uploaded(self, tensor: Tensor) -> Tensor:
        with unobserved():
            is_plain = tensor.layout is torch.strided and tensor.is_cpu and not nn.parameter.is_lazy(tensor)
            if not is_plain or not tensor.dim() or tensor.grad_fn is not None or self.tracker.tracks(tensor):
                return tensor
        copy = self._allocated_like(tensor)
        tracer.label(copy, "parameters" if tensor.requires_grad else "inputs")
        if not tensor.requires_grad:
            return copy
        with unobserved():
            tensor.data = copy  # a weight keeps its identity
        return tensor

    @staticmethod
    def _allocated_like(tensor: Tensor) -> Tensor:
        with unobserved():
            shape, dtype, stride = (
                tensor.shape,
                tensor.dtype,
                torch.empty_like(tensor, device="meta").stride(),
            )
        with no_function_modes():
            copy = torch.empty_strided(shape, stride, dtype=dtype)
        with unobserved(), torch.no_grad():
            return copy if is_fake(copy) or is_fake(tensor) else copy.copy_(tensor)

    def call(
        self, real: Any, module: nn.Module, args: Any, kwargs: Any, *, evaluates: bool, passes: int
    ) -> Any:
        if module not in self._adopted:
            for parameter in module.parameters():
                self._uploaded(parameter)
        args, kwargs = map_tensors(self._uploaded, (args, kwargs))
        is_skippable = tracer.simulated() and (evaluates or passes >= _PASSES_RUN - 1)
        key = _signature(module, args, kwargs) if is_skippable else None
        if key in self._results and (evaluates or passes >= _PASSES_RUN):
            if not evaluates:
                tracer.note(SKIPPED)
            real = self._replay(*self._results[key])
        result = super().call(real, module, args, kwargs, evaluates=evaluates, passes=passes)
        if evaluates and key not in self._evaluated:  # the second runs too, beside the first one's outputs
            self._evaluated.add(key)
        elif is_skippable and key not in self._results:
            with_gradient = [tensor.requires_grad for tensor in tensors_in(result)]
            self._results[key] = map_tensors(self.clone, result), with_gradient
        return result

    def _replay(self, template: Any, with_gradient: list[bool]) -> Callable[..., Any]:
        """Make only the outputs of a pass, since one like it has been seen and costs the same."""

        def replay(*args: Any, **kwargs: Any) -> Any:
            flags = iter(with_gradient)
            with unobserved():
                anchor = torch.zeros((), requires_grad=True)

            def remade(tensor: Tensor) -> Tensor:
                if next(flags):
                    return _Replayed.apply(anchor, lambda: self._allocated_like(tensor))  # type: ignore[no-any-return]
                return self._allocated_like(tensor)

            return map_tensors(remade, template)

        return replay


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        context.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[None, None]:
        return None, None


def _signature(module: nn.Module, args: Any, kwargs: Any) -> Any:
    def summary(leaf: Any) -> Any:
        if isinstance(leaf, int | float | str | None):
            return leaf
        return type(leaf), *((tensor.shape, tensor.dtype) for tensor in tensors_in(leaf))

    parts = tuple((path, summary(leaf)) for path, leaf in leaves((args, kwargs)).items())
    return module, module.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), parts


def _device_or_none(value: Any) -> Any:
    return value if isinstance(value, str | torch.device) else None


def _is_asked_by_user() -> bool:
    callers = (f for f in frames_from(sys._getframe()) if frame_package(f) != OWN_PACKAGE)
    return is_users(next(callers))


def _is_building_module() -> bool:
    frames = (frame for frame in frames_from(sys._getframe()) if frame.f_code.co_name == "__init__")
    return any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in frames)
