"""Tensors that a trial leaves in caches. They may hold no values, so no real step may find them."""

import gc
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from torch import Tensor

from leanstep.core.frames import OWN_PACKAGE, package_of
from leanstep.runtime.bytecode import is_users
from leanstep.runtime.reach import MEMO, Reach

_DEEPEST = 4


@contextmanager
def caches_kept_clean(reach: Reach) -> Iterator[None]:
    """Covers the user's memoised functions, and the caches beside the classes of a library's modules."""
    homes = {base.__module__ for kind in set(map(type, reach.modules)) for base in kind.__mro__}
    caches = [*reach.memos, *(cache for home in homes for cache in _caches_in(home))]
    memos = [(memo, memo.cache_info().misses) for memo in caches if type(memo) is MEMO]
    tables = [(table, set(table)) for table in caches if type(table) is dict]
    try:
        yield
    finally:
        for memo, misses in memos:
            if memo.cache_info().misses != misses and _has_tensor(gc.get_referents(memo)):
                memo.cache_clear()
        for table, keys in tables:
            for key in [key for key in table.keys() - keys if _has_tensor(table[key])]:
                del table[key]


@lru_cache(maxsize=256)
def _caches_in(home: str) -> list[Any]:
    """The dictionaries and memoised functions of one Python module of a library, and of its classes."""
    if package_of(home) in ("torch", "builtins", OWN_PACKAGE) or is_users(home) or home not in sys.modules:
        return []
    found = [value for key, value in vars(sys.modules[home]).items() if not key.startswith("__")]
    classes = [value for value in found if issubclass(type(value), type) and value.__module__ == home]
    found += [value for kind in classes for key, value in vars(kind).items() if not key.startswith("__")]
    found = [value.__func__ if type(value) in (staticmethod, classmethod) else value for value in found]
    for function in [value for value in found if type(value) is types.FunctionType]:
        for cell in function.__closure__ or ():  # a decorator may keep the cache there
            with suppress(ValueError):
                found.append(cell.cell_contents)
    return [value for value in found if type(value) in (MEMO, dict)]


def _has_tensor(value: Any, depth: int = _DEEPEST) -> bool:
    if isinstance(value, Tensor):
        return True
    if not depth or callable(value):
        return False
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    parts = getattr(value, "__dict__", {}).values() if parts is None else parts
    return any(_has_tensor(part, depth - 1) for part in parts)
