"""Act on a module once the user's code has imported it."""

import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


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
