"""Run the user's code in a child process, so that it cannot hang, crash or print into the command."""

import contextlib
import ctypes
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import psutil

from leanstep.cli.log import debug_log, logger
from leanstep.core.errors import LeanstepError
from leanstep.core.garbage import full_collections_deferred
from leanstep.targets.user_code import explain, failed_line, frames_from, quote_line, run_job

_POLL_SECONDS = 0.25
_IDLE_SECONDS = 30.0
_BUSY_CPU_SECONDS = 0.15  # within _IDLE_SECONDS; a download or a slow disk uses more
_CUDA_ERROR_NOT_INITIALIZED = 3

_to_parent: Connection | None = None
_imported_here = False


class ChildFailedError(LeanstepError):
    """The child's exception, already put in words."""

    def __init__(self, message: str, stack: str = "") -> None:
        super().__init__(message)
        self.stack = stack


class ChildDiedError(LeanstepError):
    """The child ended with no answer."""

    def __init__(self, code: int | None) -> None:
        self.killed = code == -getattr(signal, "SIGKILL", 9)
        if self.killed:
            message = "The process was killed, most likely by the system for want of host memory."
        elif code is not None and code < 0:
            message = f"The process that ran your code crashed ({signal.strsignal(-code)})."
        else:
            message = f"Your code ended the process early, with exit code {code}."
        super().__init__(message)


def preload(modules: Iterable[str]) -> None:
    """Import here what every child needs, if children can inherit it."""
    global _imported_here
    if not _can_fork():
        return
    _imported_here = _imported_here or "torch" not in sys.modules
    # Asking the driver whether there is a GPU would make CUDA unusable after a fork. NVML does not.
    with (
        mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"),
        contextlib.redirect_stdout(sys.stderr),
    ):
        for module in modules:
            with contextlib.suppress(Exception):  # the child meets it again, and explains
                importlib.import_module(module)


def _can_fork() -> bool:
    torch = sys.modules.get("torch")
    if sys.platform != "linux" or torch is None:
        return sys.platform == "linux"
    # A program that has used torch may have a thread pool, which survives a fork no better than CUDA does.
    return (_imported_here or torch.get_num_threads() == 1) and not (torch.version.hip or _driver_started())


def _driver_started() -> bool:
    """Whether torch or any other library has started the CUDA driver. Asking does not start it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED


def expect_progress(seconds: float | None) -> None:
    """Have the parent end this child unless it calls again within `seconds`. None lifts the limit."""
    if _to_parent is not None:
        _to_parent.send(("limit", seconds))


def run_isolated(function: str, *arguments: Any, quiet: bool = False) -> Any:
    """Call "module:function" in a child. No process that it started outlives the call."""
    context: Any = multiprocessing.get_context("fork" if _can_fork() else "spawn")
    ours, theirs = context.Pipe()
    verbose = logger.level == logging.DEBUG
    logger.debug("Starting a %s process for %s", context.get_start_method(), function)
    child = context.Process(target=_serve, args=(theirs, function, arguments, quiet and not verbose, verbose))
    child.start()
    theirs.close()
    family = _Family(child.pid)
    try:
        kind, value = _wait(ours, child, family)
    finally:
        family.end()
        child.kill()
        child.join()
        ours.close()
    if kind == "error":
        raise ChildFailedError(*value)
    return value


class _Family:
    """A process and every descendant seen so far, even those whose parents have gone."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.members: set[psutil.Process] = set()
        self.cpu_seconds: dict[psutil.Process, float] = {}
        with contextlib.suppress(psutil.Error):
            self.members.add(psutil.Process(pid))

    def look(self) -> float:
        """Note new members, and return the CPU time that all have used."""
        for member in list(self.members):
            with contextlib.suppress(psutil.Error):
                self.cpu_seconds[member] = sum(member.cpu_times()[:2])
                if member.pid == self.pid:
                    self.members.update(member.children(recursive=True))
        return sum(self.cpu_seconds.values())

    def end(self) -> None:
        self.look()
        if hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        for member in self.members:
            with contextlib.suppress(psutil.Error):
                member.kill()


def _wait(pipe: Connection, child: Any, family: _Family) -> tuple[str, Any]:
    limit: float | None = None
    heard = busy = time.monotonic()
    used = 0.0
    while True:
        alive = child.is_alive()
        if pipe.poll(_POLL_SECONDS):
            try:
                kind, value = pipe.recv()
            except (EOFError, OSError):
                child.join(5)
                raise ChildDiedError(child.exitcode) from None
            if kind != "limit":
                return kind, value
            limit, heard, busy = value, time.monotonic(), time.monotonic()
        elif not alive:
            raise ChildDiedError(child.exitcode)
        now, total = time.monotonic(), family.look()
        if total - used > _BUSY_CPU_SECONDS:
            busy, used = now, total
        if limit is not None and now - heard > limit:
            raise _stuck(pipe, f"did not call backward() for {limit:g} s")
        if limit is not None and now - busy > max(_IDLE_SECONDS, limit / 4):
            raise _stuck(pipe, f"hangs: it did nothing for {now - busy:.0f} s")


def _stuck(pipe: Connection, what: str) -> ChildFailedError:
    line = ""
    with contextlib.suppress(EOFError, OSError):
        pipe.send("where")
        while not line and pipe.poll(2):
            kind, value = pipe.recv()
            line = f" It was here:{value}" if kind == "where" and value else ""
    return ChildFailedError(
        f"The script {what}, so it was stopped.{line}\n"
        "If it only needs longer to start training, raise --timeout."
    )


def _serve(pipe: Connection, function: str, arguments: tuple[Any, ...], quiet: bool, verbose: bool) -> None:
    global _to_parent
    _to_parent = pipe
    if hasattr(os, "setsid"):
        os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.set_start_method(None, force=True)  # the user's code may choose its own
    # By descriptor, so that C code and further processes are redirected too.
    if quiet:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.dup2(2, 1)
    sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    stream = sys.stderr
    listener = threading.Thread(target=_listen, args=(pipe, threading.get_ident()), daemon=True)
    listener.start()
    pid = os.getpid()
    try:
        module, _, name = function.partition(":")
        with full_collections_deferred():
            job = getattr(importlib.import_module(module), name)
        with debug_log() if verbose else contextlib.nullcontext():
            answer = ("result", run_job(job, *arguments))
    except SystemExit as error:
        line = failed_line(error)
        message = f"Your code exited ({error.code!r}) before anything could be planned.{line}"
        if "parse_args" in line:
            message += "\nGive it its arguments after `--`."
        answer = ("error", (message, traceback.format_exc()))
    except BaseException as error:
        answer = ("error", (explain(error), traceback.format_exc()))
    with contextlib.suppress(ValueError, OSError):
        stream.flush()
    if os.getpid() == pid:
        pipe.send(answer)
        listener.join()  # stay, so that the parent can still find our descendants
    os._exit(0)  # the user's exit handlers might save a model that holds no data


def _listen(pipe: Connection, main_thread: int) -> None:
    """Tell the parent where the main thread is, and end the whole group if the parent dies."""
    parent = multiprocessing.parent_process()
    with contextlib.suppress(EOFError, OSError):
        while parent is not None and parent.is_alive():
            if pipe.poll(1):
                pipe.recv()
                frames = frames_from(sys._current_frames().get(main_thread))
                pipe.send(("where", quote_line((frame, frame.f_lineno) for frame in frames)))
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
