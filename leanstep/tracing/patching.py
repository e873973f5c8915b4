"""Intercept a function for a while."""

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from leanstep import _torch

Interception = tuple[Any, str, Callable[..., Any]]  # an owner, one of its attributes, and a hook
_ENDED: dict[Any, Callable[[], Any]] = {}  # those that a later one still covers, and what takes each away


@contextmanager
def intercepted(interceptions: Iterable[Interception]) -> Iterator[None]:
    """Send calls of each attribute to its hook, with the real function as the first argument.

    Interceptions may end in any order.
    """
    with ExitStack() as stack:
        for owner, name, hook in interceptions:
            stack.callback(_install(owner, name, hook))
        yield


def _install(owner: Any, name: str, hook: Callable[..., Any]) -> Callable[[], None]:
    real = getattr(owner, name)

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(real, *args, **kwargs)

    def remove() -> None:
        nonlocal hook
        hook, _ENDED[call] = operator.call, functools.partial(patcher.__exit__, None, None, None)
        while (restore := _ENDED.pop(getattr(owner, name, None), None)) is not None:
            restore()

    patcher = patch.object(owner, name, call)
    patcher.__enter__()
    return remove


def patched_in_thread(owner: Any, name: str, replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a function for this thread alone."""
    real, thread = getattr(owner, name), threading.get_ident()

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else real)(*args, **kwargs)

    return _torch.patched(owner, name, call)
