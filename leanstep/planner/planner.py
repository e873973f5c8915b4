"""Decide on a plan for one workload and one set of limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from leanstep.backends.backend import Backend, why_measured
from leanstep.core.errors import TraceError, UsageError
from leanstep.core.faults import first_sentence, is_out_of_memory, tolerate
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.core.resources import Resource
from leanstep.core.trace import Trace
from leanstep.planner.budget import Limits
from leanstep.planner.predictor import Outcome, Predictor
from leanstep.planner.search import EFFORT, Candidates, Search
from leanstep.planner.sharding import search_across_ranks
from leanstep.runtime.optimizer_traits import optimizer_traits
from leanstep.runtime.workload import Workload
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import STRATEGIES, claimant, claims, requested, strategies_of, without
from leanstep.tracing.allocator import ROOMY, replay, runs_under, smallest_cap
from leanstep.tracing.context import MeasuringContext, TracingContext
from leanstep.tracing.fakes import is_fake
from leanstep.tracing.footprint import safety_margin

_EXPANDABLE, _COMPILE = claimant(Resource.ALLOCATOR), claimant(Resource.OPERATORS)
_MOST_CORRECTIONS = 4


@dataclass(frozen=True)
class Decision:
    plan: Plan
    fits: bool
    limits: Limits
    trace: Trace
    need: int  # bytes of budget that the plan takes, margin included
    declined: Mapping[str, Declined] = field(default_factory=dict)
    is_given: bool = False  # the user chose the plan


class Planner:
    def __init__(self, workload: Workload, backend: Backend, options: Options) -> None:
        hardware = backend.hardware
        self.backend, self.hardware, self.options = backend, hardware, options
        self.start = requested(options)  # what the report's rows are compared with
        self.base = without(self.start, Resource.BATCH)  # what every plan has
        self.assumptions: list[str] = []
        self._effort = EFFORT
        self._offers: dict[str, list[Candidates] | Declined] = {}
        self._traits = optimizer_traits(workload.optimizer, backend.device)
        self.predictor = Predictor(workload, TracingContext(hardware), self._traits, options)
        try:
            if why := why_measured(hardware):
                raise TraceError(f"{why}.")
            self.baseline: Trace | None = self.predictor.trace(
                self.base, textbook=True, attribute=options.explains
            )
        except Declined as declined:
            raise self._unusable_precision(declined) from None
        except UsageError:
            raise
        except Exception as error:
            tolerate(error, "Tracing the plain step")
            self._explain_refusal(workload, error)
            if not hardware.present or any(map(is_fake, workload.parameters())):
                raise
            self._measure_instead(workload, backend, error)

    def _unusable_precision(self, declined: Declined) -> UsageError:
        return UsageError(
            f"mixed_precision={self.options.mixed_precision!r} cannot be used. {declined.reason}"
        )

    def _explain_refusal(self, workload: Workload, error: Exception) -> None:
        """If the step runs at the user's own precision, the one asked for is at fault."""
        if not self.base.strategies or isinstance(error, TraceError):
            return
        try:
            self.predictor.trace(Plan(), textbook=True)
        except Exception as other:
            tolerate(other, "Tracing the step in its own precision")
            return
        raise UsageError(
            f"The step cannot run in {self.options.mixed_precision}: {first_sentence(error)} "
            "Use mixed_precision='no' or 'auto', or run that operator outside autocast."
        ) from error

    def _measure_instead(self, workload: Workload, backend: Backend, cause: Exception) -> None:
        self.assumptions.append(
            f"The step needs data, so real steps were measured and undone: {first_sentence(cause)}"
        )
        self.predictor = Predictor(workload, MeasuringContext(backend), self._traits, self.options)
        try:
            self.baseline = self.predictor.trace(self.base, textbook=True)
        except Declined as declined:
            raise self._unusable_precision(declined) from None
        except Exception as error:
            if not is_out_of_memory(error):
                raise error from None
            self.baseline = None
            self.assumptions.append("The plain loop ran out of memory, so its figures are those of the plan.")

    @property
    def is_measured(self) -> bool:
        """The step cannot be traced without data."""
        return self.predictor.context.source == "measured"

    @cached_property
    def external_bytes(self) -> int:
        """Of tensors that the loss reaches and the trace counts, such as a teacher model."""
        modules = self.predictor.workload.reach().modules
        own = set(self.predictor.workload.model.modules())
        tensors = {t for m in modules if m not in own for t in (*m.parameters(False), *m.buffers(False))}
        return sum(tensor.nbytes for tensor in tensors if not tensor.is_cpu)

    def offer(self, name: str) -> list[Candidates] | Declined:
        """The strategy's settings, or why it has none."""
        if name not in self._offers:
            self._offers[name] = self._offer(name)
        return self._offers[name]

    def _offer(self, name: str) -> list[Candidates] | Declined:
        if Resource.RANKS in STRATEGIES[name].claims and self.options.ranks > 1 and self.is_measured:
            return Declined("Its memory can be predicted only for a step that runs without data.")
        try:
            candidates = STRATEGIES[name].candidates(self.predictor.analysis)
        except Declined as declined:
            return Declined(declined.reason, declined.status)  # without the frames behind it
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return Declined("Looking for its settings ran out of memory.")
        return [[strategy.settings() for strategy in family] for family in candidates]

    def decide(self, limits: Limits, barred: Mapping[str, str], floor: Plan | None = None) -> Decision:
        """Find the fastest plan that fits, or else the smallest.

        `floor` holds the placements that other batch shapes have made already.
        """
        base = Plan({**self.base.strategies, **(floor or Plan()).strategies})
        base, expands = base.using(_EXPANDABLE, None), _EXPANDABLE in base
        declined = {name: Declined(reason, "rejected") for name, reason in barred.items()}
        if self.options.compile or self.options.ranks > 1:  # weighing ranks takes hooks, even with room
            base = self._compiled(base)
        withheld, self._effort = 0, EFFORT
        for _ in range(_MOST_CORRECTIONS):
            tighter = replace(limits, taken=limits.taken + withheld)
            if self.options.ranks > 1:
                plan = search_across_ranks(self, base, tighter, declined)
            else:
                plan = self.search(base, tighter, declined)
            decision = self.judge(plan.using(_EXPANDABLE, {} if expands else None), limits, declined)
            searched = self.predictor.outcome(plan)
            if decision.fits or not self.fits(searched, limits.room - withheld):
                break
            # Two steps from a cold start fragment the allocator differently from the one that was searched.
            withheld = limits.room - self._need(searched.trace) + max(decision.need - limits.room, 0)
            withheld += limits.room // 200
            self._effort = 0
        return decision

    def search(self, base: Plan, limits: Limits, declined: dict[str, Declined]) -> Plan:
        def search(names: list[str]) -> tuple[Plan, bool]:
            candidates: dict[str, list[Candidates]] = {}
            for name in names:
                offer = declined.get(name) or self.offer(name)
                if isinstance(offer, Declined):
                    declined[name] = offer
                elif name not in base:
                    candidates[name] = offer
                elif STRATEGIES[name].places_state and base.strategies[name] in offer[0]:
                    candidates[name] = [offer[0][offer[0].index(base.strategies[name]) :]]
            limit = limits.room - safety_margin(self.baseline or Trace(), self.hardware, limits.room)
            engine = Search(
                self.predictor,
                candidates,
                base,
                lambda o: self.fits(o, limits.room),
                limit,
                limits,
                self._effort,
            )
            plan = engine.run()
            for name in names:
                is_barred = name in declined and declined[name] is not self._offers.get(name)
                if STRATEGIES[name].role == "graded" and name not in base and not is_barred:
                    plan = engine.run_with_fallbacks(plan, name)
            return plan, engine.fits(plan)

        searched = [name for name, kind in STRATEGIES.items() if kind.role != "fixed"]
        if not self.options.train:
            searched = [name for name in searched if STRATEGIES[name].helps_evaluation]
        if not self.hardware.is_gpu and self.fits(self.predictor.outcome(base), limits.room):
            return base
        # The zero-cost strategies need little of the analysis, and are often enough.
        plan, fits = search([name for name in searched if STRATEGIES[name].role == "zero_cost"])
        if fits:
            return plan
        # Under hooks a model that the user compiled runs eagerly, so its blocks are compiled instead.
        base = self._compiled(base)
        return search(searched)[0]

    def _compiled(self, plan: Plan) -> Plan:
        possible = not isinstance(self.offer(_COMPILE), Declined)
        return plan.using(_COMPILE, {}) if possible else plan

    @cached_property
    def _can_expand(self) -> bool:
        return not isinstance(self.offer(_EXPANDABLE), Declined)

    def fits(self, outcome: Outcome, room: int, *, expandable: bool = True) -> bool:
        if outcome.trace is None:
            return False
        cap = room - safety_margin(outcome.trace, self.hardware, room)
        expandable = expandable and self._can_expand
        return outcome.peak <= cap and runs_under(outcome.trace, self.hardware, cap, expandable=expandable)

    def _need(self, trace: Trace | None, expandable: bool = True) -> int:
        """The smallest budget that would do."""
        assert trace is not None
        cap = smallest_cap(trace, self.hardware, expandable=expandable and self._can_expand)
        return cap + safety_margin(trace, self.hardware, int(1.04 * cap))

    def judge(self, plan: Plan, limits: Limits, declined: Mapping[str, Declined] | None = None) -> Decision:
        """Trace two whole steps under the plan, and add expandable segments if they are needed."""
        strategies_of(plan)
        trace = self.predictor.trace(plan, attribute=self.options.explains)
        cap = limits.room - safety_margin(trace, self.hardware, limits.room)
        if self._can_expand and _EXPANDABLE not in plan:
            # Under a cap the allocator would get by through releasing its cache, at a cost on every step.
            # And fixed segments fragment by what the process did before: no risk for a step with no retry.
            free_run, most = replay(trace), cap * (ROOMY if claims(plan, Resource.UPDATE_ORDER) else 1)
            if free_run is None or free_run.peak_reserved > most:
                plan = plan.using(_EXPANDABLE, {})
        fits = runs_under(trace, self.hardware, cap, expandable=_EXPANDABLE in plan)
        need = self._need(trace, _EXPANDABLE in plan)
        need = min(need, limits.room) if fits else max(need, limits.room + 1)
        fits = fits and (limits.host is None or self.predictor.read(trace).host_bytes <= limits.host)
        return Decision(plan, fits, limits, trace, need, dict(declined or {}))
