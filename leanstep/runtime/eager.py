"""Keeps the user's `torch.compile` away from a step's own hooks.

The compiler would trace wrappers and modes as if they were the model, and a loss's counts would go unseen.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from leanstep.runtime.blocks import Forward


class Eager:
    def __init__(self) -> None:
        self._stance: Any = None

    @contextmanager
    def forced(self) -> Iterator[None]:
        self._stance = torch.compiler.set_stance("force_eager")
        try:
            with self._stance:
                yield
        finally:
            self._stance = None

    def exempt(self, compiled: Forward) -> Forward:
        """For the step's own compiled code, which runs under whatever stance was set outside."""

        def run(*args: Any, **kwargs: Any) -> Any:
            if self._stance is None:
                return compiled(*args, **kwargs)
            self._stance.__exit__(None, None, None)
            try:
                return compiled(*args, **kwargs)
            finally:
                self._stance.__enter__()

        return run

    def compiled(self, function: Forward) -> Forward:
        """One of leanstep's own kernels, compiled once for the process."""
        return self.exempt(_compiled(function))


@cache
def _compiled(function: Forward) -> Forward:
    return torch.compile(function)
