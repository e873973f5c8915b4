"""Which kinds of object keep state that a step may change, and where they keep it."""

import functools
import io
import sys
import threading
import types
from argparse import Namespace
from collections import UserDict, UserList
from collections.abc import Callable
from typing import Any, TypeVar

from leanstep.core.frames import OWN_PACKAGE, package_of
from leanstep.runtime.bytecode import is_users
from leanstep.runtime.iterators import SOURCES

T = TypeVar("T")
_PLAIN_OBJECTS = (types.SimpleNamespace, Namespace, UserDict, UserList)
# Their objects have lives of their own: loggers, loaders and progress bars.
_LEFT_ALONE = sys.stdlib_module_names - {"__main__"} | {"torch", "numpy", OWN_PACKAGE, "tqdm", "rich"}
_ENTERED_IN_TORCH = ("torch.optim", "torch.quasirandom", "torch.distributions", "torch.amp")


def _per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=1024)(function)


@_per_class
def is_opaque_iterator(kind: type) -> bool:
    """A class of the user's own keeps its place in attributes, which are rewound like any others."""
    return issubclass(kind, SOURCES) and not issubclass(kind, io.IOBase) and not is_users(kind.__module__)


@_per_class
def is_librarys(kind: type) -> bool:
    return not is_users(kind.__module__) and not issubclass(kind, _PLAIN_OBJECTS)


@_per_class
def holds_state(kind: type) -> bool:
    if issubclass(kind, threading.Thread):
        return False
    if not is_librarys(kind) or str(kind.__module__).startswith(_ENTERED_IN_TORCH):
        return True
    is_called = any("__call__" in vars(base) for base in kind.__mro__)  # a kernel, or a tokenizer
    return package_of(kind.__module__) not in _LEFT_ALONE and not is_called and not is_opaque_iterator(kind)


@_per_class
def users_bases(kind: type) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__ if is_users(base.__module__))


@_per_class
def slots_of(kind: type) -> tuple[str, ...]:
    members = (item for base in users_bases(kind) if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(key for key, value in members if isinstance(value, types.MemberDescriptorType))


def makes_its_values(table: dict[Any, Any]) -> bool:
    """A copy of it would hold what its own `__getitem__` returns, which must not be put back into it."""
    if not isinstance(type(table).__getitem__, types.FunctionType):
        return False
    return any(value is not dict.get(table, key) for key, value in dict.copy(table).items())


def is_input(file: io.IOBase) -> bool:
    """A file that is written is a log, and going back in it would garble it."""
    try:
        return file.seekable() and (isinstance(file, io.StringIO | io.BytesIO) or not file.writable())
    except ValueError:  # closed
        return False
