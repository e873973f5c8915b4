"""The guard of a replay: the user's Python must make the very calls that it made at the capture.

It runs on every step, on placeholders and with no kernel behind it, so it sees whatever a plain loop
would: a counter, a schedule, the clock. That costs the host less than a forward pass, and the device nothing.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leanstep import _torch
from leanstep.core import trees
from leanstep.core.frames import Line, caller_line, package_of, where
from leanstep.runtime.normalisers import DECISIONS

Decisions = Mapping[Line, Any]
_ATOMS = (
    type(None),
    type(...),
    int,
    float,
    str,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
_PLAIN = (Tensor, nn.Parameter)
# Any other call must give tensors: its answer might depend on values, or on where they are stored.
_ABOUT_THE_LAYOUT = """
    size shape dim ndim ndimension numel nelement __len__ stride dtype device layout is_contiguous
    is_floating_point is_complex element_size itemsize nbytes requires_grad is_cuda is_cpu is_meta is_mps
    is_xpu is_xla is_sparse is_nested is_quantized get_device result_type is_conj is_neg __hash__
"""
_LOOKS = frozenset(_ABOUT_THE_LAYOUT.split())
_VIEWS = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})
_outline = attrgetter("shape", "dtype", "requires_grad")


class Unrepeatable(Exception):
    """The pass does something that a replay would not. The text says what."""


class _Differs(BaseException):
    """Leaves the user's code, whatever that catches."""


class _Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    modes: tuple[bool, bool]


class CallRecord:
    """The calls into torch of one plain forward pass."""

    def __init__(
        self, forward: Callable[[Any], Any], batch: Any, decisions: Decisions, device: torch.device
    ) -> None:
        """`decisions` answers where the code branches on a tensor."""
        self._forward, self._device = forward, device
        recorder = _Recorder(decisions, device)
        self._inputs = [recorder.input(tensor) for tensor in trees.tensors_in(batch)]
        self._result = self._run(batch, recorder)
        self._calls, self._outside = recorder.calls, list(recorder.outside.values())
        self._storages = [tensor.untyped_storage() for tensor in self._outside]  # a graph has their addresses
        self._setting = self._setting_now()

    def _run(self, batch: Any, mode: AbstractContextManager[Any]) -> Any:
        inputs = iter(self._inputs)
        batch = trees.map_tensors(lambda _: next(inputs), batch)
        with torch.enable_grad(), mode:
            return list(trees.leaves(self._forward(batch)).items())

    def _setting_now(self) -> Any:
        backends: Any = torch.backends
        tensors = self._outside
        return (
            [list(map(look, tensors)) for look in (Tensor.data_ptr, Tensor.stride, _outline)],
            (backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision),
            (torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled()),
            (torch.get_autocast_dtype(self._device.type), _torch.saved_tensor_hooks()),
        )

    def has_moved(self) -> bool:
        """Whether a weight or a buffer is no longer where it was, or torch has been set up otherwise."""
        return bool(self._setting_now() != self._setting)

    def difference(self, batch: Any) -> str:
        """Run the user's Python, and say where it departs from the record; empty if it does not."""
        checker = _Checker(self._calls, self._device.type)
        try:
            result = self._run(batch, checker)
        except _Differs:
            result = None
        except Exception:  # if it is the user's own, the real pass will raise it too
            return checker.difference or "the step fails without data"
        if not checker.difference and (next(checker.calls, None) or not _is_same(result, self._result)):
            return "the step returns something else than before"
        return checker.difference


class _Checker(TorchFunctionMode):
    def __init__(self, calls: list[_Call], kind: str) -> None:
        super().__init__()
        self.calls, self.difference, self._kind = iter(calls), "", kind

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _torch.GRAD_SWITCH:
            return func(*args)
        call = next(self.calls, None)
        if (
            call is None
            or func != call.function
            or not (
                (len(args) == len(call.args) and all(map(is_, args, call.args))) or _is_same(args, call.args)
            )
            or ((kwargs or call.kwargs) and not _is_same(kwargs, call.kwargs))
            or (torch.is_grad_enabled(), torch.is_autocast_enabled(self._kind)) != call.modes
            or _torch.in_custom_function()
        ):
            self.difference = self.difference or f"the step does something else {where()} than before"
            raise _Differs
        return call.result.copy() if type(call.result) is list else call.result


def _is_same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(map(_is_same, first.values(), map(second.get, first)))
    if isinstance(first, slice):
        return _is_same((first.start, first.stop, first.step), (second.start, second.stop, second.step))
    return isinstance(first, _ATOMS) and bool(first == second)


class _Recorder(TorchFunctionMode):
    """The user's code holds placeholders, as it will when it is checked. Fake tensors give the answers."""

    def __init__(self, decisions: Decisions, device: torch.device) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.outside: dict[int, Tensor] = {}  # weights, buffers, and whatever else the pass finds
        self._decisions, self._device = decisions, device
        self._mode = _torch.fake_tensor_mode()
        self._fakes: dict[int, Tensor] = {}  # by what the user's code holds
        self._held: dict[int, Tensor] = {}  # and the other way round

    def input(self, tensor: Tensor) -> Tensor:
        return self._placeholder(self._mode.from_tensor(tensor))  # type: ignore[no-any-return]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _torch.GRAD_SWITCH:
            return func(*args)
        if _torch.in_custom_function() or _torch.saved_tensor_hooks():
            raise Unrepeatable(f"the code {where()} has Python of its own in the backward pass")
        kwargs, name = kwargs or {}, _name(func)
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(self._device.type)
        fake_args, fake_kwargs = _mapped(self._fake, (args, kwargs))
        if func in DECISIONS:
            if (line := caller_line()) not in self._decisions:
                raise Unrepeatable(f"Python reads a tensor's value {where(line)}")
            result = self._decisions[line]
        else:
            if not _is_torchs(func) or name in ("grad", "backward", "register_hook", "__set__"):
                raise Unrepeatable(f"{name} {where()} is more than a kernel")
            try:
                with self._mode:
                    found = func(*fake_args, **fake_kwargs)
            except Exception as error:
                raise Unrepeatable(f"{name} {where()} needs data") from error
            if name not in _LOOKS and name != "__setitem__" and not trees.flat_tensors(found):
                raise Unrepeatable(f"{name} {where()} brings a tensor into Python")
            result = found if name in _LOOKS else _mapped(self._placeholder, found)
        self.calls.append(_Call(func, _copied(args), _copied(kwargs), _copied(result), modes))
        return result

    def _fake(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            if not isinstance(value, _ATOMS):
                raise Unrepeatable(f"a call {where()} takes a {type(value).__name__}")
            return value
        if id(value) not in self._fakes:
            is_dense = value.layout == torch.strided and not value.is_nested
            if type(value) not in _PLAIN or not is_dense or value.device != self._device or value.grad_fn:
                raise Unrepeatable(f"a tensor {where()} is no ordinary one on the device")
            self.outside[id(value)] = value
            self._pair(value, self._mode.from_tensor(value))
        return self._fakes[id(value)]

    def _placeholder(self, fake: Any) -> Any:
        if not isinstance(fake, Tensor):
            return fake
        if id(fake) not in self._held:
            if fake.device != self._device:
                raise Unrepeatable(f"the step computes on the host {where()}")
            self._pair(torch.empty(0, device="meta"), fake)
        return self._held[id(fake)]

    def _pair(self, held: Tensor, fake: Tensor) -> None:
        self._fakes[id(held)], self._held[id(fake)] = fake, held


def _copied(value: Any) -> Any:
    """The user's code may change a list afterwards."""
    return _mapped(lambda leaf: leaf, value)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, torch.Size):
        return value
    if isinstance(value, tuple | list):
        return trees.rebuilt(value, {place: _mapped(function, item) for place, item in enumerate(value)})
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_mapped(function, (value.start, value.stop, value.step)))
    return function(value)


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "a call")
    return str(function.__self__.__name__ if name == "__get__" else name)


@cache
def _is_torchs(function: Any) -> bool:
    """Whether it is one of torch's own functions. A library's operator may run Python of its own."""
    if getattr(function, "__name__", "") == "__get__":
        return _name(function) in _LOOKS | _VIEWS
    module = getattr(getattr(function, "__objclass__", function), "__module__", None) or ""
    return package_of(module) == "torch" and (not module.startswith("torch._ops") or module.endswith(".aten"))
