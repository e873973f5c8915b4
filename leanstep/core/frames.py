"""Tells the user's code from leanstep's and torch's on the call stack, wherever a module is kept."""

import os
import sys
import sysconfig
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, TypeVar

T = TypeVar("T")
Line = tuple[CodeType | None, int]
OWN_PACKAGE = __name__.partition(".")[0]
_PASSED_OVER = frozenset({"torch", OWN_PACKAGE, "contextlib"})
# Libraries even as a checkout. Following all the code that a trainer's object leads to takes minutes.
_TRAINERS = {"transformers", "trl", "accelerate", "datasets", "lightning", "pytorch_lightning"}
_user_calls = 0


@cache
def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def frame_package(frame: FrameType) -> str:
    return package_of(frame.f_globals.get("__name__"))


class Author(Enum):
    USER = auto()
    LIBRARY = auto()  # an installed package
    PLUMBING = auto()  # Python, torch or leanstep


@cache
def author(module: str | None, filename: str) -> Author:
    if package_of(module) in ("torch", OWN_PACKAGE) or filename.startswith("<frozen"):
        return Author.PLUMBING
    path = PurePath(os.path.realpath(filename))
    if {"site-packages", "dist-packages"} & {*path.parts} or package_of(module) in _TRAINERS:
        return Author.LIBRARY
    return (
        Author.PLUMBING
        if path.is_relative_to(os.path.realpath(sysconfig.get_path("stdlib")))
        else Author.USER
    )


def author_of(frame: FrameType) -> Author:
    return author(frame.f_globals.get("__name__"), frame.f_code.co_filename)


def call_user(function: Callable[..., T], *arguments: Any) -> T:
    """Call the user's function. `caller_line` looks no further out than this."""
    global _user_calls
    _user_calls += 1
    return function(*arguments)


def user_calls() -> int:
    """How often `call_user` has been called, which tells one pass from the next."""
    return _user_calls


def caller_line() -> Line:
    """The innermost line of the user's code or of a library; (None, 0) if there is none."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not call_user.__code__:
        if package_of(frame.f_globals.get("__name__")) not in _PASSED_OVER:
            # Not the instruction: the interpreter moves a call to a neighbouring one as it warms up.
            return frame.f_code, frame.f_lineno
        frame = frame.f_back
    return None, 0


def where(line: Line | None = None) -> str:
    """A line in words, such as "at model.py:12". By default, the caller's."""
    code, number = line or caller_line()
    return "in the loss" if code is None else f"at {_file_name(code.co_filename)}:{number}"


@cache
def _file_name(path: str) -> str:
    return PurePath(path).name
