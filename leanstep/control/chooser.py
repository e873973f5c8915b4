"""Chooses and verifies a plan for a real batch, remembering what earlier batches taught."""

import gc
from dataclasses import replace
from typing import Any

import torch

from leanstep.backends.backend import Backend, bytes_on
from leanstep.core.errors import UsageError
from leanstep.core.faults import PlanViolation
from leanstep.core.figures import Verification
from leanstep.core.plans import Plan
from leanstep.planner.budget import Limits
from leanstep.planner.measure import held_tensors
from leanstep.planner.planner import Decision, Options, Planner
from leanstep.planner.verify import Fault, verify
from leanstep.runtime.workload import Workload
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import STRATEGIES
from leanstep.units import MIB

_BLAS_WORKSPACES = 66 * MIB  # a trace counts them, and the allocator may hold them already
_MOST_BLOCK_FAULTS = 3


class Chooser:
    planner_type: type[Planner] = Planner

    def __init__(
        self,
        workload: Workload,
        backend: Backend,
        limits: Limits,
        options: Options,
        given: Plan | None,
        verifies: bool,
    ) -> None:
        self.workload, self.backend, self.limits, self.options = workload, backend, limits, options
        self.given = given  # the user's plan, for as long as it serves
        self.ceiling: int | None = None  # set when a prediction has proved too low
        self.floor = Plan()  # where state has been placed, which later plans keep
        self.verification = Verification("unverified", "You turned verification off.")
        self.needs_values = False  # the step cannot be traced without data
        self._verifies = verifies
        self._barred: dict[str, str] = {}
        self._barred_blocks: dict[str, str] = {}
        self._block_faults = 0
        self._verified: set[Any] = set()
        self._traced_externals = 0

    def bar(self, strategy: str, reason: str) -> None:
        self._barred[strategy] = reason
        self.floor = self.floor.using(strategy, None)
        self.given = None

    def distrust(self) -> None:
        self._verified.clear()

    def limits_now(self, batch: Any = None) -> Limits:
        """The budget, less what other processes and this one's other tensors hold."""
        if not self.backend.is_accelerator:
            return self.limits
        where = self.backend.device
        ours = (
            bytes_on(held_tensors(self.workload, batch), "cuda") + self._traced_externals + _BLAS_WORKSPACES
        )
        if torch.cuda.memory_allocated(where) - ours > self.limits.budget // 100:
            gc.collect()  # it may be garbage, such as the model that a notebook's cell made last time
        room = min(self.limits.budget, self.backend.free_bytes())
        room -= max(0, torch.cuda.memory_allocated(where) - ours)
        return replace(self.limits, taken=self.limits.budget - room)

    def choose(self, batch: Any, planned_for: Any, *, train: bool, first: bool) -> tuple[Planner, Decision]:
        """`planned_for` is the batch, or a larger stand-in for it."""
        while True:
            planner = self._planner(planned_for, self.options, train)
            decision = self._decide(planner, batch, train, first)
            if not decision.fits or not self._verifies or self._is_verified(decision.plan, train):
                break
            result = self._verify(planner, decision, batch)
            if isinstance(result, Verification):
                self.verification = result if train else self.verification
                self._verified |= _parts(decision.plan, train)
                break
            self._learn(result, first)
        if decision.fits:
            placed = {
                name: s for name, s in decision.plan.strategies.items() if STRATEGIES[name].places_state
            }
            self.floor = Plan({**self.floor.strategies, **placed})
        return planner, decision

    def _verify(self, planner: Planner, decision: Decision, batch: Any) -> Verification | Fault:
        return verify(planner, decision, batch, self.backend)

    def _planner(self, batch: Any, options: Options, train: bool) -> Planner:
        workload = replace(self.workload, batch=batch)
        planner = self.planner_type(workload, self.backend, replace(options, train=train))
        planner.predictor.analysis.barred_blocks.update(self._barred_blocks)
        self.needs_values = planner.predictor.context.source == "measured"
        self._traced_externals = planner.external_bytes
        return planner

    def _decide(self, planner: Planner, batch: Any, train: bool, first: bool) -> Decision:
        limits = self.limits_now(batch)
        if self.given is not None and train:
            try:
                decision = planner.judge(
                    Plan({**planner.options.base.strategies, **self.given.strategies}), limits
                )
            except (Declined, PlanViolation) as error:
                if first:
                    reason = (
                        error.reason if isinstance(error, Declined) else f"It would not be exact: {error}."
                    )
                    raise UsageError(
                        f"The plan's {error.strategy} cannot be used. {reason} "
                        "Take it out of the plan, or pass no plan."
                    ) from None
            else:
                if decision.fits or first:
                    return replace(decision, is_given=True)
        if self.ceiling is None or self.ceiling >= limits.room:
            return planner.decide(limits, self._barred, self.floor)
        tighter = replace(limits, taken=limits.budget - self.ceiling)
        # The ceiling is only a guess, so it is no reason to lower the precision, or to give up.
        keeps = (
            {"mixed_precision": "Lower precision is not needed."}
            if self._fits_unlowered(planner, limits)
            else {}
        )
        decision = planner.decide(tighter, self._barred | keeps, self.floor)
        return decision if decision.fits else planner.judge(decision.plan, limits, decision.declined)

    def _fits_unlowered(self, planner: Planner, limits: Limits) -> bool:
        auto = planner.options.mixed_precision == "auto"
        return auto and planner.fits(planner.predictor.outcome(self.floor), limits.room)

    def _is_verified(self, plan: Plan, train: bool) -> bool:
        if train:
            return _parts(plan, train) <= self._verified
        # Evaluation has no gradients to get wrong, and only a split can change its loss.
        return "gradient_accumulation" not in plan or _parts(plan, train) <= self._verified

    def _learn(self, fault: Fault, first: bool) -> None:
        if first and self.given is not None and fault.strategy in self.given:
            raise UsageError(
                f"The plan's {fault.strategy} failed verification. {fault.reason} "
                "Take it out of the plan, or pass no plan."
            )
        self.given = None
        self._block_faults += bool(fault.blocks)
        if fault.blocks and self._block_faults <= _MOST_BLOCK_FAULTS:
            self._barred_blocks |= dict.fromkeys(fault.blocks, "gave other gradients when it was run again")
        else:
            self.bar(fault.strategy, fault.reason)


def _parts(plan: Plan, train: bool) -> set[Any]:
    """What a verification vouches for: each strategy, each kind of setting, and each block that it wraps."""
    blocks = {(name, b) for name, settings in plan.strategies.items() for b in settings.get("blocks", ())}
    blocks |= {(name, (key,)) for name, settings in plan.strategies.items() for key in settings}
    return {(train, part) for part in ("the step", *plan.strategies, *blocks)}
