"""Runs batches within the limits, and retries one under a tighter plan when memory runs out."""

import gc
import logging
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch

from leanstep import _torch
from leanstep.control.chooser import Chooser
from leanstep.control.plan_cache import CachedPlan, PlanCache, Shape
from leanstep.control.record import Record
from leanstep.core.faults import PlanViolation, is_out_of_memory
from leanstep.core.plans import Plan
from leanstep.planner.measure import held_tensors
from leanstep.planner.planner import Decision, Planner
from leanstep.reporting.explain import summary, unusable
from leanstep.reporting.report import DoesNotFitError
from leanstep.runtime.attempt import Attempts
from leanstep.runtime.placement import arrange
from leanstep.runtime.scaling import LossScaler
from leanstep.runtime.step import Step, StepResult
from leanstep.strategies.registry import build_step
from leanstep.tracing.context import outline
from leanstep.units import format_size

logger = logging.getLogger("leanstep")
_MOST_ATTEMPTS = 8
_MOST_FAILURES_OF_ONE_PLAN = 3
_TIGHTER = 0.85  # of what a plan that ran out of memory was predicted to need
_MEASURED_STEPS = 3
_MOST_VIOLATIONS = 8


@dataclass(frozen=True)
class Failure:
    """Holds words only: an exception would keep the failed step's tensors alive."""

    strategy: str = ""  # the one whose assumption broke; empty if memory ran out
    reason: str = ""

    def __str__(self) -> str:
        return (
            f"{self.strategy} would not be exact here ({self.reason})" if self.strategy else "out of memory"
        )


def _children(parents: list[torch.nn.Module]) -> int:
    """Changes when a module is replaced."""
    return hash(tuple(chain.from_iterable(map(_torch.own_children, parents))))


class Runner:
    def __init__(self, chooser: Chooser) -> None:
        self.chooser, self.workload, self.backend = chooser, chooser.workload, chooser.backend
        self.scaler = LossScaler()
        self.record: Record | None = None  # of the plan for the largest training batch
        self._routes = PlanCache()
        self._arranged: Step | None = None
        self._home: torch.device | None = None
        self._violations: Counter[str] = Counter()
        self._parameters: list[torch.Tensor] = []
        self._modules: list[torch.nn.Module] = []
        self._parents: list[torch.nn.Module] = []
        self._contexts: set[Any] = set()
        self._traced_calls: set[Any] = set()
        self._structure: Any = None
        self._record_is_current = False

    def fix_precision(self, precision: str) -> None:
        self.chooser.options = replace(self.chooser.options, mixed_precision=precision)

    def forget_plans(self) -> None:
        self._routes.clear()
        self._arranged, self._record_is_current = None, False

    def forget_placement(self) -> None:
        self._arranged = None

    def run(self, batch: Any, *, train: bool = True) -> StepResult:
        shape, failure = Shape.of(batch, self._context(train)), None
        failed: Counter[Plan] = Counter()
        limits = self.chooser.limits
        with self.backend.capped(None if limits.is_all_free else limits.budget):
            for _ in range(_MOST_ATTEMPTS):
                route = self._routes.find(shape) or self._plan(batch, shape, train, headroom=failure is None)
                if failed and failed[route.plan] >= _MOST_FAILURES_OF_ONE_PLAN:
                    break
                if failure is not None:
                    logger.warning("leanstep: %s; retrying the batch with: %s", failure, summary(route.plan))
                result = self._attempt(route, batch, train)
                if isinstance(result, StepResult):
                    return result
                failure = result
                failed[route.plan] += 1
                self._recover(route, failure, batch)
        raise self._refusal(route.record, f"The step still fails under the tightest plan: {failure}.")

    def _context(self, train: bool) -> Any:
        """What a plan depends on besides the batch."""
        optimized = sum(len(group["params"]) for group in self.workload.optimizer.param_groups)
        if (optimized, _children(self._parents)) != self._structure:
            self._parameters, self._modules = self.workload.parameters(), list(self.workload.model.modules())
            self._parents = [module for module in self._modules if _torch.own_children(module)]
            self._structure = optimized, _children(self._parents)
        modes = bytes([module.training for module in self._modules])
        context = (
            train,
            self._structure,
            modes,
            bytes([parameter.requires_grad for parameter in self._parameters]),
        )
        if context not in self._contexts:
            self._contexts.add(context)
            self.chooser.distrust()
        return context

    def _attempt(self, route: CachedPlan, batch: Any, train: bool) -> StepResult | Failure:
        step, measured = route.attempts.step, route.record.measured
        measures = train and route.runs < _MEASURED_STEPS
        try:
            if not self._is_arranged_for(step):
                self._arranged = None
                arrange(step)
                self._arranged, self._home = step, step.parameters[0].device
            with (
                self.backend.metered(lambda: held_tensors(self.workload, batch), measured)
                if measures
                else nullcontext()
            ):
                result = route.attempts.run(batch, train=train)
        except PlanViolation as violation:
            return Failure(violation.strategy, str(violation))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return Failure()
        route.runs += 1
        if train and self.chooser.options.mixed_precision == "auto":
            self.fix_precision(route.plan.strategies.get("mixed_precision", {}).get("dtype", "no"))
        if measures and measured:
            self._check_prediction(route, measured[-1].peak_allocated_bytes)
        return result

    def _is_arranged_for(self, step: Step) -> bool:
        last = self._arranged
        if last is None or step.parameters[0].device != self._home:  # the user may have moved the model
            return False
        return last is step or (step.ranks.count == 1 and last.placement == step.placement)

    def _check_prediction(self, route: CachedPlan, peak: int) -> None:
        """On CUDA the cap enforces the budget. On the CPU only this does."""
        chooser, need = self.chooser, route.record.decision.need
        if self.backend.is_accelerator or peak <= chooser.limits.budget:
            return
        ceiling = int(need * chooser.limits.budget / peak * 0.98)
        if chooser.ceiling is None or ceiling < 0.97 * chooser.ceiling:
            words = format_size(peak), format_size(need)
            logger.warning("leanstep: the step took %s where %s was predicted; planning again", *words)
            chooser.ceiling, chooser.given = ceiling, None
            self.forget_plans()

    def _recover(self, route: CachedPlan, failure: Failure, batch: Any) -> None:
        chooser = self.chooser
        self.forget_plans()
        if failure.strategy:
            # A fresh trace of this batch may see what changed. If it has just had one, the strategy goes.
            self._violations[failure.strategy] += 1
            if not route.runs or self._violations[failure.strategy] > _MOST_VIOLATIONS:
                chooser.bar(failure.strategy, f"It would not be exact: {failure.reason}.")
            chooser.distrust()
            return
        self._empty_cache()
        chooser.given, need = None, route.record.decision.need
        if chooser.limits_now(batch).room >= need:  # nothing took the memory, so the prediction was low
            chooser.ceiling = int(min(need, chooser.ceiling or need) * _TIGHTER)

    def _empty_cache(self) -> None:
        gc.collect()
        if self.backend.is_accelerator:
            torch.cuda.empty_cache()

    def _plan(self, batch: Any, shape: Shape, train: bool, *, headroom: bool) -> CachedPlan:
        self._arranged = None  # verification may move things
        first, chosen, floor = self.record is None, None, self.chooser.floor
        if headroom and not self.chooser.needs_values:
            stretched = self._routes.stretched(outline(batch), shape)
            if stretched is not None:
                with suppress(Exception):  # the model may not take that size, and need not
                    chosen = self.chooser.choose(batch, stretched, train=train, first=first)
            if chosen is not None and chosen[1].fits:
                shape = Shape.of(stretched, shape.kind[0])
            else:
                chosen = None
        planner, decision = chosen or self._choose(batch, train, first)
        record = Record(planner, decision, self.chooser.verification, shape.volume)
        largest = self.record is None or not self._record_is_current or record.volume >= self.record.volume
        if train and (largest or not decision.fits):
            self.record, self._record_is_current = record, decision.fits
        if not decision.fits:
            raise self._refusal(record)
        if self.chooser.floor != floor:
            self._routes.clear()  # they would move the state back at every change of shape
        self._announce(decision)
        route = CachedPlan(shape, decision.plan, record, self._attempts(planner, decision))
        self._routes.add(route)
        if self.backend.is_accelerator:
            self._empty_cache()  # the prediction starts without the segments that verification left
        return route

    def _choose(self, batch: Any, train: bool, first: bool) -> tuple[Planner, Decision]:
        try:
            return self.chooser.choose(batch, batch, train=train, first=first)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Out here, so that it does not hold the failed step's tensors.
        raise DoesNotFitError(
            f"The step does not fit in {format_size(self.chooser.limits.budget)}. It had to be planned by "
            "running it, and every try ran out of memory. No weight has changed. Raise the budget.",
            None,
        )

    def _announce(self, decision: Decision) -> None:
        lowered = decision.plan.strategies.get("mixed_precision")
        if lowered and self.chooser.options.mixed_precision == "auto":
            logger.warning(
                "leanstep: the step does not fit as it is, so it runs in %s. "
                "Pass mixed_precision='no' to keep your precision.",
                lowered["dtype"],
            )

    def _attempts(self, planner: Planner, decision: Decision) -> Attempts:
        analysis = planner.predictor.analysis
        step = build_step(self.workload, decision.plan, analysis, self.backend)
        step.traced_calls = self._traced_calls  # or two paths that alternate would each undo the other
        if step.scaler is not None:
            step.scaler = self.scaler
        return Attempts(step, analysis.step_effects)

    def _refusal(self, record: Record, cause: str = "") -> DoesNotFitError:
        report = replace(record.report(), fits=False)
        peak, budget = format_size(report.chosen.peak_allocated_bytes), format_size(report.budget_bytes)
        holders = ", ".join(
            f"{name.replace('_', ' ')} {format_size(size)}"
            for name, size in list(report.chosen.by_category.items())[:3]
        )
        whose = "Your plan" if record.decision.is_given else "The smallest plan"
        if not cause and not report.shortfall_bytes:
            cause = (
                f"{whose} needs {format_size(report.chosen.host_bytes)} of host memory, more than there is."
            )
        cause = (
            cause
            or f"{whose} peaks at {peak} ({holders}), and is {format_size(report.shortfall_bytes)} short."
        )
        if taken := record.decision.limits.taken:
            cause += f" {unusable(taken)}"
        return DoesNotFitError(
            f"The step does not fit in {budget}. {cause} No weight has changed. "
            "Raise the budget, or print(error.report) to see what holds the memory.",
            report,
        )
