"""One training step. Training, measuring and predicting all run this code."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core import tracer
from leanstep.runtime.hooks import Hooks, entered
from leanstep.runtime.passes import Passes
from leanstep.runtime.schedule import Schedule, WholeBatch
from leanstep.runtime.update import Updater
from leanstep.runtime.workload import Workload
from leanstep.runtime.zero_grad import Carried, add_back


@dataclass(frozen=True)
class StepResult:
    """What one step gave.

    Attributes:
        loss: Detached, and still on the device.
        outputs: What `loss_fn` returned after the loss, detached and joined across micro-batches.
        updated: False where fp16 overflowed and the update was skipped.
        grad_norm: The gradients' norm before clipping, if `max_grad_norm` is set.
    """

    loss: Tensor
    outputs: Any = None
    updated: bool = True
    grad_norm: Tensor | None = None


class Step:
    """Drives a schedule's passes and one update, under a plan's hooks."""

    def __init__(self, workload: Workload, hooks: Hooks, schedule: Schedule | None = None) -> None:
        self.workload, self.hooks = replace(workload, batch=None), hooks
        self.schedule = schedule or WholeBatch()
        self.passes = Passes(hooks, workload.loss_fn)

    def run(self, batch: Any) -> StepResult:
        hooks = self.hooks
        tracer.note("step")
        updater, result = hooks.begin_step(), None
        hooks.clear_gradients()
        carried = hooks.progress.carried or {}
        try:
            if carried and hooks.scaler is None and _torch.has_backward_hooks((), carried):
                add_back(carried)  # a hook sees them together with the new gradients
                carried = {}
            with torch.enable_grad(), entered(hooks.around_step), hooks.attached():
                loss, outputs = self.schedule.run(self.passes, hooks.backend.place(batch), train=True)
            tracer.note("phase", "optimizer")
            loss = hooks.reducer.reduce(hooks.parameters, loss)
            result = StepResult(loss, outputs, *self._update(updater, carried))
            return result
        finally:
            updater.release()
            if result is None or hooks.progress.carried is None:  # or they wait for the optimizer's zero_grad
                hooks.clear_gradients()
            hooks.reducer.end_step()

    def evaluate(self, batch: Any) -> StepResult:
        hooks = self.hooks
        tracer.note("step")
        try:
            with torch.no_grad(), hooks.attached():
                loss, outputs = self.schedule.run(self.passes, hooks.backend.place(batch), train=False)
            hooks.backend.join()
        finally:
            hooks.reducer.end_step()
        return StepResult(hooks.reducer.reduce([], loss), outputs, updated=False)

    def _update(self, updater: Updater, carried: Carried) -> tuple[bool, Tensor | None]:
        workload, hooks, norm = self.workload, self.hooks, None
        if any(weight.requires_grad for weight in hooks.placement.weights_on_host):
            updater.release()  # gradients on the host must have arrived
        scaler, reducer = hooks.scaler, hooks.reducer
        finite, too_low = True, False
        if scaler is not None:
            checks = reducer.gather("the check for overflow", scaler.unscale(hooks.gradients()))
            finite, too_low = map(all, zip(*checks, strict=True))
        if finite and not too_low:
            add_back(carried)
            if workload.on_gradients is not None:
                workload.on_gradients(workload.model)
            clips = workload.max_grad_norm is not None
            if hooks.host_gradients.waiting or (hooks.host_gradients.parameters and clips):
                norm = hooks.host_gradients.update(hooks.parameters, workload.max_grad_norm, updater)
            elif workload.max_grad_norm is not None:
                norm = reducer.clip(hooks.parameters, workload.max_grad_norm)
            with reducer.around_update():
                updater.finish()
        if scaler is not None:
            scaler.advance(finite, too_low)
        return finite and not too_low, norm
