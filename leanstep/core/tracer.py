"""How a running step tells an observer what tensors alone do not show. Free when nobody observes."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch

from leanstep.core.trace import Category

T = TypeVar("T")
UNLIKE = 3  # rounds of a loop that `alike` runs besides the one that stands for the rest


class Observer(Protocol):
    simulated: bool  # tensors hold no data, and CPU tensors stand in for the device's

    def note(self, kind: str, value: Any = None) -> None: ...

    def label(self, tensor: torch.Tensor, category: Category) -> None: ...

    def put_on_host(self, tensor: torch.Tensor) -> None: ...

    def is_on_host(self, tensor: torch.Tensor) -> bool: ...


class _Observers(threading.local):
    """A simulation belongs to its thread. Real tensors' observer is shared: CUDA's backward has a thread."""

    shared: Observer | None = None
    own: Observer | None = None


_observers = _Observers()


def _observer() -> Observer | None:
    return _observers.own or _Observers.shared


@contextmanager
def observed_by(observer: Observer | None) -> Iterator[None]:
    own, shared = _observers.own, _Observers.shared
    is_shared = not (observer.simulated if observer is not None else own)
    _observers.own = None if is_shared else observer
    _Observers.shared = observer if is_shared else shared
    try:
        yield
    finally:
        _observers.own = own
        if is_shared:
            _Observers.shared = shared


def simulated() -> bool:
    return _observers.own is not None


def note(kind: str, value: Any = None) -> None:
    """See `leanstep.core.trace.Note` for the kinds."""
    if (observer := _observer()) is not None:
        observer.note(kind, value)


def label(tensor: torch.Tensor, category: Category) -> torch.Tensor:
    if (observer := _observer()) is not None:
        observer.label(tensor, category)
    return tensor


def put_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Say that this tensor's storage has been host memory ever since it was allocated."""
    if (observer := _observer()) is not None:
        observer.put_on_host(tensor)
    return tensor


def is_on_host(tensor: torch.Tensor) -> bool:
    return (observer := _observer()) is not None and observer.is_on_host(tensor)


def alike(items: Sequence[T]) -> Iterator[T]:
    """Every item. In a simulation, the second stands for all but the first and the last two."""
    if not simulated() or len(items) < UNLIKE + 2:
        yield from items
        return
    yield items[0]
    note("loop", len(items) - UNLIKE)
    yield items[1]
    note("end loop")
    yield from items[-2:]


@contextmanager
def slower_host(factor: float) -> Iterator[None]:
    """Operators inside pass through Python code of ours."""
    note("slower host", factor)
    try:
        yield
    finally:
        note("slower host", 1 / factor)
