"""How a running step tells an observer what tensors alone do not show. Free when nobody observes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch

from leanstep.core.trace import Category

T = TypeVar("T")


class Observer(Protocol):
    simulated: bool  # tensors hold no data, and CPU tensors stand in for the device's

    def note(self, kind: str, value: Any = None) -> None: ...

    def label(self, tensor: torch.Tensor, category: Category) -> None: ...

    def put_on_host(self, tensor: torch.Tensor) -> None: ...

    def is_on_host(self, tensor: torch.Tensor) -> bool: ...


# Not thread-local: on CUDA the backward pass has its own thread.
_observer: Observer | None = None


@contextmanager
def observed_by(observer: Observer | None) -> Iterator[None]:
    global _observer
    previous, _observer = _observer, observer
    try:
        yield
    finally:
        _observer = previous


def simulated() -> bool:
    return _observer is not None and _observer.simulated


def note(kind: str, value: Any = None) -> None:
    """See `leanstep.trace.Note` for the kinds."""
    if _observer is not None:
        _observer.note(kind, value)


def label(tensor: torch.Tensor, category: Category) -> torch.Tensor:
    if _observer is not None:
        _observer.label(tensor, category)
    return tensor


def put_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Say that this tensor's storage has been host memory ever since it was allocated."""
    if _observer is not None:
        _observer.put_on_host(tensor)
    return tensor


def is_on_host(tensor: torch.Tensor) -> bool:
    return _observer is not None and _observer.is_on_host(tensor)


def alike(items: Sequence[T]) -> Iterator[T]:
    """Every item. In a simulation, the second stands for all but the first and the last two."""
    if not simulated() or len(items) < 5:
        yield from items
        return
    yield items[0]
    note("loop", len(items) - 3)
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
