"""Places that hold Python values and are not containers, each made to read and write like a dictionary."""

import threading
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from io import IOBase
from types import CellType
from typing import Any, Protocol

from torch import Tensor

from leanstep import _torch

ABSENT: Any = object()
_MOST_BYTES = 1 << 18


class Holder(Protocol):
    def copy(self) -> dict[Any, Any]:
        """What it holds now."""

    def put(self, key: Any, value: Any) -> None:
        """Set an entry, or remove it if the value is ABSENT."""


class Cells:
    """The variables of a closure."""

    def __init__(self, cells: dict[str, CellType]) -> None:
        self._cells = cells

    def copy(self) -> dict[Any, Any]:
        values = {}
        for name, cell in self._cells.items():
            try:
                values[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        return values

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del self._cells[key].cell_contents
        else:
            self._cells[key].cell_contents = value


class Globals:
    """Those of a Python module's variables that some code names."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.variables = variables
        self.keys: list[str] = []

    def copy(self) -> dict[Any, Any]:
        variables = self.variables
        return {key: variables[key] for key in self.keys if key in variables}

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del self.variables[key]
        else:
            self.variables[key] = value


class Fields:
    """Attributes that are not in an object's dictionary: slots, and a function's defaults."""

    def __init__(self, owner: Any, keys: Iterable[str]) -> None:
        self._owner, self._keys = owner, tuple(keys)

    def copy(self) -> dict[Any, Any]:
        values = {}
        for key in self._keys:
            with suppress(AttributeError):
                values[key] = object.__getattribute__(self._owner, key)
        return values

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            object.__delattr__(self._owner, key)
        else:
            object.__setattr__(self._owner, key, value)


class ClassAttributes:
    """A class's own attributes, without those that Python adds as it goes."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def copy(self) -> dict[Any, Any]:
        return {key: value for key, value in vars(self.kind).items() if key[-2:] != "__" or callable(value)}

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            delattr(self.kind, key)
        else:
            setattr(self.kind, key, value)


class ThreadLocals:
    """What a `threading.local` holds for the current thread. A backward pass may run in another."""

    def __init__(self, local: threading.local) -> None:
        self._local = local

    def copy(self) -> dict[Any, Any]:
        return dict(vars(self._local))

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del vars(self._local)[key]
        else:
            vars(self._local)[key] = value


class Context:
    """The value of a context variable."""

    def __init__(self, variable: ContextVar[Any]) -> None:
        self._variable = variable

    def copy(self) -> dict[Any, Any]:
        try:
            return {"value": self._variable.get()}
        except LookupError:
            return {}

    def put(self, key: Any, value: Any) -> None:
        if value is not ABSENT:  # only the token of its first `set` could unset it
            self._variable.set(value)


class Bytes:
    """The contents of a `bytearray` or an `array.array`."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def copy(self) -> dict[Any, Any]:
        return {"contents": bytes(self._buffer)}

    def put(self, key: Any, value: Any) -> None:
        buffer = self._buffer
        if bytes(buffer) != value:
            buffer[:] = array(buffer.typecode, value) if isinstance(buffer, array) else value


class Position:
    """How far a file has been read."""

    def __init__(self, file: IOBase) -> None:
        self._file = file

    def copy(self) -> dict[Any, Any]:
        try:
            return {"position": self._file.tell()}
        except (OSError, ValueError):  # closed, or text that is read with `next`
            return {}

    def put(self, key: Any, value: Any) -> None:
        if value is not ABSENT and not self._file.closed:
            self._file.seek(value)


class WeightSettings:
    """Which weights are frozen, and the user's hooks on their gradients."""

    def __init__(self, names: dict[Tensor, str]) -> None:
        self._weights = {f"{name}.requires_grad": weight for weight, name in names.items()}
        self._tables: dict[str, tuple[dict[int, Any], int]] = {}

    def copy(self) -> dict[Any, Any]:
        values: dict[Any, Any] = {key: False for key, w in self._weights.items() if not w.requires_grad}
        for table, number, hook in _torch.gradient_hooks(self._weights.values()):
            self._tables[key := f"gradient hook {number}"] = table, number
            values[key] = hook
        return values

    def put(self, key: Any, value: Any) -> None:
        if key in self._weights:
            self._weights[key].requires_grad_(value is ABSENT)
            return
        table, number = self._tables[key]
        if value is ABSENT:
            del table[number]
        else:
            table[number] = value


def holder_of(value: Any) -> Holder | None:
    """For Python's own types that keep a value out of sight."""
    kind = type(value)
    if issubclass(kind, threading.local):
        return ThreadLocals(value)
    if kind is ContextVar:
        return Context(value)
    if kind in (bytearray, array) and len(value) * getattr(value, "itemsize", 1) <= _MOST_BYTES:
        return Bytes(value)
    return None


def put_item(container: Any, key: Any, value: Any) -> None:
    """Set an item, or remove an ABSENT one, past whatever a subclass of dict does about it."""
    base: Any = next((b for b in (OrderedDict, dict) if isinstance(container, b)), type(container))
    if value is ABSENT:
        base.__delitem__(container, key)
    elif not isinstance(container, set):
        base.__setitem__(container, key, value)


def get_item(home: Any, key: Any) -> Any:
    """Of a container or a holder; None if it is missing."""
    if isinstance(home, list | deque):
        return home[key] if key < len(home) else None
    return None if isinstance(home, set) else dict.get(home if isinstance(home, dict) else home.copy(), key)
