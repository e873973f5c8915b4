"""Which module and which line of the user's code an operator runs for."""

import os
import sys
import traceback
import weakref
from functools import lru_cache
from inspect import CO_GENERATOR
from itertools import dropwhile, islice
from types import CodeType, FrameType
from typing import NamedTuple

from torch import nn

from leanstep import _torch
from leanstep.core.frames import Author, author_of, frame_package


class Origin(NamedTuple):
    module: str = ""
    source: str = ""


NOWHERE = Origin()
_USER, _LIBRARY, _PLUMBING, _BACKWARD, _CALL = (
    Author.USER,
    Author.LIBRARY,
    Author.PLUMBING,
    object(),
    object(),
)


@lru_cache(maxsize=4096)
def _line(filename: str, number: int) -> str:
    return f"{os.path.basename(filename)}:{number}"


def _outer_frames() -> set[int]:
    """The callers of the frame whose `with` statement is starting this observation."""
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    entering = dropwhile(lambda frame: frame_package(frame) != "contextlib", stack)
    beyond = dropwhile(
        lambda f: frame_package(f) == "contextlib" or f.f_code.co_flags & CO_GENERATOR, entering
    )
    return set(map(id, islice(beyond, 1, None)))


class Attribution:
    """Reads an operator's origin off the stack. Hooks would miss recomputation that stops early."""

    def __init__(self, *, within_caller: bool) -> None:
        """`within_caller` leaves out the lines that led to this observation."""
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._forward: dict[int, Origin] = {}  # by the number of the autograd node
        self._outer = _outer_frames() if within_caller else set()
        self._has_root = False
        self._roles: dict[int, object] = {}  # by the id of each code, since its hash is slow
        self._codes: list[CodeType] = []  # kept, so that no id is used again

    def name_modules(self, model: nn.Module) -> None:
        self._names.update({module: name for name, module in model.named_modules()})
        self._has_root = True

    def forget_graph(self) -> None:
        self._forward.clear()

    def origin(self) -> Origin:
        module, source = self._from_stack()
        node = _torch.running_node()
        if node is not None:
            behind = self._forward.get(_torch.node_number(node), NOWHERE)
            module, source = behind.module if module is None else module, source or behind.source
        origin = Origin(module or "", source)
        self._forward.setdefault(_torch.next_node_number() - 1, origin)
        return origin

    def follow_graph(self) -> None:
        """For an operator that allocates nothing: its backward pass may."""
        if _torch.next_node_number() - 1 not in self._forward:
            self.origin()

    def _from_stack(self) -> tuple[str | None, str]:
        frame: FrameType | None = sys._getframe(2)
        module, user, library, roles = None, None, None, self._roles
        while frame is not None:
            role = roles.get(id(frame.f_code)) or self._role_of(frame)
            if role is _PLUMBING or (role is _LIBRARY and library is not None):
                pass
            elif id(frame) in self._outer:
                break
            elif role is _BACKWARD:
                library = None
                break
            elif role is _LIBRARY:
                library = frame
            else:
                if role is _USER:
                    user = user or frame
                elif module is None:
                    module = self._name(frame)
                if user is not None and module is not None:
                    break
            frame = frame.f_back
        frame = user or library
        return module, "" if frame is None else _line(frame.f_code.co_filename, frame.f_lineno)

    def _role_of(self, frame: FrameType) -> object:
        self._codes.append(code := frame.f_code)
        role = _BACKWARD if code is _torch.RUN_BACKWARD else _CALL if code is _torch.MODULE_CALL else None
        return self._roles.setdefault(id(code), role or author_of(frame))

    def _name(self, frame: FrameType) -> str:
        module = frame.f_locals["self"]
        if module not in self._names:
            self._name_externals(frame)
        return self._names[module]

    def _name_externals(self, frame: FrameType | None) -> None:
        """Name modules outside the model, such as a teacher or a loss, from the outermost one in."""
        callers = []
        while frame is not None:
            if frame.f_code is _torch.MODULE_CALL:
                callers.append(frame.f_locals["self"])
            frame = frame.f_back
        parent = None
        for module in reversed(callers):
            if module not in self._names:
                if parent is None and not self._has_root and next(module.parameters(), None) is not None:
                    self.name_modules(module)
                else:
                    prefix = parent if parent is not None else f"({type(module).__name__})"
                    for name, inner in module.named_modules(prefix=prefix):
                        self._names.setdefault(inner, name)
            parent = self._names[module]
