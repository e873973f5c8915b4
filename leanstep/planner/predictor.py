"""Trace a plan, and read its peak and its time off the trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.core.errors import TraceTooLongError
from leanstep.core.faults import PlanViolation, is_internal, is_out_of_memory, tolerate
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.core.trace import Operator, Trace
from leanstep.planner.fingerprint import recording
from leanstep.planner.search import NEVER
from leanstep.runtime.attempt import Attempts
from leanstep.runtime.optimizer_state import members
from leanstep.runtime.optimizer_traits import OptimizerTraits, State
from leanstep.runtime.step import Step
from leanstep.runtime.workload import Workload
from leanstep.strategies.base import Declined
from leanstep.strategies.build import build_step
from leanstep.tracing.context import TracingContext
from leanstep.tracing.footprint import host_peak, peak_bytes
from leanstep.tracing.lifetimes import Lifetimes, mark
from leanstep.tracing.timing import step_seconds

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    """A plan that cannot run has an `error`, and figures that no budget admits."""

    peak: int = NEVER
    seconds: float = float("inf")
    host_bytes: int = 0
    trace: Trace | None = None
    error: str = ""
    ran_out: bool = False  # of memory, when measured: it is too large by an unknown amount


class Predictor:
    def __init__(
        self, workload: Workload, context: TracingContext, traits: OptimizerTraits, options: Options
    ) -> None:
        self.context, self.hardware, self.train = context, context.hardware, options.train
        self.analysis = Analysis(workload, context, traits, options)
        self.operators = 0  # traced so far: the measure of the search's effort
        self.outcomes: dict[Plan, Outcome] = {}
        self._state: dict[Tensor, State] | None = None

    @property
    def workload(self) -> Workload:
        return self.analysis.workload

    def trace(
        self,
        plan: Plan,
        *,
        steps: int = 2,
        attribute: bool = False,
        textbook: bool = False,
        batch: Any = None,
        updates: bool = True,
    ) -> Trace:
        """Run the plan without data.

        Optimizer state appears in the first update, so it takes two steps to see the peak.
        A single step starts from the state that an earlier trace ended with.
        """
        return self._run(self._step(plan, updates), steps, attribute, textbook, batch, updates)

    def recording(
        self, plan: Plan, *, batch: Any = None, steps: int = 0, attribute: bool = False
    ) -> Lifetimes:
        """Trace the textbook loop under the plan, for other plans to be estimated from."""
        step = self._step(plan, updates=True)
        if self.train:
            mark(step.hooks)
        return Lifetimes(self._run(step, steps, attribute, True, batch, True), step.hooks, self.hardware)

    def _step(self, plan: Plan, updates: bool) -> Step:
        # The user's hook may log or count, and must see only real steps.
        workload = replace(self.workload, on_gradients=None)
        step = build_step(workload, plan, self.analysis, self.context.backend)
        if not updates:
            recording(step)
        return step

    def _run(
        self, step: Step, steps: int, attribute: bool, textbook: bool, batch: Any, updates: bool
    ) -> Trace:
        """With `steps` at 0, one step is run even if it is the one that makes the optimizer's state."""
        workload = replace(step.workload, batch=self.workload.batch if batch is None else batch)
        effects = None if textbook else self.analysis.step_effects
        states, simulated = workload.optimizer.state, self.context.source == "predicted"
        if not (self.train and updates):
            steps = 1
        elif steps and (self._state is None or not simulated or self.analysis.traits.opaque):
            steps = 2
        settled = (
            self._state if steps < 2 and self.train and updates and not self.analysis.traits.opaque else None
        )
        with (
            _with_state(states, settled),
            self.context.traced(workload, attribute=attribute) as traced,
            _torch.step_hooks_suspended(members(workload.optimizer)),
        ):
            step.hooks.arrange()
            run = step.run if effects is None else Attempts(step, effects).run
            for _ in range(max(steps, 1)):
                if self.train or not updates:
                    run(traced.batch)
                else:
                    step.evaluate(traced.batch)
            trace = traced.trace()
            if self._state is None and simulated and self.train and updates:
                self._state = {parameter: dict(state) for parameter, state in states.items()}
        self.operators += sum(type(event) is Operator for event in trace.events)
        return trace

    def outcome(self, plan: Plan) -> Outcome:
        if plan not in self.outcomes:
            self.outcomes[plan] = self.variant(plan)
        return self.outcomes[plan]

    def variant(self, plan: Plan, *, batch: Any = None, updates: bool = True) -> Outcome:
        """The plan on another batch, or without its update."""
        return self.tried(lambda: self.read(self.trace(plan, steps=1, batch=batch, updates=updates)))

    def tried(self, trace: Callable[[], T]) -> T | Outcome:
        """The result, or why a candidate cannot run."""
        try:
            return trace()
        except Declined as declined:
            return Outcome(error=declined.reason)
        except TraceTooLongError:
            return Outcome(error="The step would be too long to trace.")
        except PlanViolation as violation:
            return Outcome(error=f"It would not be exact: {violation}.")
        except Exception as error:
            if is_out_of_memory(error):
                return Outcome(error="It ran out of memory when measured.", ran_out=True)
            cause = tolerate(error, "Tracing a candidate plan")
            lead = "It could not be tried, because of" if is_internal(error) else "The step fails with it:"
            return Outcome(error=f"{lead} {cause}")

    def read(self, trace: Trace) -> Outcome:
        peak = peak_bytes(trace, self.hardware, optional=False)
        return Outcome(peak, step_seconds(trace, self.hardware), host_peak(trace.events), trace)


@contextmanager
def _with_state(states: dict[Tensor, State], other: dict[Tensor, State] | None) -> Iterator[None]:
    own = dict(states)
    if other is not None:
        states.clear()
        states.update(other)
    try:
        yield
    finally:
        if other is not None:
            states.clear()
            states.update(own)
