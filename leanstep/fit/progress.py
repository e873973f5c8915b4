"""What `fit` shows: a live bar in a terminal, and plain lines anywhere else."""

import math
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from leanstep.fit.position import Position
from leanstep.units import format_seconds, format_size

# Showing the loss means waiting for the device, so it is done by the clock and not on every step.
SECONDS_BETWEEN_REFRESHES, SECONDS_BETWEEN_LINES = 0.5, 10.0


class Display:
    def __init__(self, trainer: Any, total: int | None, *, enabled: bool) -> None:
        self._trainer, self._total = trainer, total
        self._position: Position = trainer.position
        self._console = Console(stderr=True)
        self._enabled = enabled
        self._bar: Progress | None = None
        self._shown_at, self._shown_step = -math.inf, self._position.step

    def __enter__(self) -> "Display":
        console = self._console
        if self._enabled and (console.is_jupyter or (console.is_terminal and not console.is_dumb_terminal)):
            self._bar = Progress(
                BarColumn(bar_width=None),
                TextColumn("{task.description}", markup=False),
                console=console,
                auto_refresh=False,
                transient=True,
                # Otherwise the user's prints would go to standard error even when piped elsewhere.
                redirect_stdout=Console().is_terminal,
            )
            self._task = self._bar.add_task("planning the first step", total=self._total)
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def say(self, text: str) -> None:
        if self._enabled:
            console = self._console
            text = text.encode(console.encoding, "backslashreplace").decode(console.encoding)
            console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def step(self) -> None:
        interval = SECONDS_BETWEEN_LINES if self._bar is None else SECONDS_BETWEEN_REFRESHES
        if not self._enabled or time.monotonic() - self._shown_at < interval:
            return
        status = self._read_status()
        if self._bar is None:
            self.say(status)
        else:
            self._bar.update(self._task, completed=self._done, description=status, refresh=True)

    def epoch(self, number: int, metrics: Mapping[str, Any]) -> None:
        figures = (f"{name.replace('_', ' ')} {_figure(value)}" for name, value in metrics.items())
        self.say("  ".join([f"epoch {number}", *figures]))

    def finish(self, seconds: float) -> None:
        if losses := self._position.losses:
            speed = f"{len(losses)} steps in {format_seconds(seconds)}"
            self.say("  ".join([speed, f"last loss {_figure(losses[-1])}", *self._memory()]))

    @property
    def _done(self) -> int:
        return self._position.step - self._position.first_step

    def _read_status(self) -> str:
        position = self._position
        position.read_losses()
        now, steps = time.monotonic(), position.step - self._shown_step
        parts = [
            f"step {self._done}" + (f"/{self._total}" if self._total else ""),
            f"loss {_figure(sum(position.losses[-steps:]) / steps)}",
        ]
        pace = (now - self._shown_at) / steps  # unknown for the first step, which plans
        if math.isfinite(pace):
            parts.append(f"{format_seconds(pace)}/step")
        parts += self._memory()
        if math.isfinite(pace) and self._total:
            parts.append(f"{timedelta(seconds=round(pace * max(0, self._total - self._done)))} left")
        self._shown_at, self._shown_step = now, position.step
        return "  ".join(parts)

    def _memory(self) -> list[str]:
        peak, budget = self._trainer.peak_bytes, self._trainer.budget_bytes
        return [] if peak is None else [f"peak {format_size(peak)}/{format_size(budget)}"]


def _figure(value: Any) -> str:
    try:
        return str(value) if isinstance(value, int | str) else f"{float(value):.4g}"
    except (TypeError, ValueError, RuntimeError):
        return str(value)
