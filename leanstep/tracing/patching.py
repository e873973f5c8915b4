"""Intercept a function for a while."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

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
