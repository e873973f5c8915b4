"""Typed data from parsed JSON."""

import dataclasses
import types
import typing
from typing import Any, Literal, TypeVar

T = TypeVar("T")


def from_plain(kind: type[T] | Any, value: Any) -> T:
    """Rebuild nested dataclasses from parsed JSON, checking types. Unknown keys are ignored."""
    if type(value) is kind:
        return value  # type: ignore[no-any-return]
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    result: Any = value
    if origin in (types.UnionType, typing.Union):
        result = None if value is None else from_plain(arguments[0], value)
    elif origin is list:
        result = [from_plain(arguments[0], item) for item in value]
    elif origin is dict:
        result = {key: from_plain(arguments[1], item) for key, item in value.items()}
    elif dataclasses.is_dataclass(kind) and isinstance(kind, type):
        hints = typing.get_type_hints(kind)
        result = kind(**{key: from_plain(hints[key], item) for key, item in value.items() if key in hints})
    elif kind in (int, float, str, bool) and not isinstance(value, int | float if kind is float else kind):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    elif origin is Literal and value not in arguments:
        raise TypeError(f"{value!r} is not one of {arguments}")
    return result
