"""Runs a batch on every rank at once. Whatever fails on one, all plan again or all stop."""

from dataclasses import replace
from typing import Any

import torch

from leanstep.control.controller import Failure, Runner, logger
from leanstep.control.plan_cache import CachedPlan, Shape
from leanstep.control.record import Record
from leanstep.core.errors import UpdateInterruptedError
from leanstep.core.faults import PlanViolation
from leanstep.distributed.chooser import SharedChooser
from leanstep.distributed.planner import SharedPlanner
from leanstep.distributed.routes import SharedRoutes
from leanstep.distributed.step import SharedStep
from leanstep.planner.planner import Decision, Planner
from leanstep.reporting.report import DoesNotFitError
from leanstep.runtime.attempt import Attempts
from leanstep.runtime.step import StepResult
from leanstep.strategies.accumulation import GradientAccumulation


class SharedRunner(Runner):
    chooser: SharedChooser
    _routes: SharedRoutes

    def __init__(self, chooser: SharedChooser) -> None:
        super().__init__(chooser)
        self.job, self.layout = chooser.job, chooser.layout
        self._routes = SharedRoutes(self.job)
        self._resident_buckets = 0
        self._caveats: set[str] = set()

    def _context(self, train: bool) -> Any:
        self.layout.follow_user()
        return super()._context(train)

    def _plan(self, batch: Any, shape: Shape, train: bool, *, headroom: bool) -> CachedPlan:
        chooser, floor = self.chooser, self.chooser.floor
        self.layout.drop_buckets()
        chooser.agree_on_limits(batch)
        chooser.shape = self._routes.shape
        try:
            with self.layout.as_whole():
                route = super()._plan(batch, self._routes.shape, train, headroom=headroom)
        finally:
            chooser.end_planning()
        if chooser.floor != floor:  # earlier routes would gather again what is now sharded
            self._routes.clear()
            self._routes.add(route)
        return route

    def _attempts(self, planner: Planner, decision: Decision) -> Attempts:
        attempts = super()._attempts(planner, decision)
        step = attempts.step
        assert isinstance(step, SharedStep)
        assert isinstance(planner, SharedPlanner)
        for caveat in planner.caveats() if planner.options.train else ():
            if caveat not in self._caveats and self.job.count > 1:
                self._caveats.add(caveat)
                logger.warning("leanstep: %s", caveat)
        step.ranks.group, step.ranks.layout = self.job, self.layout
        if not self.chooser.weighs_ranks and GradientAccumulation.name not in decision.plan:
            step.split = None
        return attempts

    def _refusal(self, record: Record, cause: str = "") -> DoesNotFitError:
        with self.layout.as_whole():
            return super()._refusal(record, cause)

    def _attempt(self, route: CachedPlan, batch: Any, train: bool) -> StepResult | Failure:
        job, step = self.job, route.attempts.step
        if any(job.gather("a step", self._arranged is None)):  # one rank alone may have made a report
            self._arranged = None
            self.layout.drop_buckets()
        step.updater, self._resident_buckets = None, self.layout.bucket_bytes
        try:
            with job.together("a step"):
                result = super()._attempt(route, batch, train)
                if isinstance(result, Failure):
                    _raise(result)
            return result
        except Exception:
            faults = job.faults
            self._reset()
            if not faults or not all(fault.can_replan for fault in faults):
                raise
        if any(job.gather("a failed step", step.updater is not None and step.updater.started)):
            raise UpdateInterruptedError(
                f"Rank {faults[0].rank} ran out of memory in the update, after other weights had changed, so "
                "every rank stops. Resume from the last saved state, with a lower budget."
            )
        return Failure(faults[0].strategy, faults[0].text if faults[0].strategy else "")

    def _reset(self) -> None:
        """DDP and FSDP2 may have been stopped half-way through a pass, so both are made anew."""
        self._arranged = None
        self.layout.drop_buckets()
        with self.layout.unwrapped():
            pass

    def _check_prediction(self, route: CachedPlan, peak: int) -> None:
        if not self.backend.is_accelerator:  # the profiler sees only what a step allocates
            peak += self._resident_buckets
            measured = route.record.measured
            measured[-1] = replace(measured[-1], peak_allocated_bytes=peak, peak_reserved_bytes=peak)
        super()._check_prediction(route, peak)


def _raise(failure: Failure) -> None:
    if failure.strategy:
        raise PlanViolation(failure.strategy, failure.reason)
    raise torch.OutOfMemoryError("out of memory")
