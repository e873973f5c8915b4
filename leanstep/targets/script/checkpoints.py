"""Keep a watched script from writing checkpoints, or from harming the ones on disk."""

import builtins
import io
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch

from leanstep.targets.user_code import is_users

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".pkl", ".npy", ".npz", ".onnx")


def _path_of(file: Any) -> str:
    return os.path.abspath(os.fsdecode(file)) if isinstance(file, str | bytes | os.PathLike) else ""


class Checkpoints:
    def __init__(self) -> None:
        self.unwritten: dict[str, Any] = {}  # by path: what the script believes it saved
        self._started = time.time()
        self._diverted: dict[int, str] = {}  # open files that lead nowhere

    @staticmethod
    def are_protected() -> bool:
        return isinstance(torch.save, _Guarded)

    @contextmanager
    def protected(self) -> Iterator[None]:
        guards: list[tuple[Any, str, Callable[..., Any]]] = [
            (torch, "save", self._save),
            (torch.serialization, "save", self._save),
            (torch, "load", self._load),
            (torch.jit, "save", self._save),
            (safetensors.torch, "save_file", self._save_file),
            (safetensors.torch, "serialize_file", self._serialize_file),  # if save_file was imported before
            (safetensors.torch, "load_file", self._load_file),
            (builtins, "open", self._open),
            (io, "open", self._open),
            *((os, name, self._remove) for name in ("remove", "unlink")),
            *((os, name, self._move) for name in ("rename", "replace")),
            (shutil, "rmtree", self._remove_tree),
            *((shutil, name, self._copy) for name in ("copy", "copy2", "copyfile")),
        ]
        with ExitStack() as stack:
            for owner, name, guard in guards:
                if hasattr(owner, name):  # torch 2.16 has no `jit.save`
                    stack.enter_context(patch.object(owner, name, _Guarded(guard, getattr(owner, name))))
            yield

    def _is_old(self, path: str) -> bool:
        return os.path.isfile(path) and os.path.getsize(path) > 0 and os.path.getmtime(path) <= self._started

    def _is_old_checkpoint(self, path: str) -> bool:
        return path.endswith(_SUFFIXES) and self._is_old(path)

    def _save(self, real: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, io.BytesIO):  # pickling a tensor goes this way
            return real(obj, f, *args, **kwargs)
        opened = _path_of(getattr(f, "name", None)) if hasattr(f, "write") else ""
        path = self._diverted.get(id(f), opened) if opened else _path_of(f)
        self.unwritten[path] = obj
        if opened and os.path.isfile(opened) and not os.path.getsize(opened) and os.name == "posix":
            os.remove.real(opened)  # type: ignore[attr-defined]  # it would pass for a checkpoint

    def _load(self, real: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        path = _path_of(getattr(f, "name", None) if hasattr(f, "read") else f)
        return self.unwritten[path] if self.unwritten.get(path) is not None else real(f, *args, **kwargs)

    def _save_file(self, real: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        self.unwritten[_path_of(filename)] = tensors

    def _serialize_file(self, real: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        self.unwritten[_path_of(filename)] = None

    def _load_file(self, real: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        return self._load(real, filename, *args, **kwargs)

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Divert writes to an old checkpoint, which opening would empty before `torch.save` runs."""
        path = _path_of(file) if "w" in mode and "b" in mode else ""
        if not (self._is_old(path) if is_users(sys._getframe(2)) else self._is_old_checkpoint(path)):
            return real(file, mode, *args, **kwargs)
        self.unwritten.setdefault(path, None)
        nowhere = real(os.devnull, mode, *args, **kwargs)
        self._diverted[id(nowhere)] = path
        return nowhere

    def _remove(self, real: Any, path: Any, *, dir_fd: int | None = None) -> None:
        full = _path_of(path)
        if dir_fd is not None or not (full in self.unwritten or self._is_old_checkpoint(full)):
            real(path, dir_fd=dir_fd)

    def _remove_tree(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
        if not any(map(self._is_old_checkpoint, files)):
            real(path, *args, **kwargs)

    def _move(self, real: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        if not self._is_old_checkpoint(_path_of(src)):
            self._copy(real, src, dst, **kwargs)

    def _copy(self, real: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if _path_of(src) not in self.unwritten and not self._is_old_checkpoint(_path_of(dst)):
            return real(src, dst, *args, **kwargs)
        self.unwritten[_path_of(dst)] = self.unwritten.get(_path_of(src))
        return dst


class _Guarded:
    """A guarded function. As an object, it does not become a method where a class stores `open`."""

    def __init__(self, guard: Callable[..., Any], real: Callable[..., Any]) -> None:
        self.guard, self.real = guard, real

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.guard(self.real, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)
