"""Run a step so that a failure leaves everything as it was."""

from functools import cached_property
from typing import Any

from torch import Tensor

from leanstep.core import trees
from leanstep.core.errors import UpdateInterruptedError
from leanstep.core.faults import PlanViolation, is_out_of_memory
from leanstep.runtime.snapshot import Effects, Snapshot, SnapshotScope
from leanstep.runtime.step import Step, StepResult


class Attempts:
    def __init__(self, step: Step, effects: Effects) -> None:
        self.step = step
        self._effects = effects

    @cached_property
    def _scope(self) -> SnapshotScope:
        """Made late, once the model has been placed."""
        modules, _ = self.step.workload.reachable()
        return SnapshotScope(modules, self._effects, self.step.hooks.backend.device)

    def run(self, batch: Any, *, train: bool = True) -> StepResult:
        scope, step = self._scope, self.step
        snapshot = Snapshot(scope, only=True)
        if self._effects.inputs:
            batch = trees.map_tensors(Tensor.clone, step.hooks.backend.place(batch))
        step.hooks.progress.updater = None
        try:
            return step.run(batch) if train else step.evaluate(batch)
        except BaseException as error:
            if not step.hooks.progress.has_updated:
                snapshot.restore()
            elif is_out_of_memory(error) or isinstance(error, PlanViolation):
                raise UpdateInterruptedError(
                    "The step failed after some weights had been updated during backward, so it cannot be "
                    f"retried ({str(error).partition('. ')[0]}). Resume from the last saved state, with a "
                    "lower budget or with the device to yourself."
                ) from None
            raise
