"""What is kept of a decision, so that its report is made only if someone asks for it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from leanstep import _torch
from leanstep.core import trees
from leanstep.core.figures import Footprint, Verification
from leanstep.core.garbage import full_collections_deferred
from leanstep.core.resources import Resource
from leanstep.planner.decision import Decision
from leanstep.planner.measure import highest
from leanstep.planner.planner import Planner
from leanstep.reporting.explain import timed_footprint, unusable
from leanstep.reporting.full import full_report
from leanstep.reporting.report import DoesNotFitError, Report
from leanstep.runtime.optimizer_state import has_step_hooks, members
from leanstep.strategies.registry import claims
from leanstep.tracing.context import outline
from leanstep.units import format_size

_AGREEMENT = 0.05


class Record:
    def __init__(self, planner: Planner, decision: Decision, verification: Verification, volume: int) -> None:
        self.decision, self.volume = decision, volume
        self.measured: list[Footprint] = []
        self._planner, self.verification = planner, verification
        self._report: Report | None = None
        analysis = planner.predictor.analysis
        if planner.predictor.context.source == "predicted":
            analysis.workload = replace(analysis.workload, batch=outline(analysis.workload.batch))
        self.elements = trees.elements(analysis.workload.batch)  # of the batch that was planned for
        self._had_hooks = has_step_hooks(analysis.workload.optimizer)
        self._modes = [(module, module.training) for module in analysis.workload.model.modules()]
        self._trainable = [(p, p.requires_grad) for p in analysis.workload.parameters()]

    def prediction(self) -> Footprint:
        """The chosen plan's footprint, without the cost of a whole report."""
        decision, context = self.decision, self._planner.predictor.context
        expandable = claims(decision.plan, Resource.ALLOCATOR)
        return timed_footprint(
            decision.trace, context.hardware, context.source, decision.limits.room, expandable=expandable
        )

    def report(self) -> Report:
        if self._report is None:
            with self._as_planned(), self._without_later_hooks(), full_collections_deferred():
                self._report = full_report(self._planner, self.decision)
        report = replace(self._report, verification=self.verification if self.decision.fits else None)
        if self.measured:
            report.measured = highest(self.measured)
            gap = report.measured.peak_allocated_bytes - report.chosen.peak_allocated_bytes
            if gap > _AGREEMENT * report.chosen.peak_allocated_bytes:
                note = f"The real steps held {format_size(gap)} more: other tensors, or kernels' scratch."
                report.assumptions = [*report.assumptions, note]
        return report

    def _without_later_hooks(self) -> AbstractContextManager[None]:
        optimizer = self._planner.predictor.workload.optimizer
        return nullcontext() if self._had_hooks else _torch.step_hooks_suspended(members(optimizer))

    @contextmanager
    def _as_planned(self) -> Iterator[None]:
        """The user may have called eval() or frozen layers since."""

        def apply(modes: list, trainable: list) -> None:  # type: ignore[type-arg]
            for module, training in modes:
                module.training = training
            for parameter, flag in trainable:
                parameter.requires_grad_(flag)

        now = [(m, m.training) for m, _ in self._modes], [(p, p.requires_grad) for p, _ in self._trainable]
        apply(self._modes, self._trainable)
        try:
            yield
        finally:
            apply(*now)


def refusal(record: Record, cause: str = "") -> DoesNotFitError:
    report = replace(record.report(), fits=False)
    peak, budget = format_size(report.chosen.peak_allocated_bytes), format_size(report.budget_bytes)
    holders = ", ".join(
        f"{name.replace('_', ' ')} {format_size(size)}"
        for name, size in list(report.chosen.by_category.items())[:3]
    )
    whose = "Your plan" if record.decision.is_given else "The smallest plan"
    if not cause and not report.shortfall_bytes:
        cause = f"{whose} needs {format_size(report.chosen.host_bytes)} of host memory, more than there is."
    cause = (
        cause or f"{whose} peaks at {peak} ({holders}), and is {format_size(report.shortfall_bytes)} short."
    )
    if taken := record.decision.limits.taken:
        cause += f" {unusable(taken)}"
    return DoesNotFitError(
        f"The step does not fit in {budget}. {cause} No weight has changed. "
        "Raise the budget, or print(error.report) to see what holds the memory.",
        report,
    )
