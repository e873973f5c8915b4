"""Intercept a function for a while."""

import functools
import importlib.machinery
import operator
import sys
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


class _AfterImport:
    """Calls an action once the user's code has imported a module."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self._action(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


@contextmanager
def once_imported(name: str, patch_module: Callable[[Any, ExitStack], None]) -> Iterator[None]:
    """Patch a module now, or as soon as it is imported. Importing it first could take seconds."""
    with ExitStack() as stack:
        if sys.modules.get(name) is not None:
            patch_module(sys.modules[name], stack)
        else:
            finder = _AfterImport(name, lambda module: patch_module(module, stack))
            sys.meta_path.insert(0, finder)
            stack.callback(sys.meta_path.remove, finder)
        yield
