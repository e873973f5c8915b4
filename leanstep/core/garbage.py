"""Keeps Python's collector from going through all of torch's objects again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30


@contextmanager
def full_collections_deferred() -> Iterator[None]:
    """Inside, only young objects are collected unasked. Traces and imports make many that last."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # else an outer scope, or another thread's, puts it back
            gc.set_threshold(young, middle, old)
