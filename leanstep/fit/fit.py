"""The loop around `step`: epochs, validation, callbacks, saving, and going on after a stop."""

import numbers
import os
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from leanstep.core.errors import StateError, UsageError
from leanstep.fit.callbacks import Callback, EpochScheduler
from leanstep.fit.feed import END, Feed
from leanstep.fit.position import Position
from leanstep.fit.progress import Display
from leanstep.fit.signals import HeldSignal, holding_signals
from leanstep.runtime.generators import RandomState, find_generators, global_generators

__all__ = ["FitResult", "Position", "fit"]

_Chore = tuple[Any, ...]  # a method of `_Run`, then its arguments. It may return chores to do next
_MOST_UNREAD_LOSSES = 128  # each holds a block of device memory


@dataclass
class FitResult:
    """What this call did. After resuming, that leaves out the steps from before."""

    losses: list[float] = field(default_factory=list)  # one for each step
    epochs: list[dict[str, Any]] = field(default_factory=list)  # the metrics of each finished epoch
    stopped: bool = False  # by a callback or a signal


def fit(
    trainer: Any,
    loader: Iterable[Any],
    *,
    epochs: int | None = None,
    steps: int | None = None,
    validation: Iterable[Any] | None = None,
    validate_every: int | None = None,
    epoch_scheduler: Any = None,
    callbacks: Sequence[Callback] = (),
    save_to: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    progress: bool = True,
) -> FitResult:
    """Train for `epochs` or `steps`, whichever ends first; with neither, for one epoch.

    After `load_state` or an interruption, work that is already done counts and is not repeated.

    Args:
        loader: Yields the batches.
        epochs: How many passes to make over the loader.
        steps: How many batches to train on.
        validation: Batches to evaluate, after each epoch unless `validate_every` is given.
        validate_every: Validate once in this many steps.
        epoch_scheduler: Stepped after each epoch; `ReduceLROnPlateau`, after each validation.
        callbacks: Instances of `Callback`, called in order.
        save_to: A directory for the state, saved after each epoch, at the end and on a signal.
        save_every: Save once in this many steps, and not after each epoch.
        progress: Whether to show progress on standard error.
    """
    epochs, steps = _count("epochs", epochs), _count("steps", steps)
    validate_every, save_every = _count("validate_every", validate_every), _count("save_every", save_every)
    epochs = 1 if epochs is None and steps is None else epochs
    _check_loaders(loader, validation, epochs)
    if save_every and save_to is None:
        raise UsageError("save_every needs somewhere to save. Pass save_to='a/directory' too.")
    if validate_every and validation is None:
        raise UsageError("validate_every needs something to validate on. Pass validation=loader too.")
    hooks = _checked_callbacks(callbacks)
    if epoch_scheduler is not None:
        hooks.insert(0, EpochScheduler(epoch_scheduler, trainer.optimizer, validates=validation is not None))
    if save_to is not None:
        _check_writable(Path(save_to))

    feed = Feed(loader)
    totals = [total for total in (steps, epochs and feed.length and epochs * feed.length) if total]
    display = Display(trainer, min(totals, default=None), enabled=progress and trainer.is_main)
    run = _Run(trainer, feed, hooks, display, epochs, steps, validation, validate_every, save_to, save_every)
    if not run.begin():
        display.say("Nothing to train: the loaded state has already finished this call to fit.")
        return run.result
    # With nowhere to save, there is no reason to keep whoever sent SIGTERM waiting.
    signals = (signal.SIGINT,) if save_to is None else (signal.SIGINT, signal.SIGTERM)
    with holding_signals(*signals, announce=progress and trainer.is_main) as held, display:
        interrupted = run.train(held)
    if interrupted and held.number is None:  # the signal went to another rank
        raise SystemExit(128 + signal.SIGTERM)
    held.deliver()
    return run.result


@dataclass
class _Run:
    trainer: Any
    feed: Feed
    callbacks: list[Callback]
    display: Display
    epochs: int | None
    steps: int | None
    validation: Iterable[Any] | None
    validate_every: int | None
    save_to: str | os.PathLike[str] | None
    save_every: int | None

    def __post_init__(self) -> None:
        self.position: Position = self.trainer.position
        self.result = FitResult()
        self._named: dict[str, Callback] = {}

    def begin(self) -> bool:
        position, seen, parts = self.position, Counter[str](), self._named
        for callback in self.callbacks:
            kind = type(callback).__name__
            seen[kind] += 1
            parts[name := f"{kind} {seen[kind]}"] = callback
            if position.just_loaded and name in position.parts:
                callback.load_state_dict(position.parts[name])
        if not position.begin([self.epochs, self.steps]):
            return False
        if "loader" in position.parts and position.iterator is not self.feed.loader:
            self.feed.load_state_dict(position.parts["loader"])
        position.iterator = self.feed.loader if self.feed.one_shot else None
        position.live_parts = {**parts, "loader": self.feed}
        self.result.losses = position.losses
        return True

    def train(self, held: HeldSignal) -> bool:
        """Train to the goal. Returns whether a signal, to any rank, cut it short."""
        position, started, interrupted = self.position, time.monotonic(), False
        if position.step > position.first_step:
            self.display.say(f"Going on from step {position.step - position.first_step}.")
        try:
            self._do_chores()
            while not (self._reached_goal() or position.finished or interrupted):
                save_is_due = self._advance(held)
                if self.trainer.any_rank(position.finished or held.number is not None):
                    interrupted = self.trainer.any_rank(held.number is not None)
                    position.finished = self.trainer.any_rank(position.finished)
                    self.result.stopped = True
                elif save_is_due and not self._reached_goal():
                    self.trainer.save_state(self.save_to)
            position.finished = position.finished or self._reached_goal()
            position.read_losses()
            self.display.finish(time.monotonic() - started)
            if self.save_to is not None:
                self.trainer.save_state(self.save_to)
                self.display.say(f"Saved to {self.save_to}.")
        finally:
            position.parts["loader"] = position.live_parts.pop("loader").close(position.batch)
        return interrupted

    def _steps_are_done(self) -> bool:
        return self.steps is not None and self.position.step - self.position.first_step >= self.steps

    def _reached_goal(self) -> bool:
        position = self.position
        if self.epochs is not None and position.epoch - position.first_epoch >= self.epochs:
            return True
        return self._steps_are_done() and position.batch != self.feed.length  # else the epoch is yet to close

    def _advance(self, held: HeldSignal) -> bool:
        """One step, or the end of an epoch. Returns whether a save is due."""
        position = self.position
        try:
            batch = self.feed.next(position.epoch, position.batch)
        except Exception:
            if held.number is None:
                raise
            return False  # the signal took the loader's workers with it
        if batch is END or self._steps_are_done():
            self._end_epoch()
            return self.save_to is not None and self.save_every is None
        self._step(self.trainer.share_of(batch, self.feed.loader))
        return self.save_every is not None and position.step % self.save_every == 0

    def _step(self, batch: Any) -> None:
        position = self.position
        result = self.trainer.step(batch)
        position.advance(result.loss)
        if len(position.unread_losses) >= _MOST_UNREAD_LOSSES:
            position.read_losses()
        chores = [*self._calls("on_step", batch, result), (_Run._show_step,)]
        if self.validate_every and position.step % self.validate_every == 0:
            chores.append((_Run._validate, None))
        self._do_chores(chores)

    def _show_step(self) -> None:
        self.display.step()

    def _end_epoch(self) -> None:
        position = self.position
        if not position.batch:
            raise UsageError(self._why_empty())
        position.read_losses()
        metrics: dict[str, Any] = {"loss": position.loss_sum / position.batch}
        validates = self.validation is not None and self.validate_every is None
        self._do_chores([*([(_Run._validate, metrics)] if validates else []), (_Run._close_epoch, metrics)])

    def _do_chores(self, more: Iterable[_Chore] = ()) -> None:
        """If one raises, the next call to `fit` goes on with the rest, and so does each of them once."""
        chores = self.position.chores
        chores.extend(more)
        while chores:
            action, *arguments = chores.popleft()
            chores.extendleft(reversed(action(self, *arguments) or ()))

    def _validate(self, metrics: dict[str, Any] | None) -> list[_Chore]:
        def on_batch(batch: Any, result: Any) -> None:
            for name in self._named:
                self._call(name, "on_validation_batch", batch, result.outputs)

        if self.validation is None:
            return []
        own = find_generators({"validation": self.validation})
        random = RandomState([*global_generators(self.trainer.device), *own.values()])
        try:
            loss = float(self.trainer.evaluate(self.validation, on_batch))
        except BaseException:
            random.restore()
            self.position.chores.appendleft((_Run._validate, metrics))
            raise
        if metrics is None:
            self.display.say(
                f"step {self.position.step - self.position.first_step}  validation loss {loss:.4g}"
            )
        else:
            metrics["validation_loss"] = loss
        return self._calls("on_validation", loss)

    def _close_epoch(self, metrics: dict[str, Any]) -> list[_Chore]:
        self.position.next_epoch()
        return [*self._calls("on_epoch", metrics), (_Run._show_epoch, metrics)]

    def _show_epoch(self, metrics: dict[str, Any]) -> None:
        self.result.epochs.append(metrics)
        self.display.epoch(self.position.epoch - self.position.first_epoch, metrics)

    def _why_empty(self) -> str:
        done = self.position.step - self.position.first_step
        if done or self.feed.one_shot:
            return (
                f"The loader ran out after {done} steps, and gives nothing when read again. Pass something "
                "that can be read more than once, such as a DataLoader or a list, or ask for fewer steps."
            )
        return (
            "The loader gave no batches. Is its dataset empty, or smaller than a batch with drop_last=True?"
        )

    def _calls(self, hook: str, *arguments: Any) -> list[_Chore]:
        return [(_Run._call, name, hook, *arguments) for name in self._named]

    def _call(self, name: str, hook: str, *arguments: Any) -> None:
        if name in self._named and getattr(self._named[name], hook)(self.trainer, *arguments) is True:
            self.position.finished = True


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def _check_loaders(loader: Any, validation: Any, epochs: int | None) -> None:
    for name, given in (("loader", loader), ("validation loader", [] if validation is None else validation)):
        iterable = isinstance(given, Iterable) or hasattr(given, "__getitem__")
        if not iterable or isinstance(given, Mapping | torch.Tensor | str):
            raise UsageError(
                f"The {name} must yield batches, as a DataLoader or a list does, but it is a "
                f"{type(given).__name__}. For a single batch, pass [batch]."
            )
    if isinstance(loader, Iterator) and epochs is not None and epochs > 1:
        raise UsageError(
            f"The loader is a {type(loader).__name__}, which can be read only once, so it cannot give "
            f"{epochs} epochs. Pass a DataLoader or a list, or use steps=N."
        )
    if isinstance(validation, Iterator):
        raise UsageError(
            f"The validation loader is a {type(validation).__name__}, which can be read only once. "
            "Pass a DataLoader or a list."
        )


def _checked_callbacks(callbacks: Any) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in listed:
        if not isinstance(callback, Callback):
            raise UsageError(
                f"{callback!r} is not a callback. Pass an instance of a subclass of leanstep.Callback, "
                "with on_step or on_epoch overridden."
            )
    return listed


def _check_writable(directory: Path) -> None:
    """Refuse a directory that cannot be written now, and not after the first hours of training."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise StateError(
            f"Cannot save to {directory}: {error.strerror or error}. "
            "Give save_to a directory that can be written."
        ) from None
