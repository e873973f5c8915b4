"""What a function's code mentions, read from its bytecode, and whose code it is."""

import dis
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

from leanstep.core.frames import Author, author, package_of

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE")
# What changes an array or a container, as a method of it or as a function that is handed it.
_WRITING_CALLS = {
    "at",
    "copyto",
    "fill",
    "put",
    "putmask",
    "place",
    "shuffle",
    "sort",
    "update",
    "setdefault",
}
_WRITING_CALLS |= {"pop", "popleft", "popitem", "remove", "discard", "clear", "insert", "rotate", "heappop"}
_SETTERS = ("setattr", "delattr", "train", "eval", "requires_grad_", "add_module", "functional_call")
_WRITING_KEYWORDS = ("out", "inplace")


@dataclass(frozen=True)
class Mentions:
    names: frozenset[str]  # of attributes and globals, and text that getattr might be given
    globals: tuple[str, ...]  # read or assigned
    assigned: frozenset[str]  # those of the globals that it may create
    appended: frozenset[str]  # variables and attributes whose `append` it calls
    used: frozenset[str]  # those that it does anything else with
    stored: frozenset[str]  # variables and attributes whose items it may set
    sets_attributes: bool  # or the mode of a module
    writes: bool  # it has the syntax to change a tensor in place


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """Read a function's code, with the functions and comprehensions inside it."""
    codes = list(_nested(code))
    instructions = [i for part in codes for i in _instructions(part)]
    constants = (constant for part in codes for constant in part.co_consts)
    items = (item for value in constants for item in (value if type(value) is tuple else (value,)))
    texts = {item for item in items if type(item) is str and item.isidentifier()}
    names = {name for part in codes for name in part.co_names}
    assigned = {i.argval for i in instructions if i.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")}
    loaded = {i.argval for i in instructions if i.opname == "LOAD_GLOBAL"}
    appended: set[str] = set()
    used = set(texts)
    for instruction, following in pairwise(instructions):
        if instruction.opname in (*_VARIABLE_LOADS, *_ATTRIBUTE_LOADS):
            appends = following.opname in _ATTRIBUTE_LOADS and following.argval == "append"
            (appended if appends else used).add(instruction.argval)
    writes = (
        any(name.endswith("_") and not name.startswith("__") for name in names)
        or not texts.isdisjoint(_WRITING_KEYWORDS)
        or any(i.opname in _ITEM_STORES for i in instructions)
        # `x += y` on a local variable is most often a residual. If it is not, a version counter shows it.
        or any(
            _is_augmented(i) and ("data" in names or "FAST" not in j.opname)
            for i, j in pairwise(instructions)
        )
        or any(i.opname == "STORE_ATTR" and i.argval == "data" for i in instructions)
    )
    return Mentions(
        frozenset(names | texts),
        tuple(sorted(loaded | assigned)),
        frozenset(assigned),
        frozenset(appended),
        frozenset(used),
        frozenset(name for part in codes for name in _stored(part)),
        any(i.opname == "STORE_ATTR" for i in instructions) or any(map(_is_setter, names)),
        writes,
    )


def _stored(code: CodeType) -> Iterator[str]:
    """The names in `a.b[i] = x` and `a.b += x`, and all on a line with a call that writes."""
    instructions = list(_instructions(code))
    starts: set[Any] = set()
    lines: set[Any] = set()
    for previous, instruction in pairwise(instructions):
        if instruction.opname in _ITEM_STORES or (
            _is_augmented(previous) and "FAST" not in instruction.opname
        ):
            starts.add(_start(instruction))
        if instruction.opname in _ATTRIBUTE_LOADS and instruction.argval in _WRITING_CALLS:
            lines.add(_start(instruction)[0])
        if instruction.opname in ("KW_NAMES", "LOAD_CONST") and instruction.arg is not None:
            keywords = code.co_consts[instruction.arg]
            if type(keywords) is tuple and "out" in keywords:
                lines.add(_start(instruction)[0])
    for instruction in instructions:
        is_name = instruction.opname in (*_VARIABLE_LOADS, *_ATTRIBUTE_LOADS)
        if is_name and (_start(instruction) in starts or _start(instruction)[0] in lines):
            yield instruction.argval


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    return (i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG")


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    where = instruction.positions or dis.Positions()
    return where.lineno, where.col_offset


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_setter(name: str) -> bool:
    return name in _SETTERS or name.startswith("register_")


def _is_augmented(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")


@cache
def is_users(module: str | None) -> bool:
    """Whether the Python module of that name is the user's own, and not an installed library."""
    package = package_of(module)
    files = (getattr(sys.modules.get(name or ""), "__file__", None) for name in (module, package))
    if path := next(filter(None, files), None):
        return author(module, path) is Author.USER
    # Built in, made up by a compiled extension, or typed into a notebook.
    is_made_up = package.startswith(("_cython", "pybind11"))
    return not is_made_up and package not in (*sys.stdlib_module_names - {"__main__"}, "torch", "numpy")


def is_users_code(code: CodeType | None) -> bool:
    """For the code of a `caller_line`, which is never torch's or leanstep's."""
    return code is not None and author(None, code.co_filename) is Author.USER
