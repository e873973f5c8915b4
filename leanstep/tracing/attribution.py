"""Which module and which line of the user's code an operator runs for."""

import functools
import os
import sys
import sysconfig
import weakref
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from leanstep import _torch
from leanstep.core.frames import OWN_PACKAGE

_USER, _LIBRARY, _PLUMBING = range(3)
_OWN_FOLDER = os.path.dirname(str(sys.modules[OWN_PACKAGE].__file__)) + os.sep
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_PYTHON_FOLDER = sysconfig.get_path("stdlib") + os.sep


class Origin(NamedTuple):
    module: str = ""
    source: str = ""


@functools.cache
def _kind_of_file(path: str) -> int:
    if path.startswith((_OWN_FOLDER, _TORCH_FOLDER, "<frozen")):
        return _PLUMBING
    if "site-packages" in path or "dist-packages" in path:
        return _LIBRARY
    return _PLUMBING if path.startswith(_PYTHON_FOLDER) else _USER


def _line(frame: FrameType) -> str:
    return sys.intern(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")


def _outer_frames() -> set[int]:
    """The frames that called the one which is starting to observe."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(
        (os.path.dirname(__file__), _PYTHON_FOLDER + "contextlib")
    ):
        frame = frame.f_back
    outer = set()
    while frame is not None and (frame := frame.f_back) is not None:
        outer.add(id(frame))
    return outer


class Attribution:
    """Reads the call stack. Hooks would miss recomputation that stops early, and change the model."""

    def __init__(self, *, within_caller: bool) -> None:
        """`within_caller` leaves out the lines that led to this observation."""
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._forward: dict[int, Origin] = {}  # by the number of the autograd node
        self._outer = _outer_frames() if within_caller else set()
        self._has_root = False

    def name_modules(self, model: nn.Module) -> None:
        self._names.update({module: name for name, module in model.named_modules()})
        self._has_root = True

    def forget_graph(self) -> None:
        self._forward.clear()

    def origin(self) -> Origin:
        module, source = self._from_stack()
        node = _torch.running_node()
        if node is not None:
            behind = self._forward.get(_torch.node_number(node), Origin())
            module, source = behind.module if module is None else module, source or behind.source
        origin = Origin(module or "", source)
        self._forward.setdefault(_torch.next_node_number() - 1, origin)
        return origin

    def _from_stack(self) -> tuple[str | None, str]:
        frame: FrameType | None = sys._getframe(2)
        module, source, library_source = None, "", ""
        while frame is not None and id(frame) not in self._outer:
            code = frame.f_code
            if code is _torch.RUN_BACKWARD:
                return module, source
            if code is _torch.MODULE_CALL:
                if module is None:
                    module = self._name(frame)
            elif not source:
                kind = _kind_of_file(code.co_filename)
                if kind == _USER:
                    source = _line(frame)
                elif kind == _LIBRARY and not library_source:
                    library_source = _line(frame)
            if source and module is not None:
                break
            frame = frame.f_back
        return module, source or library_source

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
