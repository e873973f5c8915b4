"""Turn a decision into a report."""

import math
from dataclasses import replace

from leanstep.core.figures import Candidate, Footprint, Source, StrategyRow
from leanstep.core.hardware import Hardware
from leanstep.core.plans import Plan
from leanstep.core.resources import Resource
from leanstep.core.trace import Trace
from leanstep.planner.budget import Limits
from leanstep.planner.decision import Decision
from leanstep.planner.planner import Planner
from leanstep.planner.predictor import Outcome
from leanstep.reporting.findings import find
from leanstep.reporting.platform import platform_assumptions
from leanstep.reporting.report import Report
from leanstep.strategies.base import Declined, counted
from leanstep.strategies.compiling import compiled_blocks
from leanstep.strategies.registry import STRATEGIES, claimant
from leanstep.tracing.allocator import reserved_bytes, runs_under, smallest_cap
from leanstep.tracing.footprint import footprint, largest_tensors, peak_bytes, safety_margin
from leanstep.tracing.timing import compiled_seconds, remapping_seconds, step_seconds
from leanstep.units import format_seconds, format_size

_EXPANDABLE, _COMPILE = claimant(Resource.ALLOCATOR), claimant(Resource.OPERATORS)
_LONG_FORWARD_PASS = 5_000  # operators


def explain(planner: Planner, decision: Decision, own_loop: Trace | None = None) -> tuple[Report, Trace]:
    """`own_loop` is a script's loop, which then stands in for the textbook one. Also returns the baseline."""
    predictor, hardware, limits, plan = planner.predictor, planner.hardware, decision.limits, decision.plan

    def fits(outcome: Outcome) -> bool:
        is_chosen = decision.fits and outcome.trace is decision.trace
        return is_chosen or planner.fits(outcome, limits.room)

    candidates = [
        Candidate(summary(tried), outcome.peak, outcome.seconds, fits(outcome))
        for tried, outcome in predictor.outcomes.items()
        if not outcome.error
    ]
    source, chosen, textbook = predictor.context.source, decision.trace, planner.baseline
    if not planner.options.explains or source == "measured":
        chosen = predictor.trace(plan, attribute=True)
        textbook = textbook and predictor.trace(planner.base, attribute=True, textbook=True)
    notes = list(planner.assumptions)
    if source == "predicted" and not _has_same_peak(chosen, decision.trace, hardware):
        chosen = decision.trace
        notes.append("The step has changed since it was planned. Only the plan's own figures are from then.")
    baseline = own_loop or textbook or chosen
    cap = limits.room if decision.fits else None
    report = _report(baseline, hardware, limits, source)
    report.fits, report.plan, report.candidates = decision.fits, plan.to_dict(), candidates
    report.chosen = timed_footprint(chosen, hardware, source, cap, expandable=_EXPANDABLE in plan)
    report.chosen_largest_tensors = largest_tensors(chosen)
    report.margin_bytes = safety_margin(chosen, hardware, limits.room)
    report.shortfall_bytes = 0 if decision.fits else max(0, decision.need - limits.room)
    report.ranks = planner.options.ranks
    report.assumptions = list(dict.fromkeys([*notes, *report.assumptions, *chosen.assumptions]))
    report.strategies = _Rows(planner, decision, report).all()
    return report, baseline


def _has_same_peak(first: Trace, second: Trace, hardware: Hardware) -> bool:
    return first is second or math.isclose(
        peak_bytes(first, hardware), peak_bytes(second, hardware), rel_tol=0.05
    )


def explain_loop(trace: Trace, hardware: Hardware, limits: Limits, reason: str) -> Report:
    """For a loop that the trainer cannot run: the accounting alone."""
    report = _report(trace, hardware, limits, "predicted")
    report.margin_bytes = safety_margin(trace, hardware, limits.room)
    cap = limits.room - report.margin_bytes
    report.fits = runs_under(trace, hardware, cap, expandable=False)
    report.shortfall_bytes = (
        0 if report.fits else max(1, smallest_cap(trace, hardware, expandable=False) - cap)
    )
    report.strategies = [StrategyRow(name, "unavailable", reason) for name in STRATEGIES]
    report.findings = find(report, trace, None, hardware)
    return report


def unusable(taken: int) -> str:
    return (
        f"{format_size(taken)} of the budget cannot be used: the device is smaller, "
        "other tensors or processes hold it, or a step has run out of memory."
    )


def _report(baseline: Trace, hardware: Hardware, limits: Limits, source: Source) -> Report:
    before, largest = timed_footprint(baseline, hardware, source), largest_tensors(baseline)
    assumptions = list(baseline.assumptions)
    if limits.taken:
        assumptions.append(unusable(limits.taken))
    assumptions += platform_assumptions(hardware)
    return Report(
        fits=False,
        budget_bytes=limits.budget,
        plan=Plan().to_dict(),
        baseline=before,
        chosen=before,
        device=hardware.name,
        device_kind=hardware.kind,
        host_limit_bytes=limits.host,
        largest_tensors=largest,
        chosen_largest_tensors=largest,
        assumptions=assumptions,
    )


def timed_footprint(
    trace: Trace, hardware: Hardware, source: Source, cap: int | None = None, *, expandable: bool = False
) -> Footprint:
    found = footprint(trace, hardware, budget=cap, expandable=expandable, source=source)
    # The time is modelled even where the bytes were recorded, and must not pass for measured.
    remapping = remapping_seconds(trace, cap) if cap and hardware.is_cuda else 0.0
    return replace(
        found, step_seconds=step_seconds(trace, hardware) + remapping if source == "predicted" else None
    )


def summary(plan: Plan) -> str:
    def setting(key: str, value: object) -> str:
        if isinstance(value, list):
            return counted(len(value), "block")
        return key if value is True else f"{key} {value}"

    def brief(settings: dict[str, object]) -> str:
        parts = [setting(key, value) for key, value in settings.items() if value is not False]
        return f" ({', '.join(parts)})" if parts else ""

    return (
        ", ".join(name + brief(plan.strategies[name]) for name in STRATEGIES if name in plan) or "plain loop"
    )


def alone(planner: Planner, name: str, decision_plan: Plan) -> Plan | Declined:
    """The strategy by itself: as the plan has it, or else at a setting that shows what it can do."""
    if name in decision_plan:
        return planner.base.using(name, decision_plan.strategies[name])
    offer = planner.offer(name)
    if isinstance(offer, Declined):
        return offer
    level = {"graded": -1, "outer": min(2, len(offer[0]) - 1)}.get(STRATEGIES[name].role, 0)
    return planner.base.using(name, offer[0][level])


class _Rows:
    def __init__(self, planner: Planner, decision: Decision, report: Report) -> None:
        self.planner, self.decision, self.report = planner, decision, report
        self.predictor, self.base = planner.predictor, planner.base
        self.source = self.predictor.context.source

    def all(self) -> list[StrategyRow]:
        rows, so_far = {}, self.base
        plan = self.decision.plan.using(_EXPANDABLE, None)
        before = self._figures_of(self.report.baseline)
        for name in STRATEGIES:
            if name not in plan and (off := STRATEGIES[name].opposite()):
                rows[name] = self._default(name, self.base.using(name, off.settings()))
            elif name in self.base and name not in plan:
                so_far = so_far.using(name, None)
                after = self._figures_of(self.report.chosen) if so_far == plan else self._figures(so_far)
                rows[name] = self._row(name, "not_needed", self.base, before, after, "The whole batch fits.")
                before = after
            elif name in self.base and plan.strategies[name] == self.base.strategies[name]:
                rows[name] = self._default(name, self.base.using(name, None))
            elif name in plan:
                so_far = so_far.using(name, plan.strategies[name])
                after = self._figures_of(self.report.chosen) if so_far == plan else self._figures(so_far)
                rows[name] = self._row(name, "chosen", plan, before, after)
                before = after
            else:
                rows[name] = self._segments() if name == _EXPANDABLE else self._unused(name)
        return list(rows.values())

    def _figures_of(self, found: Footprint) -> tuple[int | None, float | None]:
        return found.peak_allocated_bytes, found.step_seconds

    def _figures(self, plan: Plan) -> tuple[int | None, float | None]:
        outcome = self.planner.estimator.outcome(plan)
        if outcome.trace is None:
            if outcome.error:
                return None, None
            return self.planner.estimator.scaled(plan, 1.0, optional=True).peak, outcome.seconds
        seconds = outcome.seconds if self.source == "predicted" else None
        return peak_bytes(outcome.trace, self.planner.hardware), seconds

    def _row(
        self,
        name: str,
        status: str,
        plan: Plan,
        before: tuple[int | None, float | None],
        after: tuple[int | None, float | None],
        reason: str = "",
    ) -> StrategyRow:
        strategy, analysis = (
            STRATEGIES[name].from_settings(plan.strategies.get(name, {})),
            self.predictor.analysis,
        )
        return StrategyRow(
            name,
            status,  # type: ignore[arg-type]
            reason or strategy.describe(analysis),
            before[0],
            after[0],
            before[1],
            after[1],
            strategy.numerics(analysis),
            source=self.source,
        )

    def _default(self, name: str, without: Plan) -> StrategyRow:
        """What the baseline has already: shown against its absence, and not counted."""
        row = self._row(name, "chosen", self.base, self._figures(without), self._figures(self.base))
        return replace(row, in_total=False)

    def _unused(self, name: str) -> StrategyRow:
        single = self.decision.declined.get(name) or alone(self.planner, name, self.decision.plan)
        if isinstance(single, Declined):
            return StrategyRow(name, single.status, single.reason + self._gain(name), source=self.source)
        # An estimate cannot fail, so only a trace can tell which strategy made a plan fail.
        is_suspect = any(name in plan and found.error for plan, found in self.predictor.outcomes.items())
        if self.decision.fits and not is_suspect and self._takes_a_long_trace(single):
            reason = "The plan fits without it. Its figures are left out, since they would take a long trace."
            return self._row(name, "not_needed", single, (None, None), (None, None), reason)
        outcome = (self.predictor if is_suspect else self.planner.estimator).outcome(single)
        if outcome.error:
            return StrategyRow(name, "rejected", outcome.error, source=self.source)
        before, after = self._figures(self.base), self._figures(single)
        status, reason = "not_needed", "The plan fits without it, and no faster one was found with it."
        host = self.decision.limits.host
        if host is not None and outcome.host_bytes > host:
            status, reason = "rejected", f"It needs {format_size(outcome.host_bytes)} of host memory."
        elif before[0] and after[0] and after[0] > before[0] * 1.005:
            status, reason = "rejected", "It raises the peak."
        elif not self.decision.fits:
            reason = "It does not lower the smallest peak."
        elif all(
            STRATEGIES[used].role in ("zero_cost", "fixed") or used in self.base
            for used in self.decision.plan.strategies
        ):
            reason = "The step fits without it."
        return self._row(name, status, single, before, after, reason)

    def _takes_a_long_trace(self, plan: Plan) -> bool:
        estimator, operators = self.planner.estimator, len(self.predictor.analysis.profile.elapsed)
        return operators > _LONG_FORWARD_PASS and estimator.is_usable and not estimator.is_recorded(plan)

    def _gain(self, name: str) -> str:
        """What compiling would give, where it was not asked for."""
        analysis, hardware, trace = self.predictor.analysis, self.planner.hardware, self.decision.trace
        is_open = (
            name == _COMPILE and hardware.is_cuda and self.source == "predicted" and not analysis.compiles
        )
        if not is_open or not self.decision.fits or not compiled_blocks(analysis):
            return ""
        before, after = (
            format_seconds(seconds(trace, hardware)) for seconds in (step_seconds, compiled_seconds)
        )
        return f" This plan's step is then predicted to take about {after} in place of {before}."

    def _segments(self) -> StrategyRow:
        offer = self.planner.offer(_EXPANDABLE)
        if isinstance(offer, Declined):
            return StrategyRow(_EXPANDABLE, offer.status, offer.reason, source=self.source)
        if _EXPANDABLE not in self.decision.plan:
            return StrategyRow(_EXPANDABLE, "not_needed", "Fragmentation is no obstacle.", source=self.source)
        trace = self.decision.trace
        before, after = (reserved_bytes(trace, expandable=flag) for flag in (False, True))
        after = min(after, self.report.chosen.peak_reserved_bytes)
        return replace(
            self._row(_EXPANDABLE, "chosen", Plan(), (before, None), (after, None)), in_total=False
        )
