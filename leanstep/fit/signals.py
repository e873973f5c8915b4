"""Hold Ctrl-C and SIGTERM back until the step in progress is over."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any


class HeldSignal:
    def __init__(self, announce: bool) -> None:
        self.number: int | None = None
        self.previous: dict[int, Any] = {}
        self._announce, self._process = announce, os.getpid()

    def hold(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a loader's worker inherits the handler
            return
        if self.number is not None:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            return
        self.number = number
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            # The same signal may kill the loader's workers, and torch would raise that in mid-update.
            self.previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if self._announce:
            with suppress(OSError):  # not print, which may be what was interrupted
                clear_line = b"\r\x1b[K" if os.isatty(2) else b""
                os.write(2, clear_line + b"Stopping after this step. Ctrl-C stops at once.\n")

    def deliver(self) -> None:
        """Do what the signal would have done. Returns only if the user's own handler does."""
        if self.number is None:
            return
        handler = self.previous[self.number]
        if not callable(handler):
            raise SystemExit(128 + self.number)
        handler(self.number, None)


@contextmanager
def holding_signals(*numbers: int, announce: bool) -> Iterator[HeldSignal]:
    held = HeldSignal(announce)
    try:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    held.previous[number] = signal.signal(number, held.hold)
        yield held
    finally:
        for number, handler in held.previous.items():
            signal.signal(number, handler)
