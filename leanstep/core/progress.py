"""Says what a long wait is for: on one line of a terminal or a notebook, and otherwise line by line."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import WARNING

from rich.console import Console
from rich.text import Text

from leanstep.core.faults import logger

_QUIET_SECONDS = 2.0
_LOG_SECONDS = 5.0  # between lines, where they cannot be redrawn
_local = threading.local()


class _Display(threading.Thread):
    """Has a thread of its own, since one trace can outlast the quiet time."""

    def __init__(self) -> None:
        super().__init__(name="leanstep progress", daemon=True)
        self.doing, self.done, self._start = "planning", threading.Event(), time.monotonic()

    def _line(self) -> str:
        return f"leanstep: {self.doing} ({time.monotonic() - self._start:.0f} s)"

    def run(self) -> None:
        if self.done.wait(_QUIET_SECONDS):
            return
        console = Console(stderr=True)
        with suppress(OSError, ValueError):  # a closed or full stream must not stop the work
            if console.is_terminal or console.is_jupyter:
                self._redraw(console)
            else:
                self._log()

    def _redraw(self, console: Console) -> None:
        from rich.live import Live

        with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
            while not self.done.is_set():
                live.update(Text(self._line(), "dim"), refresh=True)
                self.done.wait(0.2)

    def _log(self) -> None:
        print(self._line(), file=sys.stderr, flush=True)
        while not self.done.wait(_LOG_SECONDS):
            print(self._line(), file=sys.stderr, flush=True)


@contextmanager
def shown() -> Iterator[None]:
    """After two seconds, show what the inside has last said. Silencing the logger hides it."""
    if getattr(_local, "display", None) is not None or not logger.isEnabledFor(WARNING):
        yield
        return
    display = _local.display = _Display()
    display.start()
    try:
        yield
    finally:
        _local.display = None
        display.done.set()
        display.join()


def say(doing: str) -> None:
    logger.debug("%s", doing)
    if (display := getattr(_local, "display", None)) is not None:
        display.doing = doing
