"""Runs batches within the limits: plans by batch shape, and the one retry loop."""

import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any, TypeVar

import torch

from leanstep import _torch
from leanstep.analysis.ranks import rank_caveats
from leanstep.backends.backend import HOST, Backend, bytes_on
from leanstep.control.chooser import Chooser
from leanstep.control.job import Job, SingleProcess
from leanstep.control.lessons import Lessons
from leanstep.control.pace import TIMED_RUNS, Pace
from leanstep.control.plan_cache import CachedPlan, PlanCache, Shape, grown
from leanstep.control.record import Record, refusal
from leanstep.core import progress
from leanstep.core.faults import Failure, is_out_of_memory, logger
from leanstep.core.garbage import full_collections_deferred
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.core.reasons import Code
from leanstep.planner.budget import Limits
from leanstep.planner.decision import Decision
from leanstep.planner.measure import held_tensors
from leanstep.planner.planner import Planner
from leanstep.reporting.explain import summary
from leanstep.reporting.platform import weight_findings
from leanstep.reporting.report import DoesNotFitError
from leanstep.runtime.attempt import Attempts
from leanstep.runtime.code_path import KnownPaths
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.placement import move_model, move_state
from leanstep.runtime.scaling import LossScaler
from leanstep.runtime.schedule import MicroBatches
from leanstep.runtime.splitting import Split
from leanstep.runtime.step import StepResult
from leanstep.runtime.workload import Workload
from leanstep.runtime.zero_grad import Carried, call_own_zero_grad
from leanstep.strategies.build import build_step
from leanstep.strategies.registry import claimant, precision_of
from leanstep.units import format_size

_MOST_FAILED_STEPS, _MOST_FAILURES_OF_ONE_PLAN = 8, 3
MEASURED_STEPS = 3
T = TypeVar("T")


class Controller:
    def __init__(
        self,
        workload: Workload,
        backend: Backend,
        limits: Limits,
        options: Options,
        given: Plan | None,
        job: Job,
    ) -> None:
        self.workload, self.backend, self.limits, self._job = workload, backend, limits, job
        self.lessons = Lessons(options.mixed_precision, given)
        self.chooser = Chooser(workload, backend, limits, options, self.lessons, job)
        self.scaler = LossScaler()
        self.record: Record | None = None  # of the plan for the largest training batch
        self._record_is_current = False
        self._plans, self._pace = PlanCache(), Pace()
        self._arranged: Hooks | None = None
        self._home: torch.device | None = None
        self._modes = _Modes(workload, alone=isinstance(job, SingleProcess))
        self._contexts: set[Any] = set()
        self._known_paths: list[tuple[Split, KnownPaths]] = []
        self._said: set[str] = set()

    def run(self, batch: Any, *, train: bool = True) -> StepResult:
        """Run one batch as a whole step."""
        with self._job.around_batch(batch), self.backend.using_graphs(), self.capped():
            shape = self.shape_of(batch, train=train)
            carried = call_own_zero_grad(self.workload.optimizer) if train else None
            carried = carried if isinstance(self._job, SingleProcess) else None
            return self.perform(batch, shape, partial(self._step, batch, train, carried))

    def perform(
        self, batch: Any, shape: Shape, action: Callable[[CachedPlan], T], start: CachedPlan | None = None
    ) -> T:
        """Call `action` with `start`, or with a plan for the batch. Each failure leads to another plan."""
        failure = None
        failed: Counter[Plan] = Counter()
        while True:
            found, start = start or self.prepare(batch, shape, headroom=failure is None), None
            if failure is not None:
                self._before_retry(found, _in_words(failure), failed)
            result = self._attempt(found, action)
            if not isinstance(result, Failure):
                found.runs += 1
                if shape.trains and self.lessons.precision == "auto":
                    self.lessons.precision = precision_of(found.plan)
                return result
            failure = result
            failed[found.plan] += 1
            self.recover(found, failure, batch)

    def prepare(self, batch: Any, shape: Shape, *, headroom: bool = True) -> CachedPlan:
        """A verified plan with room for the batch."""
        while True:
            found = self._cached(shape) or self._plan(batch, shape, shape.trains, headroom=headroom)
            if not isinstance(found, Failure):
                return found
            self.lessons.failed_verification(found, first=self.record is None)

    def shape_of(self, batch: Any, *, train: bool) -> Shape:
        return Shape.of(batch, self._context(train)).across(self._job)

    def capped(self) -> AbstractContextManager[None]:
        return self.backend.capped(None if self.limits.is_all_free else self.limits.budget)

    def is_current(self, cached: CachedPlan) -> bool:
        """Whether nothing has been learned since, which rules the plan out."""
        return cached in self._plans

    def arrange(self, cached: CachedPlan) -> None:
        """Put every tensor where the plan wants it, if it is not there yet."""
        if isinstance(self._attempt(cached, lambda _: None), Failure):
            raise torch.OutOfMemoryError(
                "Memory ran out while the optimizer's state was moved to the device."
            )

    def forget_plans(self) -> None:
        self._plans.clear()
        self.backend.drop_graphs()
        self._arranged, self._record_is_current = None, False

    def forget_placement(self) -> None:
        self._arranged = None

    def hand_back(self) -> None:
        """Put the model and the optimizer's state on the device if there is room, or else all on the host."""
        self.forget_plans()
        workload, backend = self.workload, self.backend
        if self.record is None or not backend.is_accelerator:
            return
        held, parameters = held_tensors(workload), workload.parameters()
        fits = bytes_on(held, "cpu") < 0.9 * (
            self.chooser.limits_now().room - bytes_on(held, backend.device.type)
        )
        del held  # or the old copies would stay while the new ones are made
        if fits or any(parameter.is_cpu for parameter in parameters):
            if not fits:
                logger.warning(
                    "leanstep: the model is handed back on the CPU, since the budget cannot hold it."
                )
            move_model(workload.model, parameters, backend.device if fits else HOST)
            move_state(workload.optimizer, backend.device if fits else HOST)
        backend.use_expandable_segments(False)

    def _context(self, train: bool) -> Any:
        """What a plan depends on besides the batch."""
        context = train, *self._modes.now()
        if context not in self._contexts:
            if any(other[1] != context[1] for other in self._contexts):  # their plans hold the old weights
                self._contexts.clear()
                self.forget_plans()
            self._contexts.add(context)
            self.lessons.distrust()
        return context

    def _cached(self, shape: Shape) -> CachedPlan | None:
        """The same plan on every rank, or none on any."""
        found = self._plans.find(shape)
        everyone = self._job.gather("finding a plan", found and (found.shape.sizes, *found.plan.strategies))
        if len(set(everyone)) > 1:
            self._plans.clear()
            return None
        return found

    def _plan(self, batch: Any, shape: Shape, train: bool, *, headroom: bool) -> CachedPlan | Failure:
        self._arranged = None  # verification may move things
        self.backend.drop_graphs()
        with self._job.as_whole(), progress.shown(), full_collections_deferred():
            planned, planner, decision, failure = self._choose(batch, shape, train, headroom)
            if failure is not None:
                return failure
            record = Record(planner, decision, self.chooser.verification, planned.volume)
            largest = (
                self.record is None or not self._record_is_current or record.volume >= self.record.volume
            )
            if train and (largest or not decision.fits):
                self.record, self._record_is_current = record, decision.fits
            if not decision.fits:
                raise refusal(record)
            if self.lessons.adopt(decision.plan):
                self._plans.clear()  # they would move the state back at every change of shape
            self._announce(planner, decision)
            cached = CachedPlan(planned, decision.plan, record, self._attempts(planner, decision))
        self._plans.add(cached)
        if self.backend.is_accelerator:
            self._empty_cache()  # the prediction starts without the segments that verification left
        return cached

    def _choose(
        self, batch: Any, shape: Shape, train: bool, headroom: bool
    ) -> tuple[Shape, Planner, Decision, Failure | None]:
        try:
            with self._job.together("planning"):
                for larger, planned in self._stand_ins(batch, shape, headroom):
                    chosen = self.chooser.choose(batch, larger, train=train, first=self.record is None)
                    if chosen is not None and (chosen[1].fits or planned is shape):
                        break
                assert chosen is not None
                return planned, *chosen, self.chooser.verify(*chosen, batch) if chosen[1].fits else None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Out here, so that it does not hold the failed step's tensors.
        raise DoesNotFitError(
            f"The step does not fit in {format_size(self.limits.budget)}. It had to be planned by "
            "running it, and every try ran out of memory. No weight has changed. Raise the budget.",
            None,
        )

    def _stand_ins(self, batch: Any, shape: Shape, headroom: bool) -> Iterator[tuple[Any, Shape]]:
        """What to plan for, and the shape that each covers: room to grow, the largest rank's, the batch."""
        if not self.chooser.needs_values:
            for wanted in [*(self._plans.headroom(shape) if headroom else ()), shape]:
                larger = grown(batch, wanted)
                grows = self._job.gather("planning", larger is not batch)
                if any(grows) if wanted is shape else all(grows):
                    yield larger, wanted
        yield batch, shape

    def _announce(self, planner: Planner, decision: Decision) -> None:
        notes = (
            rank_caveats(planner.predictor.analysis)
            if planner.options.ranks > 1 and planner.options.train
            else []
        )
        if self.lessons.precision == "auto" and (lowered := precision_of(decision.plan)) != "no":
            notes.append(
                f"the step does not fit as it is, so it runs in {lowered}. "
                "Pass mixed_precision='no' to keep your precision."
            )
        notes += [f"{f.title}. {f.remedy}" for f in weight_findings(planner.hardware, self.workload)]
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                logger.warning("leanstep: %s", note)

    def _attempts(self, planner: Planner, decision: Decision) -> Attempts:
        analysis = planner.predictor.analysis
        step = build_step(self.workload, decision.plan, analysis, self.backend)
        schedule = getattr(step.schedule, "inner", step.schedule)
        if isinstance(schedule, MicroBatches) and (guard := schedule.guard) is not None:
            # Shared by all plans with the same split, or two paths that alternate would undo each other.
            if not any(split == guard.split for split, _ in self._known_paths):
                self._known_paths.append((guard.split, guard.known))
            guard.known = next(known for split, known in self._known_paths if split == guard.split)
        if step.hooks.scaler is not None:
            step.hooks.scaler = self.scaler
        self._job.connect(step.hooks)
        return Attempts(step, analysis.step_effects)

    def _before_retry(self, cached: CachedPlan, failure: str, failed: Counter[Plan]) -> None:
        if failed.total() >= _MOST_FAILED_STEPS or failed[cached.plan] >= _MOST_FAILURES_OF_ONE_PLAN:
            with self._job.as_whole():
                raise refusal(cached.record, f"The step still fails under the tightest plan: {failure}.")
        logger.warning("leanstep: %s; retrying the batch with: %s", failure, summary(cached.plan))

    def _attempt(self, cached: CachedPlan, action: Callable[[CachedPlan], T]) -> T | Failure:
        hooks = cached.attempts.step.hooks

        def run(rearranges: bool) -> Any:
            if rearranges or not hooks.keeps_graphs:
                self.backend.drop_graphs()
            if rearranges:
                self._arranged = None
                hooks.arrange()
                self._arranged, self._home = hooks, hooks.parameters[0].device
            return action(cached)

        return self._job.attempt(run, hooks, rearranges=not self._is_arranged_for(hooks))  # type: ignore[return-value]

    def _step(self, batch: Any, train: bool, carried: Carried | None, cached: CachedPlan) -> StepResult:
        progress, measured = cached.attempts.step.hooks.progress, cached.record.measured
        measures = train and cached.runs < MEASURED_STEPS
        held, progress.carried = partial(held_tensors, self.workload, batch), carried
        try:
            with (
                self.backend.metered(held, measured) if measures else nullcontext(),
                self._paced(cached) if train and cached.runs in TIMED_RUNS else nullcontext(),
            ):
                result = cached.attempts.run(batch, train=train)
        finally:
            progress.carried = None
        if measures and measured and not self.backend.is_accelerator:
            self._check_peak(cached.record)
        return result

    @contextmanager
    def _paced(self, cached: CachedPlan) -> Iterator[None]:
        backend, decision = self.backend, cached.record.decision
        is_open = (
            backend.is_accelerator and isinstance(self._job, SingleProcess) and not self.chooser.needs_values
        )
        if not is_open or self._pace.is_settled or decision.is_given or not cached.costs_time:
            yield
            return
        backend.synchronize()
        flushes, start = backend.cache_flushes(), time.perf_counter()
        yield
        backend.synchronize()
        seconds, flushed = time.perf_counter() - start, backend.cache_flushes() > flushes
        timed = cached.plan, decision.trace, backend.hardware
        if verdict := self._pace.add(seconds, *timed, decision.rival, flushed):
            if verdict.plan is None:
                logger.warning("leanstep: the step is slower than was predicted; planning again")
            if verdict.needs_room:
                self.lessons.leave_room(decision.need)
            if verdict.hardware is not None:
                backend.hardware, self.lessons.has_new_rates = verdict.hardware, True
            self.lessons.prefer(verdict.plan, cached.record.elements)
            self.forget_plans()

    def _is_arranged_for(self, hooks: Hooks) -> bool:
        last = self._arranged
        if last is None or hooks.parameters[0].device != self._home:  # the user may have moved the model
            return False
        return last is hooks or (hooks.reducer.count == 1 and last.arrangement == hooks.arrangement)

    def _check_peak(self, record: Record) -> None:
        """On a card the cap enforces the budget. On the CPU only this does."""
        measured, need = record.measured[-1], record.decision.need
        peak = measured.peak_allocated_bytes + self._job.unseen_bytes()
        record.measured[-1] = replace(measured, peak_allocated_bytes=peak, peak_reserved_bytes=peak)
        if peak > self.limits.budget and self.lessons.overshot(need, peak, self.limits.budget):
            words = format_size(peak), format_size(need)
            logger.warning("leanstep: the step took %s where %s was predicted; planning again", *words)
            self.forget_plans()

    def recover(self, cached: CachedPlan, failure: Failure, batch: Any) -> None:
        self.forget_plans()
        if failure.code is Code.LARGER:
            self.lessons.needed_more(failure, cached.record.decision.need)
        elif failure.strategy:
            self.lessons.broke_assumption(failure, runs=cached.runs)
        else:
            self._empty_cache()
            self.lessons.ran_out(cached.record.decision.need, self.chooser.limits_now(batch).room)

    def _empty_cache(self) -> None:
        gc.collect()
        self.backend.empty_cache()


class _Modes:
    """The model's structure, its modules' modes and which weights are trained, read on each step."""

    def __init__(self, workload: Workload, *, alone: bool) -> None:
        self._workload, self._alone = workload, alone  # among ranks, sharding replaces the weights
        self._tables: list[dict[str, Any]] = []
        self._structure: Any = None
        self._parameters: list[torch.Tensor] = []
        self._modules: list[torch.nn.Module] = []
        self._parents: list[torch.nn.Module] = []

    def now(self) -> tuple[Any, bytes, bytes]:
        if (self._weights(), self._children()) != self._structure:
            self._parameters, self._modules = (
                self._workload.parameters(),
                list(self._workload.model.modules()),
            )
            self._parents = [module for module in self._modules if _torch.own_children(module)]
            self._tables = [table for module in self._modules if (table := _torch.own_parameters(module))]
            self._structure = self._weights(), self._children()
        modes = bytes([module.training for module in self._modules])
        return self._structure, modes, bytes([parameter.requires_grad for parameter in self._parameters])

    def _weights(self) -> int:
        optimized = [group["params"] for group in self._workload.optimizer.param_groups]
        if not self._alone:
            return sum(map(len, optimized))
        return hash(tuple(map(id, chain(*optimized, *map(methodcaller("values"), self._tables)))))

    def _children(self) -> int:
        return hash(tuple(map(id, chain.from_iterable(map(_torch.own_children, self._parents)))))


def _in_words(failure: Failure) -> str:
    if not failure.strategy:
        return "out of memory"
    if failure.code is Code.LARGER:
        return failure.reason
    if failure.code is Code.LASTING:
        return f"{claimant(failure.strategy)} is given up ({failure.reason})"
    return f"{claimant(failure.strategy)} would not be exact here ({failure.reason})"
