"""Callbacks for autograd to hold. The collector cannot free a cycle that runs through a graph."""

import weakref
from collections.abc import Callable
from typing import Any


def weakly(function: Callable[..., Any], owner: object, *first: Any) -> Callable[..., Any]:
    """Calls `function(owner, *first, ...)` while the owner lives, without keeping it alive."""
    reference = weakref.ref(owner)

    def call(*rest: Any) -> Any:
        alive = reference()
        return None if alive is None else function(alive, *first, *rest)

    return call
