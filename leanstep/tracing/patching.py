"""Intercept a function for a while."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from leanstep import _torch

Interception = tuple[Any, str, Callable[..., Any]]  # an owner, one of its attributes, and a hook


@contextmanager
def intercepted(interceptions: Iterable[Interception]) -> Iterator[None]:
    """Send calls of each attribute to its hook, with the real function as the first argument."""
    with ExitStack() as stack:
        for owner, name, hook in interceptions:
            stack.enter_context(patch.object(owner, name, _through(hook, getattr(owner, name))))
        yield


def _through(hook: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(real, *args, **kwargs)

    return call


def patched_in_thread(owner: Any, name: str, replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a function for this thread alone."""
    real, thread = getattr(owner, name), threading.get_ident()

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else real)(*args, **kwargs)

    return _torch.patched(owner, name, call)
