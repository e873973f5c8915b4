"""LeanTrainer: the user's model, optimizer and loss, trained within a memory budget."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from leanstep.analysis.splits import guess_axes
from leanstep.backends.backend import bytes_on
from leanstep.backends.cards import detect
from leanstep.backends.select import backend_for, resolve_device
from leanstep.control.chooser import Chooser
from leanstep.control.controller import Runner
from leanstep.core.errors import UsageError
from leanstep.core.plans import Plan
from leanstep.distributed import launch
from leanstep.distributed.solo import Solo
from leanstep.fit.fit import FitResult, Position, fit
from leanstep.planner.budget import resolve_limits
from leanstep.planner.measure import held_tensors, highest
from leanstep.planner.planner import Options
from leanstep.reporting.report import Report
from leanstep.runtime.placement import move_model, move_state
from leanstep.runtime.splitting import Split
from leanstep.runtime.step import StepResult
from leanstep.runtime.workload import LossFn, SplitBatch, Workload, checked, default_loss
from leanstep.strategies.registry import ACROSS_RANKS, strategies_of


class LeanTrainer:
    """Runs the same training as a plain loop, inside `budget`. docs/api.md describes each argument."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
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
            Workload(model, optimizer, loss_fn, None, max_grad_norm, split_batch, on_gradients)
        )
        _check_scheduler(scheduler, optimizer)
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        ranks, device = launch.join(accelerator, device)
        mixed_precision = launch.precision_of(accelerator, mixed_precision)
        self.device = resolve_device(device)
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
            _precision(mixed_precision, given), allow_inexact_split, can_probe=verify, compile=compile
        )
        self._asked_precision, self._closed = options.mixed_precision, False
        parts = workload, backend, limits, options, given, verify
        if _needs_job(ranks, given):
            from leanstep.distributed.member import Member  # which imports FSDP2, and takes a second

            self._role: Solo = Member(*parts)
        else:
            self._role = Solo(Runner(Chooser(*parts)))
        self._runner = self._role.runner

    def step(self, batch: Any) -> StepResult:
        """One update from one batch: zero_grad, forward, backward, clip, step and the scheduler."""
        self._check_open()
        result = self._role.run(batch)
        self.steps += 1
        if self.scheduler is not None and result.updated:
            self.scheduler.step()
        return result

    def fit(self, loader: Iterable[Any], epochs: int | None = None, **options: Any) -> FitResult:
        """Train on a loader, with progress. docs/fit-and-resume.md lists the options."""
        self._check_open()
        return fit(self, loader, epochs=epochs, **options)

    def evaluate(
        self, loader: Iterable[Any], on_batch: Callable[[Any, StepResult], Any] | None = None
    ) -> float:
        """The mean loss in eval mode, each batch weighted by its rows."""
        self._check_open()
        modes = [(module, module.training) for module in self.model.modules()]
        total, rows = torch.zeros((), dtype=torch.float64, device=self.device), 0
        self.model.eval()
        try:
            for whole in loader:
                batch = self.share_of(whole, loader)
                result = self._role.run(batch, train=False)
                size = self._role.rows_in_step(Split(next(guess_axes(batch), {})).rows(batch))
                total, rows = total + result.loss.double() * size, rows + size
                if on_batch is not None and not self._role.is_idle:
                    on_batch(batch, result)
        finally:
            for module, training in modes:
                module.training = training
        if not rows:
            raise UsageError("The loader gave no batch to evaluate. Check its data set, and drop_last.")
        return float(total) / rows

    def report(self) -> Report:
        """For the largest batch so far."""
        if self._runner.record is None:
            raise UsageError(
                "There is no plan before the first step. Call step(batch), or leanstep.plan(...)."
            )
        self._runner.forget_placement()
        with self._role.as_planned():
            return self._runner.record.report()

    def whole_model(self) -> AbstractContextManager[None]:
        """Inside, `model` is a plain module even if the plan shards it. Every rank must enter."""
        return self._role.whole_model()

    @property
    def peak_bytes(self) -> int | None:
        """Measured over the first steps of the plan for the largest batch."""
        record = self._runner.record
        return highest(record.measured).peak_allocated_bytes if record and record.measured else None

    def save_state(self, directory: str | os.PathLike[str]) -> None:
        extra = {
            "steps": self.steps,
            "mixed_precision": self._runner.chooser.options.mixed_precision,
            "scaler": dataclasses.asdict(self._runner.scaler),
            "position": self.position.to_dict(),
        }
        self._role.save(Path(directory), self._stateful(), extra)

    def load_state(self, directory: str | os.PathLike[str]) -> None:
        self._check_open()
        extra = self._role.load(Path(directory), self._stateful())
        self.steps, self.position = extra["steps"], Position.from_dict(extra["position"])
        vars(self._runner.scaler).update(extra["scaler"])
        self._runner.forget_placement()
        precision = extra["mixed_precision"] if self._asked_precision == "auto" else self._asked_precision
        if precision != self._runner.chooser.options.mixed_precision:
            self._runner.fix_precision(precision)
            self._runner.forget_plans()

    def _stateful(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "device": self.device,
            "loss_fn": self._runner.workload.loss_fn,
        }

    def close(self) -> None:
        """Hand the model and the optimizer back, ready for a plain loop.

        What was offloaded returns to the device if there is room. Otherwise all of it stays on the host.
        What was sharded is gathered, so in a job every rank must call this.
        """
        if self._closed:
            return
        self._role.release()
        self._closed = True
        self._runner.forget_plans()
        if self._runner.record is None or self.device.type != "cuda":
            return
        workload = self._runner.workload
        returning = bytes_on(held_tensors(workload), "cpu")
        room = self._runner.chooser.limits_now().room - bytes_on(held_tensors(workload), "cuda")
        on_device = all(parameter.is_cuda for parameter in workload.parameters())
        if returning < 0.9 * room:
            move_model(self.model, workload.parameters(), self.device)
            move_state(self.optimizer, self.device)
        elif not on_device:
            move_model(self.model, workload.parameters(), torch.device("cpu"))
            move_state(self.optimizer, torch.device("cpu"))
        self._runner.backend.use_expandable_segments(False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None or not self._role.is_sharded:  # after an error the other ranks may never come
            self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("This trainer has been closed. Make a new LeanTrainer to go on.")

    @property
    def is_main(self) -> bool:
        return self._role.is_main

    def share_of(self, batch: Any, loader: Iterable[Any]) -> Any:
        """This rank's rows of a batch from `loader`."""
        return self._role.share_of(batch, loader)

    def any_rank(self, flag: bool) -> bool:
        return self._role.any_rank(flag)


def _needs_job(ranks: int, plan: Plan | None) -> bool:
    named = sorted(ACROSS_RANKS.intersection(plan.strategies if plan else ()))
    if named and not ranks:
        raise UsageError(
            f"The plan's {named[0]} needs several processes. Start the script with torchrun or "
            "accelerate launch, or pass no plan."
        )
    return ranks > 1 or bool(named)


def _precision(asked: str, plan: Plan | None) -> str:
    if plan is None:
        return asked
    planned = next((s.settings()["dtype"] for s in strategies_of(plan) if s.name == "mixed_precision"), None)
    if planned is not None and asked not in ("auto", planned):
        raise UsageError(f"The plan uses {planned}, but mixed_precision is {asked!r}. Change one of them.")
    return planned or ("no" if asked == "auto" else asked)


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
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise UsageError(
            "The scheduler belongs to another optimizer. Build it on the one that you pass here."
        )
