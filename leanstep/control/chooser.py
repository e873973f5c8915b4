"""Chooses one plan for a real batch, and verifies it once."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from leanstep.backends.backend import Backend, bytes_on, why_measured
from leanstep.control import agreement
from leanstep.control.job import Job
from leanstep.control.lessons import Lessons
from leanstep.core import progress, trees
from leanstep.core.errors import UsageError
from leanstep.core.faults import Failure, PlanViolation, tolerate
from leanstep.core.figures import Verification
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.core.resources import Resource
from leanstep.planner.budget import Limits, least
from leanstep.planner.decision import Decision
from leanstep.planner.measure import held_tensors
from leanstep.planner.planner import Planner
from leanstep.planner.verify import needs_probe, verify
from leanstep.runtime.workload import Workload
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import claimant


class Chooser:
    def __init__(
        self,
        workload: Workload,
        backend: Backend,
        limits: Limits,
        options: Options,
        lessons: Lessons,
        job: Job,
    ) -> None:
        self.workload, self.backend, self._limits, self._options = workload, backend, limits, options
        self._lessons, self._job = lessons, job
        self.verification = Verification("unverified", "You turned verification off.")
        self.needs_values = bool(why_measured(backend.hardware))  # the step cannot be traced without data
        # What every plan must have.
        self.floor: Callable[[Planner, Limits], Plan] = lambda planner, limits: Plan()
        self.simpler_batch: Any = None  # to verify on, in place of a batch that no rows can be taken from
        self.simulated_bytes = 0  # on the device now, and also allocated by the step that is traced
        self._traced_externals = 0

    def limits_now(self, batch: Any = None) -> Limits:
        """The budget, less what other processes and this one's other tensors hold."""
        backend, budget = self.backend, self._limits.budget
        if not backend.is_accelerator:
            return self._limits
        ours = bytes_on(held_tensors(self.workload, batch), backend.device.type) + self._traced_externals
        ours += self.simulated_bytes
        if backend.allocated_bytes() - ours > budget // 100:
            gc.collect()  # it may be garbage, such as the model that a notebook's cell made last time
        available = min(budget, backend.free_bytes()) - max(0, backend.allocated_bytes() - ours)
        return replace(self._limits, taken=budget - available)

    def choose(self, batch: Any, larger: Any, *, train: bool, first: bool) -> tuple[Planner, Decision] | None:
        """Plan for the batch, or for `larger` in its place. None if the model cannot take `larger`."""
        job, lessons = self._job, self._lessons
        lessons.share(job.gather("planning", lessons))
        planner = None
        try:
            planner = self._planner(larger, train)
        except Exception as error:
            if larger is batch:
                raise
            tolerate(error, "Planning for a larger batch")
        if planner is not None and planner.is_measured and larger is not batch:
            planner = None  # `larger` holds no data
        everyone = job.gather(
            "planning", None if planner is None else (planner.is_measured, self.limits_now(batch))
        )
        found = [pair for pair in everyone if pair is not None]
        if planner is None or len(found) < len(everyone):
            return None
        self.needs_values = any(measured for measured, _ in found)
        decision = self._decide(planner, least([limits for _, limits in found]), first)
        return planner, agreement.common_plan(job, planner, decision)

    def verify(self, planner: Planner, decision: Decision, batch: Any) -> Failure | None:
        """Compare the plan with the plain step on real data, unless that has been done for its parts."""
        job, lessons, train = self._job, self._lessons, planner.options.train
        wanted = self._options.verify or (self._options.ranks == 1 and needs_probe(planner, decision.plan))
        if wanted and not lessons.is_verified(decision.plan, train):
            progress.say("verifying the plan on real data")
            if self._options.ranks > 1:
                result = agreement.verify_on_rank(job, lessons, planner, decision, batch)
            else:
                if self.simpler_batch is not None:
                    simpler = self._planner(self.simpler_batch, train)
                    if not simpler.predictor.outcome(decision.plan).error:
                        planner, batch = simpler, self.simpler_batch
                result = verify(planner, decision, batch)
            for found in job.gather("verifying", result):
                if isinstance(found, Failure):
                    return found
            assert isinstance(result, Verification)
            self.verification = result if train else self.verification
            lessons.trust(decision.plan, train)
        if self._options.ranks > 1:
            agreement.settle_weights(job, lessons, planner, decision, batch, probes=self._options.verify)
        return None

    def _planner(self, batch: Any, train: bool) -> Planner:
        lessons = self._lessons
        # With sharded weights there are no whole ones to probe with.
        probes = lessons.rank_coupling == "" if self._job.has_sharded_weights() else self._options.verify
        options = replace(self._options, mixed_precision=lessons.precision, train=train, verify=probes)
        planner = Planner(replace(self.workload, batch=batch), self.backend, options)
        planner.predictor.analysis.barred_blocks.update(lessons.excluded_blocks)
        self._traced_externals = planner.external_bytes
        return planner

    def _decide(self, planner: Planner, limits: Limits, first: bool) -> Decision:
        lessons = self._lessons
        applies = lessons.preferred_for in (None, trees.elements(planner.predictor.workload.batch))
        if lessons.given is not None and planner.options.train and applies:
            decision = _judge_given(planner, lessons.given, limits, first)
            if decision is not None and (decision.fits or first):
                return replace(decision, is_given=lessons.preferred_for is None)
        for name in lessons.placed.strategies:
            if planner.options.train and isinstance(
                planner.offer(name), Declined
            ):  # the optimizer has changed
                lessons.placed = lessons.placed.using(name, None)
        floor = Plan({**self.floor(planner, limits).strategies, **lessons.placed.strategies})
        if lessons.tightened is None or lessons.tightened >= limits.room:
            return planner.decide(limits, lessons.excluded, floor, lessons.has_new_rates)
        # The tighter budget is only a guess, so it is no reason to lower the precision, or to give up.
        excluded = dict(lessons.excluded)
        if lessons.precision == "auto" and planner.fits(
            planner.predictor.outcome(lessons.placed), limits.room
        ):
            excluded[claimant(Resource.PRECISION)] = "Lower precision is not needed."
        decision = planner.decide(replace(limits, taken=limits.budget - lessons.tightened), excluded, floor)
        return decision if decision.fits else planner.judge(decision.plan, limits, decision.declined)


def _judge_given(planner: Planner, given: Plan, limits: Limits, first: bool) -> Decision | None:
    try:
        return planner.judge(Plan({**planner.base.strategies, **given.strategies}), limits)
    except (Declined, PlanViolation) as error:
        if not first:
            return None
        reason = error.reason if isinstance(error, Declined) else f"It would not be exact: {error}."
        raise UsageError(
            f"The plan's {claimant(error.strategy)} cannot be used. {reason} "
            "Take it out of the plan, or pass no plan."
        ) from None
