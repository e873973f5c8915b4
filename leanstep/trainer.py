"""LeanTrainer: the user's model, optimizer and loss, trained within a memory budget."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from leanstep.analysis.splits import guess_axes
from leanstep.backends.backend import bytes_on
from leanstep.backends.present import detect
from leanstep.backends.select import backend_for, resolve_device
from leanstep.control import launch
from leanstep.control.controller import Controller
from leanstep.control.job import Job, SingleProcess
from leanstep.core.errors import UsageError
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.core.resources import Resource
from leanstep.fit import sharded_state
from leanstep.fit.fit import FitResult, Position, fit
from leanstep.planner.budget import resolve_limits
from leanstep.planner.measure import held_tensors, highest
from leanstep.reporting.report import Report
from leanstep.runtime.optimizer_set import SchedulerSet, joined, parts_of
from leanstep.runtime.splitting import Split
from leanstep.runtime.step import StepResult
from leanstep.runtime.workload import LossFn, SplitBatch, Workload, checked, default_loss
from leanstep.strategies.registry import agreed_precision, strategies_of

_FIXED = ("loss_fn", "budget", "mixed_precision", "max_grad_norm", "split_batch", "on_gradients")


class LeanTrainer:
    """Runs the same training as a plain loop, inside a memory budget.

    Args:
        model: The model, on any device. It is moved in place.
        optimizer: An optimizer built on its parameters, or a list of them that share the parameters out.
        loss_fn: Called as `loss_fn(model, batch)`, and returns the loss or `(loss, outputs)`.
            By default, `model(**batch).loss`.
        budget: Bytes, a size such as "6GiB" or "50%", or "auto" for all that is free.
        mixed_precision: "no", "bf16", "fp16", or "auto" to lower the precision only if that is needed.
        device: Where to train. By default the model's GPU, or else any GPU that there is.
        max_grad_norm: Clip the gradients to this norm.
        scheduler: Stepped after each update. It may be a list.
        split_batch: Called as `split_batch(batch, pieces)`, for a batch that has no rows to split by.
        plan: A plan, a report, or the path of either, to use in place of the search.
        compile: Allow `torch.compile` on repeated blocks.
        accelerator: An `accelerate.Accelerator`, whose device, ranks and precision are taken over.
        on_gradients: Called with the model once its gradients are complete, before clipping.
        host_memory: The most that offloading may take of the host's memory.
        allow_inexact_split: Allow micro-batches even where they change the result.
        verify: Compare each new plan with the plain step, on a few rows of a real batch.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        loss_fn: LossFn | None = None,
        budget: int | str = "auto",
        *,
        mixed_precision: str = "auto",
        device: torch.device | str | None = None,
        max_grad_norm: float | None = None,
        scheduler: Any = None,
        split_batch: SplitBatch | None = None,
        plan: Plan | Mapping[str, Any] | str | Path | None = None,
        compile: bool = False,
        accelerator: Any = None,
        on_gradients: Callable[[Any], None] | None = None,
        host_memory: int | str | None = None,
        allow_inexact_split: bool = False,
        verify: bool = True,
    ) -> None:
        launch.check_unprepared(model, optimizer)
        loss_fn = default_loss if loss_fn is None else loss_fn
        workload = checked(
            Workload(model, joined(optimizer), loss_fn, None, max_grad_norm, split_batch, on_gradients)
        )
        self.model, self.optimizer, self.scheduler = model, workload.optimizer, scheduler
        ranks, device = launch.join(accelerator, device)
        mixed_precision = launch.precision_of(accelerator, mixed_precision)
        self.device = resolve_device(device, model)
        self.steps = 0
        self.position = Position()
        backend = backend_for(detect(self.device), self.device)
        held = bytes_on(held_tensors(workload), "cpu")
        limits = resolve_limits(budget, host_memory, backend, held)
        if ranks > 1:
            limits = launch.shared_limits(limits, budget, host_memory, on_cpu=not backend.is_accelerator)
        self.budget_bytes = limits.budget
        given = None if plan is None else Plan.load(plan)
        options = Options(
            agreed_precision(mixed_precision, given), allow_inexact_split, verify, compile, max(ranks, 1)
        )
        self._asked_precision, self._closed = options.mixed_precision, False
        self._rank = None
        if _needs_job(ranks, given):
            from leanstep.distributed.rank import Rank  # which imports FSDP2, and takes a second

            self._rank = Rank(workload, backend, options, given)
        self._job: Job = self._rank or SingleProcess()
        self._controller = Controller(workload, backend, limits, options, given, self._job)

    def __setattr__(self, name: str, value: Any) -> None:
        is_replaced = name in ("model", "optimizer") and vars(self).get(name, value) is not value
        if is_replaced or (name in _FIXED and type(self) is LeanTrainer):  # a subclass may have its own
            raise UsageError(
                f"A trainer keeps its {name}. Call close(), and make a new LeanTrainer with the new one."
            )
        if name == "scheduler":
            value = SchedulerSet(value) if isinstance(value, list | tuple) else value
            for scheduler in value if isinstance(value, SchedulerSet) else [value]:
                _check_scheduler(scheduler, self.optimizer)
        super().__setattr__(name, value)

    def step(self, batch: Any) -> StepResult:
        """Make one update from one batch: zero_grad, forward, backward, clip, step and the scheduler.

        Args:
            batch: Whatever `loss_fn` takes, on any device.
        """
        self._check_open()
        result = self._controller.run(batch)
        self.steps += 1
        if self.scheduler is not None and result.updated:
            self.scheduler.step()
        return result

    def fit(self, loader: Iterable[Any], epochs: int | None = None, **options: Any) -> FitResult:
        """Train on a loader, with progress.

        Args:
            loader: Gives the batches of one epoch.
            epochs: How many times to go through it.
            **options: Validation, saving, resuming and callbacks, as docs/fit-and-resume.md lists them.
        """
        self._check_open()
        return fit(self, loader, epochs=epochs, **options)

    def evaluate(
        self, loader: Iterable[Any], on_batch: Callable[[Any, StepResult], Any] | None = None
    ) -> float:
        """Return the mean loss in eval mode, each batch weighted by its rows.

        Args:
            loader: Gives the batches.
            on_batch: Called as `on_batch(batch, result)` for each.
        """
        self._check_open()
        modes = [(module, module.training) for module in self.model.modules()]
        wide = torch.float32 if "float64" in self._controller.backend.hardware.lacks else torch.float64
        total, rows = torch.zeros((), dtype=wide, device=self.device), 0
        self.model.eval()
        try:
            for whole in loader:
                batch = self.share_of(whole, loader)
                result = self._controller.run(batch, train=False)
                size = sum(
                    self._job.gather(
                        "counting rows",
                        0 if self._job.is_idle() else Split(next(guess_axes(batch), {})).rows(batch),
                    )
                )
                total, rows = total + result.loss.to(wide) * size, rows + size
                if on_batch is not None and not self._job.is_idle():
                    on_batch(batch, result)
        finally:
            for module, training in modes:
                module.training = training
        if not rows:
            raise UsageError("The loader gave no batch to evaluate. Check its data set, and drop_last.")
        return float(total) / rows

    def report(self) -> Report:
        """Explain the plan for the largest batch so far."""
        if self._controller.record is None:
            raise UsageError(
                "There is no plan before the first step. Call step(batch), or leanstep.plan(...)."
            )
        self._controller.forget_placement()
        with self._job.as_whole():
            return self._controller.record.report()

    def whole_model(self) -> AbstractContextManager[None]:
        """Inside, `model` is a plain module even if the plan shards it. Every rank must enter."""
        return self._job.whole_model()

    @property
    def peak_bytes(self) -> int | None:
        """The peak that was measured over the first steps of the plan for the largest batch."""
        record = self._controller.record
        return highest(record.measured).peak_allocated_bytes if record and record.measured else None

    def save_state(self, directory: str | os.PathLike[str]) -> None:
        """Save all that training needs to go on. A failure leaves an earlier state there intact.

        Args:
            directory: Where to save. In a job, every rank passes the same one.
        """
        extra = {
            "steps": self.steps,
            "mixed_precision": self._controller.lessons.precision,
            "scaler": dataclasses.asdict(self._controller.scaler),
            "position": self.position.to_dict(),
        }
        sharded_state.save(Path(directory), self._stateful(), extra, self._layout())

    def load_state(self, directory: str | os.PathLike[str]) -> None:
        """Go on from a saved state.

        Args:
            directory: One that `save_state` has written, under any budget and any number of ranks.
        """
        self._check_open()
        extra = sharded_state.load(Path(directory), self._stateful(), self._layout())
        self.steps, self.position = extra["steps"], Position.from_dict(extra["position"])
        self.position.reload = partial(self._load_again, Path(directory).resolve())
        vars(self._controller.scaler).update(extra["scaler"])
        self._controller.forget_placement()
        precision = extra["mixed_precision"] if self._asked_precision == "auto" else self._asked_precision
        if precision != self._controller.lessons.precision:
            self._controller.lessons.precision = precision
            self._controller.forget_plans()

    def _load_again(self, directory: Path) -> None:
        position = self.position
        self.load_state(directory)
        self.position = position

    def _layout(self) -> Any:
        if self._rank is None:
            return None
        self._rank.check_outside()
        return self._rank.layout

    def _stateful(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "device": self.device,
            "loss_fn": self._controller.workload.loss_fn,
        }

    def close(self) -> None:
        """Hand the model and the optimizer back, ready for a plain loop.

        What was offloaded returns to the device if there is room. Otherwise all of it stays on the host.
        What was sharded is gathered, so in a job every rank must call this.
        """
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if not self._closed and self._job.release(after_error=error is not None):
            self._closed = True
            self._controller.hand_back()

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("This trainer has been closed. Make a new LeanTrainer to go on.")

    @property
    def is_main(self) -> bool:
        return self._job.is_main

    def share_of(self, batch: Any, loader: Iterable[Any]) -> Any:
        """This rank's rows of a batch from `loader`."""
        return self._job.share_of(batch, loader)

    def any_rank(self, flag: bool) -> bool:
        return any(self._job.gather("the end of a step of fit", flag))


def _needs_job(ranks: int, plan: Plan | None) -> bool:
    named = [s.name for s in strategies_of(plan or Plan()) if Resource.RANKS in s.claims]
    if named and not ranks:
        raise UsageError(
            f"The plan's {named[0]} needs several processes. Start the script with torchrun or "
            "accelerate launch, or pass no plan."
        )
    return ranks > 1 or bool(named)


def _check_scheduler(scheduler: Any, optimizer: torch.optim.Optimizer) -> None:
    if scheduler is None:
        return
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise UsageError(
            "ReduceLROnPlateau needs a validation loss, so it cannot step once per update. "
            "Pass it to fit(epoch_scheduler=...), or step it yourself."
        )
    if not callable(getattr(scheduler, "step", None)):
        raise UsageError(
            f"The scheduler is a {type(scheduler).__name__}, which has no step(). Pass an LRScheduler."
        )
    if getattr(scheduler, "optimizer", optimizer) not in (optimizer, *parts_of(optimizer)):
        raise UsageError(
            "The scheduler belongs to another optimizer. Build it on the one that you pass here."
        )
