"""Decide on a plan for one workload and one set of limits."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache as once
from functools import cached_property, partial
from itertools import chain

from leanstep.backends.backend import Backend, why_measured
from leanstep.core import progress
from leanstep.core.errors import TraceError, UsageError
from leanstep.core.faults import first_sentence, is_out_of_memory, tolerate
from leanstep.core.options import Options
from leanstep.core.plans import Plan, Settings
from leanstep.core.resources import Resource
from leanstep.core.trace import Trace
from leanstep.planner import cache
from leanstep.planner.budget import Limits
from leanstep.planner.decision import Decision
from leanstep.planner.estimator import Estimator
from leanstep.planner.predictor import Outcome, Predictor
from leanstep.planner.selection import Selection
from leanstep.runtime.optimizer_traits import optimizer_traits
from leanstep.runtime.workload import Workload
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import STRATEGIES, claimant, claims, requested, strategies_of
from leanstep.tracing.allocator import ROOMY, reserved_bytes, runs_under, smallest_cap
from leanstep.tracing.context import MeasuringContext, TracingContext
from leanstep.tracing.fakes import is_fake
from leanstep.tracing.footprint import safety_margin
from leanstep.units import MIB

_EXPANDABLE, _COMPILE = claimant(Resource.ALLOCATOR), claimant(Resource.OPERATORS)
_SEGMENTS = 256 * MIB  # more than the allocator's rounding and the libraries' workspaces take


class Planner:
    def __init__(self, workload: Workload, backend: Backend, options: Options) -> None:
        hardware = backend.hardware
        self.backend, self.hardware, self.options = backend, hardware, options
        self.base = requested(options)  # what every plan has, and what the report's rows are compared with
        self.assumptions: list[str] = []
        self._offers: dict[str, list[list[Settings]] | Declined] = {}
        self._traits = optimizer_traits(workload.optimizer, backend.device)
        self.predictor = Predictor(workload, TracingContext(hardware), self._traits, options)
        self.estimator = Estimator(self.predictor)
        self._baseline: Trace | None = None
        self._has_baseline = False
        progress.say("tracing the plain step")
        if options.explains or not self._runs_without_data():
            self._record_baseline()

    def _runs_without_data(self) -> bool:
        """Tell from the profile, which every plan needs, so that the baseline can wait until it is needed."""
        analysis = self.predictor.analysis
        if why_measured(self.hardware) or self._traits.unsliceable:
            return False
        try:
            if not self.estimator.is_usable:
                return False
            obstacles = [strategy.obstacle(analysis) for strategy in strategies_of(self.base)]
            return not any(obstacles) and bool(analysis.profile.gradient_order)
        except Exception as error:
            tolerate(error, "Profiling the plain step")
            return False

    @property
    def baseline(self) -> Trace | None:
        """The textbook loop. None if it was measured, and ran out of memory."""
        if not self._has_baseline:
            self._record_baseline()
        return self._baseline

    def _record_baseline(self) -> None:
        workload, backend, hardware = self.predictor.workload, self.backend, self.hardware
        self._has_baseline, options = True, self.options
        try:
            if why := why_measured(hardware):
                raise TraceError(f"{why}.")
            recording = self.predictor.recording(
                self.base, steps=2 * options.explains, attribute=options.explains
            )
            self.estimator.add(self.base, recording)
            self._baseline = recording.trace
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
        self.estimator = Estimator(self.predictor)
        try:
            self._baseline = self.predictor.trace(self.base, textbook=True)
        except Declined as declined:
            raise self._unusable_precision(declined) from None
        except Exception as error:
            if not is_out_of_memory(error):
                raise error from None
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

    def offer(self, name: str) -> list[list[Settings]] | Declined:
        """The strategy's settings, or why it has none."""
        if name not in self._offers:
            self._offers[name] = self._offer(name)
        return self._offers[name]

    def _offer(self, name: str) -> list[list[Settings]] | Declined:
        if Resource.RANKS in STRATEGIES[name].claims and self.options.ranks > 1 and self.is_measured:
            return Declined("Its memory can be predicted only for a step that runs without data.")
        progress.say(f"looking at {name}")
        try:
            candidates = STRATEGIES[name].candidates(self.predictor.analysis)
        except Declined as declined:
            return Declined(declined.reason, declined.status)  # without the frames behind it
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return Declined("Looking for its settings ran out of memory.")
        return [[strategy.settings() for strategy in family] for family in candidates]

    def decide(
        self, limits: Limits, barred: Mapping[str, str], floor: Plan | None = None, afresh: bool = False
    ) -> Decision:
        """Find the fastest plan that fits, or else the smallest.

        `floor` holds the placements that other batch shapes have made already. A plan that is searched
        for `afresh` takes the place of the cached one.
        """
        base = Plan({**self.base.strategies, **(floor or Plan()).strategies})
        base, expands = base.using(_EXPANDABLE, None), _EXPANDABLE in base
        declined = {name: Declined(reason, "rejected") for name, reason in barred.items()}
        if self.options.compile or self.options.ranks > 1:  # weighing ranks takes hooks, even with room
            base = self.compiled(base, declined)
        always = Plan().using(_EXPANDABLE, {} if expands else None)
        if self.is_measured or self.options.ranks > 1:
            return Selection(self, limits, declined, always).best(base)
        if spacious := self._with_room(Plan({**base.strategies, **always.strategies}), limits, declined):
            return spacious
        key = cache.key_of(self.predictor.analysis, limits, base, expands, sorted(barred))
        if not afresh and (hint := cache.recall(key)) is not None:
            progress.say("checking the last run's plan")
            found = self.predictor.tried(partial(self._check_hint, hint, base, limits, declined))
            if isinstance(found, Decision) and found.fits:
                return found
        decision = Selection(self, limits, declined, always).best(base)
        if decision.fits:
            cache.remember(key, decision.plan)
        return decision

    def _with_room(self, plan: Plan, limits: Limits, declined: Mapping[str, Declined]) -> Decision | None:
        """The plain step, if the profile alone shows that it needs under half of the room."""
        analysis, traits = self.predictor.analysis, self._traits
        if traits.unsliceable or not self.options.train:
            return None
        copies = 1 + traits.state_copies + traits.shared_temporaries + traits.single_temporaries
        need = (
            2 * int(analysis.profile.peak_bytes + copies * analysis.trained_bytes)
            + _SEGMENTS * self.hardware.is_gpu
        )
        if need > limits.room or any(kind.uses_host for kind in strategies_of(plan)):
            return None
        for name, kind in STRATEGIES.items():
            if name not in plan and name not in declined and (faster := kind.with_room(analysis)):
                plan = plan.using(name, faster.settings())
        traced = once(partial(self.predictor.trace, plan, attribute=self.options.explains))
        return Decision(plan, True, limits, traced, need // 2, dict(declined))

    def _check_hint(
        self, hint: Plan, base: Plan, limits: Limits, declined: Mapping[str, Declined]
    ) -> Decision | None:
        """A cached plan may hold only what the search could have chosen today."""
        for name, settings in hint.strategies.items():
            if base.strategies.get(name) != settings:
                offer = self.offer(name) if name in STRATEGIES and name not in declined else None
                if not isinstance(offer, list):
                    return None
                kind, analysis = STRATEGIES[name], self.predictor.analysis
                if not _is_among(settings, chain(*offer)):
                    others = chain(*kind.fallbacks(analysis), *kind.last_resorts(analysis))
                    if settings not in (other.settings() for other in others):
                        return None
        return self.check(hint, limits, declined) if all(name in hint for name in base.strategies) else None

    def is_excluded(self, name: str, declined: Mapping[str, Declined]) -> bool:
        """Whether the strategy was ruled out by the caller, and did not merely decline."""
        return name in declined and declined[name] is not self._offers.get(name)

    def compiled(self, plan: Plan, declined: Mapping[str, Declined]) -> Plan:
        return (
            plan
            if _COMPILE in declined or isinstance(self.offer(_COMPILE), Declined)
            else plan.using(_COMPILE, {})
        )

    @cached_property
    def _can_expand(self) -> bool:
        return not isinstance(self.offer(_EXPANDABLE), Declined)

    def fits(self, outcome: Outcome, room: int, *, expandable: bool = True) -> bool:
        """Whether a traced outcome runs in `room`. An estimate never does."""
        if outcome.trace is None:
            return False
        cap = room - safety_margin(outcome.trace, self.hardware, room)
        expandable = expandable and self._can_expand
        return outcome.peak <= cap and runs_under(outcome.trace, self.hardware, cap, expandable=expandable)

    def judge(self, plan: Plan, limits: Limits, declined: Mapping[str, Declined] | None = None) -> Decision:
        """The one test of "fits": trace two whole steps, and replay them through the allocator."""
        return self.with_shortfall(self.check(plan, limits, declined))

    def check(self, plan: Plan, limits: Limits, declined: Mapping[str, Declined] | None = None) -> Decision:
        """`judge`, with only a rough figure for what a plan needs if it does not fit."""
        strategies_of(plan)
        trace = self.predictor.trace(plan, attribute=self.options.explains)
        outcome, margin = self.predictor.read(trace), safety_margin(trace, self.hardware, limits.room)
        cap = limits.room - margin
        if self._can_expand and _EXPANDABLE not in plan:
            # Under a cap the allocator would get by through releasing its cache, at a cost on every step.
            # And fixed segments fragment by what the process did before: no risk for a step with no retry.
            # Nor for a capture, which cannot hand any back.
            most = cap * (
                ROOMY if claims(plan, Resource.UPDATE_ORDER) or claims(plan, Resource.LAUNCHES) else 1
            )
            if outcome.peak > most or reserved_bytes(trace, expandable=False) > most:
                plan = plan.using(_EXPANDABLE, {})
        runs = self.fits(outcome, limits.room, expandable=_EXPANDABLE in plan)
        need = int(outcome.peak * (1.05 if self.hardware.is_cuda else 1)) + margin
        need = min(need, limits.room) if runs else max(need, limits.room + 1)
        fits = runs and (limits.host is None or outcome.host_bytes <= limits.host)
        return Decision(plan, fits, limits, lambda: trace, need, dict(declined or {}))

    def with_shortfall(self, decision: Decision) -> Decision:
        """Work out the budget that a plan needs, if it does not fit. That takes many replays."""
        trace, room = decision.trace, decision.limits.room
        if decision.need <= room:
            return decision
        expandable = self._can_expand and _EXPANDABLE in decision.plan
        cap = room - safety_margin(trace, self.hardware, room)
        least = smallest_cap(trace, self.hardware, expandable=expandable, above=cap)
        need = least + safety_margin(trace, self.hardware, int(1.04 * least))
        return replace(decision, need=max(need, room + 1))


def _is_among(settings: Settings, offered: Iterable[Settings]) -> bool:
    """Its blocks may come in any combination, since their order on offer follows measured rates."""
    alike = [other for other in offered if other | {"blocks": None} == settings | {"blocks": None}]
    blocks, known = settings.get("blocks"), {block for other in alike for block in other.get("blocks", ())}
    return settings in alike or (isinstance(blocks, list) and bool(blocks) and known >= {*map(str, blocks)})
