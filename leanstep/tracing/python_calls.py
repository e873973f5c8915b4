"""Sees what a step does to tensors without calling an operator."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from leanstep.tracing.fakes import check_readable, is_fake

_READS_MEMORY = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Host(Protocol):
    """The simulation that these calls happen in."""

    is_paused: bool

    def take_in(self, tensor: Tensor) -> None:
        """A real CUDA tensor is about to be used."""

    def guard(self, tensor: Tensor) -> None:
        """The tensor is about to be pointed at other data."""

    def assume(self, text: str, uncertain_bytes: int) -> None: ...


class PythonCalls(TorchFunctionMode):
    _looked_at: frozenset[Any] = frozenset({*_READS_MEMORY, _SET_DATA})

    def __init__(self, host: Host | None) -> None:
        super().__init__()
        self._host = host
        self._looks_at_all = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (kwargs or function in self._looked_at or self._looks_at_all):
            return function(*args)
        host = self._host
        if function in _READS_MEMORY and args[0].layout is torch.strided and is_fake(args[0]):
            check_readable(args[0])
        if host is not None:
            if host.is_paused:
                return function(*args, **(kwargs or {}))
            if function == _SET_DATA:
                host.guard(args[0])
            elif function in _READS_MEMORY and is_fake(args[0]):
                host.assume("Values read into Python or NumPy are not known, and were taken as 0", 0)
        return self._call(function, args, kwargs or {})

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)
